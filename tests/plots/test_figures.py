import io
from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.path import Path
from matplotlib.text import Text
from scipy import stats
from verdict.synthetic import GAMMA, autoregressive, through

import truepost as tp
from truepost.core.draws import Chains
from truepost.core.labels import Labels
from truepost.plots.marginals import compute_band
from truepost.plots.style import PALETTE
from truepost.verdict import compute_bulk_ess, report_diagnostics

pytestmark = pytest.mark.filterwarnings("error")

Z = autoregressive(1)


def render_figure(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=40, bbox_inches="tight")


def get_line_data(axes, label):
    (match,) = (line for line in axes.lines if line.get_label() == label)
    return match.get_xydata().T


def test_figures_label_axes_and_preserve_global_state():
    def fit(figure, draws):
        assert draws["x"].shape == (4000, 2)
        axes = figure.subplots()
        axes.plot(["$a_$", "b"], [1, 1000], color="C1")
        axes.set(xlabel="$^$", ylabel="y", yscale="log")

    names = Labels({"x": ["name"]}, {"name": ["$_$ <script>", "中文 हिंदी\n"]})
    chains = Chains({"x": autoregressive(2, shape=(2,))}, {"energy": Z, "diverging": Z > 3}, names)
    report = replace(tp.compare(chains, {"x": stats.multivariate_normal([0, 0])}), fit=fit)
    settings, before = matplotlib.rcParams.copy(), pyplot.get_fignums()
    figures = tp.plots.figures(report)
    assert list(figures) == ["fit", "density", "ecdf", "pairs", "trace", "energy"]
    for figure in [*figures.values(), report.plot()]:
        render_figure(figure)
        assert all(axes.get_xlabel() and axes.get_ylabel() for axes in figure.axes)
    assert figures["density"].axes[0].get_xlabel() == "x[$_$ <script>]"
    assert "$" not in figures["fit"].axes[0].get_yticklabels()[1].get_text()
    assert pyplot.get_fignums() == before and matplotlib.rcParams.copy() == settings


def test_deferred_rendering_uses_palette():
    report = tp.compare({"x": Z}, {"x": stats.norm()})
    report = replace(report, fit=lambda figure, _: figure.subplots().plot([0, 1], "C1", lw=900))
    figure = report.plot("fit")
    image = pyplot.imread(io.BytesIO(figure._repr_png_()))
    assert to_hex(image[200, 350]) == PALETTE[1]


def test_curves_match_reference_density():
    count = stats.poisson(2.5)
    draws = {"x": through(GAMMA, Z), "k": through(count, Z)}
    continuous_axes, discrete_axes = (
        tp.compare(draws, {"x": GAMMA, "k": count}).plot("density").axes
    )
    x, density = get_line_data(continuous_axes, "exact")
    np.testing.assert_allclose(density, GAMMA.pdf(x))
    k, probability = get_line_data(discrete_axes, "exact")
    np.testing.assert_allclose(probability, count.pmf(k))
    assert [bar.get_height() for bar in discrete_axes.patches][2] == np.mean(draws["k"] == k[2])


def test_contours_match_reference_regions():
    distribution = stats.multivariate_normal([1, -20], [[1, -2], [-2, 9]])
    (axes,) = (
        tp.compare({"x": autoregressive(1, shape=(2,)) + distribution.mean}, {"x": distribution})
        .plot("pairs")
        .axes
    )
    for path, mass in zip(axes.collections[0].get_paths(), (0.95, 0.8, 0.5), strict=True):
        radius = 2 * (distribution.logpdf(distribution.mean) - distribution.logpdf(path.vertices))
        assert stats.chi2(2).cdf(np.median(radius)) == pytest.approx(mass, abs=0.03)


def test_contours_enclose_nominal_mass_of_narrow_modes():
    distribution = tp.models.USquaredInverse().posterior([0.5, 0.7])
    u = distribution.sample(4000, seed=1)["u"]
    (axes,) = tp.compare({"u": u.reshape(4, 1000, 2)}, distribution).plot("pairs").axes
    for path, mass in zip(axes.collections[0].get_paths(), (0.95, 0.8, 0.5), strict=True):
        is_enclosed = sum(Path(polygon).contains_points(u) for polygon in path.to_polygons())
        assert np.mean(is_enclosed) == pytest.approx(mass, abs=0.04)


@pytest.mark.parametrize("rho", [0, 0.9])
def test_confidence_band_has_nominal_coverage(rho):
    draws = np.moveaxis(autoregressive(1, rho, shape=(300,)), 2, 0)
    exit_count = 0
    for chains, ess in zip(draws, np.minimum(compute_bulk_ess(draws), 4000), strict=True):
        probabilities, low, high = compute_band(ess, 0.05)
        difference = (
            np.searchsorted(np.sort(chains, None), stats.norm.ppf(probabilities)) / 4000
            - probabilities
        )
        exit_count += np.any((difference < low - 1e-12) | (difference > high + 1e-12))
    assert exit_count <= stats.binom(300, 0.05).ppf(0.999)


def test_biased_draws_exit_the_band():
    (axes,) = tp.compare({"x": Z + 0.3}, {"x": stats.norm()}).plot("ecdf").axes
    assert (
        get_line_data(axes, "draws")[1].min()
        < 2 * axes.collections[0].get_paths()[0].vertices[:, 1].min()
    )


def test_large_report_plots_worst_quantities_with_truncation_note():
    draws = autoregressive(1, draws=300, shape=(200,))
    draws[..., 137] += 1
    figure = tp.compare({"x": draws}, {"x": stats.norm()}).plot("density")
    assert len(figure.axes) == 12 and figure.axes[0].get_xlabel() == "x[137]"
    assert "the worst 12 of 200" in figure.get_suptitle()


@pytest.mark.parametrize(
    "values",
    [np.full((2, 50, 2), np.nan), np.zeros((1, 50, 2)), np.ones((12, 1, 2)) * [1, np.inf]],
    ids=["nan", "constant", "one draw"],
)
def test_degenerate_draws_render(values):
    chains = Chains({"x": values}, {"energy": values[..., -1]})
    report = tp.compare(chains, {"x": stats.multivariate_normal([0, 0])})
    for figure in [report.plot(), *tp.plots.figures(report).values()]:
        render_figure(figure)
    assert "PASS" not in report.plot().get_suptitle()


def test_report_without_reference_plots_draws_only():
    report = report_diagnostics({"x": Z, "y": Z > 0}, "There is none.")
    assert list(tp.plots.figures(report)) == ["density", "pairs", "trace"]
    assert "There is none." in report.plot().get_suptitle()
    for kind, message in (("ecdf", "no data"), ("forest", "must be one of")):
        with pytest.raises(tp.InputError, match=message):
            report.plot(kind)


def test_belief_plots_sequential_updates():
    coin = tp.models.BetaBernoulli(a=2, b=5)
    (axes,) = tp.plots.belief(coin, np.array([1, 1, 0, 1]), after=[0, 2, 4]).axes
    for label, a, b in (("prior", 2, 5), ("after 2", 4, 5), ("after 4", 5, 6)):
        theta, density = get_line_data(axes, label)
        np.testing.assert_allclose(density, stats.beta(a, b).pdf(theta))
    with pytest.raises(tp.InputError, match="from 0 to 4"):
        tp.plots.belief(coin, np.array([1, 1, 0, 1]), after=[5])


@pytest.mark.parametrize("method", ["importance sampling", "score test"])
def test_figures_label_only_an_exact_reference_as_exact(method):
    draws = {"x": autoregressive(1, shape=(2,))}
    report = replace(tp.compare(draws, {"x": stats.multivariate_normal([0, 0])}), method=method)
    if method == "score test":
        report = replace(report, reference=None)
    figures = tp.plots.figures(report).values()
    text = " ".join(item.get_text() for figure in figures for item in figure.findobj(Text))
    assert "exact" not in text
    assert ("estimated" in text) == (method == "importance sampling")
