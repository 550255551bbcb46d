import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_array_equal
from scipy import stats

import truepost as tp
from truepost.analytic import Standard
from truepost.core.labels import Labels
from truepost.errors import InputError
from truepost.files import read_draws
from truepost.verdict.draws import align_draws, as_chains

RNG = np.random.default_rng(7)
MU, MATRIX = RNG.normal(size=(2, 5)), RNG.normal(size=(2, 5, 2, 3))
DIVERGING = RNG.random((2, 5)) < 0.3


def make_groups():
    return {
        "posterior": xr.Dataset(
            {"mu": (("draw", "chain"), MU.T), "A": (("chain", "draw", "row", "col"), MATRIX)},
            {"chain": [0, 1], "draw": range(5), "row": ["Ω", "b"], "col": [10, 20, 30]},
        ),
        "sample_stats": xr.Dataset({"diverging": (("chain", "draw"), DIVERGING)}),
        "warmup_posterior": xr.Dataset({"mu": (("chain", "draw"), np.zeros((2, 9)))}),
    }


def write_stan_csv(path, chain, warmup=0, marker=True, thin=1):
    """CmdStan's layout: column-major order and 1-based indices."""
    cells = [(i, j) for j in range(3) for i in range(2)]
    names = ["lp__", "treedepth__", "divergent__", "mu", *(f"A.{i + 1}.{j + 1}" for i, j in cells)]
    rows = [
        [-7.5, 8 + n, int(DIVERGING[chain, n]), MU[chain, n], *(MATRIX[chain, n][c] for c in cells)]
        for n in range(5)
    ]
    lines = [
        "# model = example_model",
        "# method = sample (Default)",
        f"#     num_warmup = {warmup * thin or 1000}",
        f"#     save_warmup = {'true' if warmup else 'false (Default)'}",
        f"#     thin = {thin}",
        "#       max_depth = 10 (Default)",
        ",".join(names),
        *[",".join(["99"] * len(names))] * warmup,
        *["# Adaptation terminated", "# Step size = 0.8"] * marker,
        *(",".join(map(str, row)) for row in rows),
        "#  Elapsed Time: 0.01 seconds (Warm-up)",
    ]
    path.write_text("\n".join(lines) + "\n")
    return path


def assert_expected_chains(chains):
    assert set(chains.values) == {"mu", "A"}
    assert_array_equal(chains.values["mu"], MU)
    assert_array_equal(chains.values["A"], MATRIX)
    assert_array_equal(chains.stats["diverging"], DIVERGING)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["netcdf", "old netcdf", "zarr", "old zarr"])
def test_arviz_files_keep_their_labels(tmp_path, form):
    path = tmp_path / "draws"
    if form == "netcdf":
        xr.DataTree.from_dict(make_groups()).to_netcdf(path, engine="h5netcdf")
    elif form == "zarr":
        xr.DataTree.from_dict(make_groups()).to_zarr(path)
    # ArviZ 0.x wrote one group after another.
    for name, group in make_groups().items():
        if form == "old netcdf":
            encoding = {variable: {"zlib": True} for variable in group.data_vars}
            mode = "a" if path.exists() else "w"
            group.to_netcdf(path, mode=mode, group=name, engine="h5netcdf", encoding=encoding)
        elif form == "old zarr":
            group.to_zarr(path, mode="a", group=name, zarr_format=2, consolidated=False)
    chains = read_draws(path)
    assert_expected_chains(chains)
    assert chains.labels.format_element_names("A", (2, 3))[:2] == ["A[Ω, 10]", "A[Ω, 20]"]


@pytest.mark.parametrize(
    "options", [{}, {"warmup": 3}, {"warmup": 3, "marker": False, "thin": 2}, {"marker": False}]
)
def test_cmdstan_files(tmp_path, options):
    paths = [write_stan_csv(tmp_path / f"output_{c}.csv", c, **options) for c in range(2)]
    chains = read_draws(*paths)
    assert_expected_chains(chains)
    assert chains.stats["reached_max_treedepth"][0].tolist() == [False, False, True, True, True]
    assert_expected_chains(read_draws(tmp_path))


def test_invalid_cmdstan_files_raise(tmp_path):
    good, bad = write_stan_csv(tmp_path / "good.csv", 0), tmp_path / "bad.csv"
    text = good.read_text()
    lines = text.splitlines(keepends=True)
    for content, message in [
        ("".join(lines[:-2]) + lines[-2][:12], "line 14 has .* of 10 values"),
        ("".join(lines[:-2]), "differ in length"),
        ("".join(lines[:9]), "no draw after"),
        (text.replace(",mu,", ",nu,"), "differ in their variables"),
        (text.replace("= sample", "= variational"), "variational"),
        (text.replace("A.2.3", "A.3.3"), "do not fill an array"),
    ]:
        bad.write_text(content)
        with pytest.raises(InputError, match=message):
            read_draws(good, bad)
    with pytest.raises(InputError, match="twice"):
        read_draws(good, good)


@pytest.mark.parametrize(
    ("chain", "draw", "element", "csv_options"),
    [
        ("chain", "draw", "A[{0}, {1}]", {}),
        (".chain", ".iteration", "A[{2},{3}]", {"index": False}),
        ("Chain", "Draw", "A.{2}.{3}", {"sep": ";", "decimal": ",", "index": False}),
    ],
)
def test_table_rows_in_any_order(tmp_path, chain, draw, element, csv_options):
    columns = {chain: np.repeat([1, 2], 5), draw: np.tile(range(5), 2), "mu": MU.ravel()}
    columns["diverging"] = DIVERGING.ravel()
    for i, j in np.ndindex(2, 3):
        columns[element.format(i, j, i + 1, j + 1)] = MATRIX[..., i, j].ravel()
    shuffled = pd.DataFrame(columns).sample(frac=1, random_state=1).iloc[:, ::-1]
    shuffled.to_csv(tmp_path / "draws.csv", **csv_options)
    assert_expected_chains(read_draws(tmp_path / "draws.csv"))


def test_labels_are_kept_and_indices_sort_numerically(tmp_path):
    header = ",".join(f"b[{i}]" for i in sorted(map(str, range(1, 11))))
    values = ",".join(sorted(map(str, range(1, 11))))
    (tmp_path / "d.csv").write_text(f"chain,p[no],p[yes],{header}\n0,0.3,0.7,{values}\n")
    chains = read_draws(tmp_path / "d.csv")
    assert chains.labels.format_element_names("p", (2,)) == ["p[no]", "p[yes]"]
    assert chains.values["b"].ravel().tolist() == list(range(1, 11))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mu,nu\n0.5,1\n", "column called chain"),
        ("chain,mu\n0,0.5\n0,1\n1,2\n", "differ in length"),
        ("chain,mu\n0,0.5\n0,oops\n", "row 3, column 'mu': 'oops'"),
        ("chain,mu\n0,0.5\n,1.5\n", "row 3 names no chain"),
        ("chain,draw,mu\n0,1,0.5\n0,1,1.5\n", "repeats a draw"),
        ("chain,mu,mu\n0,0.5,1\n", "two columns for mu"),
    ],
)
def test_tables_without_draws_raise(tmp_path, text, message):
    (tmp_path / "draws.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_draws(tmp_path / "draws.csv")


def test_netcdf_file_with_no_groups(tmp_path):
    make_groups()["posterior"][["mu"]].to_netcdf(tmp_path / "draws.nc", engine="h5netcdf")
    assert_array_equal(read_draws(tmp_path / "draws.nc").values["mu"], MU)


def test_invalid_netcdf_files_raise(tmp_path):
    path = tmp_path / "draws.nc"
    xr.DataTree.from_dict({"prior": make_groups()["posterior"]}).to_netcdf(path)
    with pytest.raises(InputError, match="no posterior group"):
        read_draws(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match="cannot be read as netCDF"):
        read_draws(path)
    with pytest.raises(InputError, match="No such file"):
        read_draws(tmp_path / "absent.nc")


def test_small_file_that_unpacks_to_terabytes_raises_before_loading(tmp_path):
    with h5py.File(tmp_path / "draws.nc", "w") as file:
        array = file.create_dataset("posterior/mu", (4, 10**11), float, chunks=(1, 1000))
        for axis, name in enumerate(["chain", "draw"]):
            scale = file.create_dataset(f"posterior/{name}", (array.shape[axis],), int, chunks=(4,))
            scale.make_scale(name)
            array.dims[axis].attach_scale(scale)
    with pytest.raises(InputError, match="limit is 100,000,000"):
        read_draws(tmp_path / "draws.nc")


def read_columns(directory, columns, chain_column="chain"):
    path = directory / "draws.csv"
    pd.DataFrame({chain_column: np.repeat([1, 2], 5)} | columns).to_csv(path, index=False)
    return read_draws(path)


def align_first_draw(chains, labels):
    reference = tp.Posterior(
        {"b": Standard(stats.norm, np.zeros(3))},
        None,
        labels=Labels({"b": ["group"]}, {"group": labels}),
    )
    return align_draws(chains, reference, "b")[0][0, 0].tolist()


@pytest.mark.parametrize("template", ["A.{}.{}.", "A.{}..{}."])
def test_names_converted_by_r(tmp_path, template):
    columns = {
        template.format(i + 1, j + 1): MATRIX[..., i, j].ravel() for i, j in np.ndindex(2, 3)
    }
    others = {"sd.y": 1.5, "sd.b.1.": 2.5, "sd.b.2.": 3.5, "p.no.": 0.3, "p.yes.": 0.7}
    chains = read_columns(tmp_path, columns | others)
    assert list(chains.values) == ["A", "sd.y", "sd.b", "p"]
    assert_array_equal(chains.values["A"], MATRIX)
    assert chains.labels.format_element_names("p", (2,)) == ["p[no]", "p[yes]"]


@pytest.mark.parametrize("labels", [[3, 1, 2], [2, 0, 1], [2021, 2019, 2020], [1, 2, 3]])
@pytest.mark.parametrize("order", [list, sorted])
def test_integer_labels_are_matched_by_label(tmp_path, labels, order):
    chains = read_columns(tmp_path, {f"b[{label}]": label for label in order(labels)})
    assert align_first_draw(chains, labels) == labels
    assert align_first_draw(as_chains(chains.to_datatree()), labels) == labels


@pytest.mark.parametrize(
    ("template", "chain_column"), [("b.{}", "chain"), ("b.{}.", "chain"), ("b[{}]", ".chain")]
)
def test_one_based_positions_against_integer_labels(tmp_path, template, chain_column):
    chains = read_columns(tmp_path, {template.format(i): 10 * i for i in (1, 2, 3)}, chain_column)
    for labels in ([0, 1, 2], [1, 2, 3], [2021, 2019, 2020], [2, 3, 4], list("cab")):
        assert align_first_draw(chains, labels) == [10, 20, 30]
    with pytest.raises(InputError, match="ambiguous"):
        align_first_draw(chains, [3, 1, 2])


def test_overlapping_integer_labels_raise(tmp_path):
    chains = read_columns(tmp_path, {f"b[{label}]": label for label in (2, 3, 4)})
    with pytest.raises(InputError, match="labels of b do not match"):
        align_first_draw(chains, [1, 2, 3])


def test_labels_are_matched_beside_an_axis_of_length_one(tmp_path):
    chains = read_columns(tmp_path, {f"b[0, {label}]": label for label in (1, 2, 3)})
    assert align_first_draw(chains, [3, 1, 2]) == [3, 1, 2]


@pytest.mark.parametrize("name", ["step", "sample"])
@pytest.mark.parametrize("values", [[3, 1, 3, 2, 1] * 2, [40, 7, 19, 2, 88] * 2])
def test_integer_variable_is_not_a_draw_counter(tmp_path, name, values):
    chains = read_columns(tmp_path, {name: values, "mu": MU.ravel()})
    assert chains.values[name].ravel().tolist() == values
    assert_array_equal(chains.values["mu"], MU)


def test_evenly_spaced_steps_are_a_draw_counter(tmp_path):
    chains = read_columns(tmp_path, {"step": [50, 40, 30, 20, 10] * 2, "mu": MU.ravel()})
    assert list(chains.values) == ["mu"]
    assert_array_equal(chains.values["mu"], MU[:, ::-1])


@pytest.mark.parametrize("flags", [DIVERGING * 1.0, np.where(DIVERGING, "true", "false")])
def test_turing_statistics(tmp_path, flags):
    internals = {"lp": -3.5, "hamiltonian_energy": 4.5, "numerical_error": flags.ravel()}
    chains = read_columns(tmp_path, {"iteration": [*range(5)] * 2, "mu": MU.ravel()} | internals)
    assert list(chains.values) == ["mu"]
    assert_array_equal(chains.stats["diverging"], DIVERGING)


@pytest.mark.filterwarnings("ignore")
def test_divergences_of_a_pymc_zarr_trace(tmp_path):
    import pymc as pm
    import zarr
    from pymc.backends.zarr import ZarrTrace

    with pm.Model():
        pm.Normal("mu", 0, 0.01)
        # A step size of 300 sds makes every trajectory diverge.
        step = pm.NUTS(step_scale=3, adapt_step_size=False)
        trace = ZarrTrace(zarr.storage.LocalStore(tmp_path / "trace"))
        tree = pm.sample(
            5, tune=2, chains=2, cores=1, step=step, trace=trace, random_seed=1, progressbar=False
        )
    for chains in (read_draws(tmp_path / "trace"), as_chains(tree)):
        assert_array_equal(chains.stats["diverging"], np.ones((2, 5), bool))
        assert "energy" in chains.stats


def test_divergences_of_several_step_methods_are_combined():
    dims, flags = ("chain", "draw"), np.stack([DIVERGING, np.zeros_like(DIVERGING)], axis=-1)
    for statistics in (
        {f"sampler_{i}__diverging": (dims, flags[..., i]) for i in range(2)},
        {"diverging": ((*dims, "diverging_dim_0"), flags)},
    ):
        tree = xr.DataTree.from_dict(make_groups() | {"sample_stats": xr.Dataset(statistics)})
        assert_array_equal(as_chains(tree).stats["diverging"], DIVERGING)


def test_unequal_weights_raise(tmp_path):
    weights = np.exp(MU.ravel())
    for column in ({".log_weight": MU.ravel()}, {"weight": weights / weights.sum()}):
        with pytest.raises(InputError, match="importance weights"):
            read_columns(tmp_path, {"mu": MU.ravel()} | column)
    assert list(read_columns(tmp_path, {"mu": MU.ravel(), ".log_weight": -2.5}).values) == ["mu"]
    assert list(read_columns(tmp_path, {"weight": weights}).values) == ["weight"]


def write_stan_output(path, settings, statistics, leading_rows=0):
    zeros = "0," * len(statistics.split(","))
    lines = [f"# {setting}" for setting in settings] + [f"{statistics},mu"]
    lines += [f"{zeros}{value}" for value in [99.0] * leading_rows + MU[0].tolist()]
    path.write_text("\n".join(lines) + "\n# Elapsed Time: 0.1 seconds\n")


SAVED_WARMUP = ["method = sample (Default)", "num_warmup = 3", "save_warmup = true"]


@pytest.mark.parametrize(
    ("settings", "statistics", "leading_rows"),
    [
        (["method = pathfinder"], "lp_approx__,lp__,path__", 0),
        (["method = laplace"], "log_p__,log_q__", 0),
        (["method = variational"], "lp__,log_p__,log_g__", 1),
        ([*SAVED_WARMUP, "algorithm = fixed_param"], "lp__,accept_stat__", 0),
        ([*SAVED_WARMUP, "algorithm = hmc (Default)"], "lp__,accept_stat__", 0),
    ],
)
def test_other_stan_algorithms(tmp_path, settings, statistics, leading_rows):
    write_stan_output(tmp_path / "output.csv", settings, statistics, leading_rows)
    write_stan_output(tmp_path / "mode.csv", ["method = optimize"], "lp__")
    chains = read_draws(tmp_path)
    assert list(chains.values) == ["mu"]
    assert_array_equal(chains.values["mu"], MU[:1])
    with pytest.raises(InputError, match="optimize"):
        read_draws(tmp_path / "mode.csv")


def test_stan_diagnostic_file_is_skipped(tmp_path):
    for chain in range(2):
        write_stan_csv(tmp_path / f"output_{chain}.csv", chain)
    diagnostic = tmp_path / "latent.csv"
    diagnostic.write_text("# method = sample\nlp__,energy__,mu,p_mu,g_mu\n" + "0,1,2,3,4\n" * 5)
    assert_expected_chains(read_draws(tmp_path))
    with pytest.raises(InputError, match="diagnostic_file"):
        read_draws(diagnostic)


def test_annotation_column_is_skipped(tmp_path):
    columns = {"mu": MU.ravel(), "sampler": "nuts", "Diverging": DIVERGING.ravel()}
    chains = read_columns(tmp_path, columns)
    assert list(chains.values) == ["mu"]
    assert_array_equal(chains.stats["diverging"], DIVERGING)
