import html
import json
import os
import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from datetime import date

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import truepost as tp
from truepost.calibration.report import Calibration
from truepost.calibration.uniformity import RankStatistics
from truepost.core.draws import Chains
from truepost.core.labels import Labels
from truepost.distributions.base import Standard
from truepost.distributions.tabulated import deserialize_posterior, serialize_posterior
from truepost.files import read_draws
from truepost.verdict import as_posterior, report_diagnostics

SCRIPT = "<script>document.title='ran'</script>"
PRICE = "$цена_$\\bad{"
CATEGORIES = ("東京", '"><img src=x>')


@pytest.fixture(scope="module")
def report():
    distributions = {
        SCRIPT: Standard(stats.gamma, 3, scale=2),
        PRICE: Standard(stats.norm, [1, -4], 0.3),
    }
    labels = Labels({PRICE: ["city"]}, {"city": CATEGORIES})
    posterior = tp.Posterior(
        distributions,
        lambda n, rng: {
            name: distribution.draw(n, rng) for name, distribution in distributions.items()
        },
        log_evidence=-12.5,
        explanation=[f"{SCRIPT} was eliminated."],
        labels=labels,
    )
    rng = np.random.default_rng(3)
    values = {k: x.reshape(2, 400, *x.shape[1:]) for k, x in posterior.sample(800, rng).items()}
    values[PRICE][..., 1] += 0.2
    chains = Chains(values, {"diverging": np.zeros((2, 400), bool)}, labels, {"y": np.arange(3.0)})
    return replace(
        tp.compare(chains, posterior),
        model=SCRIPT,
        description=f"</pre>{SCRIPT}",
        hyperparameters={"a": 2.5, "mean": (1.0, 2.0), "bound": np.inf, SCRIPT: None},
        seed=41,
        fit=lambda figure, draws: figure.subplots().plot([0, 1, 4]),
    )


@pytest.fixture(scope="module")
def directory(report, tmp_path_factory):
    return report.save(tmp_path_factory.mktemp("saved") / "new" / "directory").parent


def test_report_round_trips(report, directory):
    loaded = tp.load(directory)
    assert loaded.verdict == "fail"
    assert (str(loaded), loaded.to_dict()) == (str(report), report.to_dict())
    assert (loaded.hyperparameters, loaded.description) == (
        report.hyperparameters,
        report.description,
    )
    pd.testing.assert_frame_equal(loaded.table, report.table)
    assert_array_equal(loaded.chains.values[PRICE], report.chains.values[PRICE])
    assert loaded.reference.log_evidence == -12.5
    assert loaded.reference.cdf(SCRIPT, 4.2) == stats.gamma.cdf(4.2, 3, scale=2)
    assert loaded.reference.sample(30_000, seed=1)[PRICE].shape == (30_000, 2)
    assert tp.compare(loaded.chains, loaded.reference).verdict == "fail"


def test_loaded_report_renders_same_figures(directory):
    from PIL import Image

    figures = tp.plots.figures(tp.load(directory))
    assert {f"{name}.png" for name in figures} == {path.name for path in directory.glob("*.png")}
    assert_array_equal(
        figures["fit"].axes[0].images[0].get_array(), Image.open(directory / "fit.png")
    )


def test_arviz_reads_saved_draws(report, directory):
    import arviz as az

    with az.from_netcdf(directory / "draws.nc") as tree:
        assert_array_equal(
            tree.posterior[PRICE].sel(city="東京"), report.chains.values[PRICE][..., 0]
        )
        assert tree.sample_stats["diverging"].dtype == bool
        assert len(az.summary(tree)) == 3
    assert list(read_draws(directory / "draws.nc").values) == [SCRIPT, PRICE]


def test_date_and_tuple_labels_round_trip(tmp_path, monkeypatch):
    monkeypatch.setattr("truepost.reporting.save._render_figures", lambda report: {})
    coords = {"day": (date(2020, 1, 2), date(2020, 1, 3)), "pair": (("a", 1), ("b", 2))}
    draws = np.random.default_rng(0).normal(size=(2, 20, 2, 2))
    draws[0, 0] = np.nan
    chains = Chains({"x": draws}, labels=Labels({"x": ("day", "pair")}, coords))
    report_diagnostics(chains, "None was given.").save(tmp_path)
    loaded = tp.load(tmp_path)
    assert (loaded.reference, loaded.chains.labels) == (None, chains.labels)
    assert_array_equal(read_draws(tmp_path / "draws.nc").values["x"], draws)


def test_saving_calibration_preserves_checkpoint(tmp_path):
    ranks = np.random.default_rng(0).random((60, 1))
    statistics = (RankStatistics(SCRIPT, 0.1, 1.1, 0.5, 0.9, 0.4, ""),)
    report = Calibration(
        "pass", "Even.", 0.01, 60, statistics, ranks, 0, 1, 0, 99, 0.3, np.inf, seed=2
    )
    (tmp_path / "simulations.jsonl").write_text("kept")
    page = report.save(tmp_path).read_text(encoding="utf-8")
    loaded = tp.load(tmp_path)
    assert (loaded.to_dict(), loaded.detectable_spread) == (report.to_dict(), np.inf)
    assert_array_equal(loaded.ranks, ranks)
    assert page.count("<img") == 2 and "<script" not in page
    assert (tmp_path / "simulations.jsonl").read_text() == "kept"


TWO_MODES = stats.Mixture([stats.Normal(mu=-8, sigma=0.2), stats.Normal(mu=3, sigma=0.5)])


@pytest.mark.parametrize(
    "distribution",
    [stats.beta([0.5, 30], 0.7), stats.cauchy(1e6, 3), stats.expon(0, 1e-6), TWO_MODES],
    ids=["bounded", "heavy", "small", "two modes"],
)
def test_tabulated_marginal_preserves_its_distribution(distribution):
    original = as_posterior({"x": distribution})
    restored = deserialize_posterior(serialize_posterior(original))
    probabilities = np.linspace(0.001, 0.999, 200)
    points = original.quantile("x", probabilities)
    assert_array_equal(restored.sd("x"), original.sd("x"))
    assert_allclose(restored.cdf("x", points), original.cdf("x", points), atol=1e-4)
    assert_allclose(
        original.cdf("x", restored.quantile("x", probabilities)).T - probabilities, 0, atol=1e-4
    )
    assert_allclose(restored.density("x", points), original.density("x", points), rtol=0.01)


def test_tabulated_discrete_marginal_preserves_pmf():
    distribution = stats.poisson(300.5)
    restored = deserialize_posterior(serialize_posterior(as_posterior({"k": distribution})))
    points, probabilities = np.arange(230, 380, 0.5), np.linspace(0.01, 0.99, 50)
    assert_allclose(restored.cdf("k", points), distribution.cdf(points))
    assert_allclose(restored.density("k", points), distribution.pmf(points))
    assert_array_equal(restored.quantile("k", probabilities), distribution.ppf(probabilities))


def rewrite_archive(directory, target, transform_member):
    with zipfile.ZipFile(directory / "report.zip") as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, transform_member(name, old.read(name)))
    return target


def test_load_rejects_newer_pickled_and_corrupt_archives(directory, tmp_path):
    def increment_format(name, content):
        return json.dumps(json.loads(content) | {"format": 3}) if ".json" in name else content

    np.save(tmp_path / "objects.npy", np.array([{}], dtype=object))

    def replace_with_pickle(name, content):
        return (tmp_path / "objects.npy").read_bytes() if ".npy" in name else content

    (tmp_path / "truncated.zip").write_bytes((directory / "report.zip").read_bytes()[:5000])
    for path, message in [
        (rewrite_archive(directory, tmp_path / "newer.zip", increment_format), "format 3"),
        (rewrite_archive(directory, tmp_path / "pickled.zip", replace_with_pickle), "pickle"),
        (tmp_path / "truncated.zip", "corrupt"),
        (tmp_path, "No such file"),
    ]:
        with pytest.raises(tp.InputError, match=message):
            tp.load(path)


def run_chromium(page, temporary_directory, action):
    names = ("chromium", "chromium-browser", "google-chrome")
    if not (browser := next(filter(None, map(shutil.which, names)), None)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    flags = [
        "--headless",
        "--disable-gpu",
        "--disable-quic",
        "--no-first-run",
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
    ]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *flags,
        f"--user-data-dir={temporary_directory / 'profile'}",
        action,
        page.as_uri(),
    ]
    return subprocess.run(command, capture_output=True, timeout=180, check=True).stdout.decode()


def test_html_is_self_contained_in_a_browser(report, directory, tmp_path):
    page = tmp_path / "alone.html"
    # The content security policy is removed, so that only the escaping is tested.
    source = (directory / "report.html").read_text(encoding="utf-8")
    page.write_text(re.sub("<meta http-equiv.*", "", source), encoding="utf-8")
    dom = run_chromium(page, tmp_path, "--dump-dom")
    assert "<script" not in dom and "<title>FAIL" in dom
    assert set(re.findall(r'<[^>]*(?:src|href)="?(.{5})', dom)) == {"data:"}
    assert dom.count("<img") == len(list(directory.glob("*.png")))
    text = " ".join(html.unescape(re.sub("<[^>]*>", " ", dom.partition("<body>")[2])).split())
    assert text.startswith(f"FAIL {SCRIPT} {report.reason}")
    parts = ["Statistics", f"{PRICE}[東京]", "Figures", "Model", "eliminated", "seed 41", "pymc"]
    positions = [text.rindex(part) for part in parts]
    assert positions == sorted(positions)

    run_chromium(directory / "report.html", tmp_path, f"--print-to-pdf={tmp_path / 'page.pdf'}")
    assert 2 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes())) <= 5
