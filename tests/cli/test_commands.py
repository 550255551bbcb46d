import io
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import truepost as tp

FLAT_PRIOR = "--set a=1 --set b=1"


def test_list_prints_models_and_hyperparameters(run_cli):
    text = run_cli("list").out
    assert all(f"{name}\n" in text for name in tp.models.NAMES)
    assert "a=2  b=2" in text
    records = run_cli("list --json").records
    assert [record["model"] for record in records] == list(tp.models.NAMES)
    assert records[0]["hyperparameters"] == {"a": 2, "b": 2}


def test_help_and_list_import_no_heavy_library():
    code = (
        "import runpy, sys\n"
        "for sys.argv[1:] in (['--help'], ['check', '--help'], ['list']):\n"
        "    try: runpy.run_module('truepost', run_name='__main__')\n"
        "    except SystemExit as end: assert end.code == 0\n"
        "heavy = {'pymc', 'pytensor', 'pandas', 'xarray', 'matplotlib', 'scipy.stats', 'numba'}\n"
        "assert not heavy & set(sys.modules), heavy & set(sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
    assert "calibrate" in process.stdout


def test_check_matches_published_values_and_saves_report(run_cli, published_data_directory):
    data = published_data_directory / "bda3" / "placenta_previa.csv"
    result = run_cli(
        f"check beta-bernoulli --data {data} {FLAT_PRIOR} --seed 1 --json --out results"
    )
    [record] = result.records
    assert (result.status, record["verdict"], record["method"]) == (0, "pass", "closed form")
    [theta] = record["quantities"]
    assert {"name", "exact_mean", "exact_sd", "mean", "sd", "ess_bulk", "r_hat"} <= set(theta)
    assert (theta["exact_mean"], theta["exact_sd"]) == pytest.approx((0.446029, 0.015854), abs=1e-6)
    assert tp.load("results").to_dict()["quantities"] == record["quantities"]
    assert {"report.html", "draws.nc", "fit.png"} <= {p.name for p in Path("results").iterdir()}
    assert (
        run_cli(f"check --seed 1 beta-bernoulli --json --data {data} {FLAT_PRIOR}").out
        == result.out
    )
    assert (
        run_cli(f"compare beta-bernoulli results/draws.nc --data {data} {FLAT_PRIOR}").status == 0
    )


def test_exit_status_encodes_verdict(run_cli, write_file):
    write_file("one.csv", "k\n1\n")
    write_file("references.py", "from scipy.stats import beta\ncorrect = {'theta': beta(3, 2)}\n"
          "swapped = {'theta': beta(2, 3)}")  # fmt: skip
    command = "check beta-bernoulli --data one.csv --seed 1"
    assert run_cli(f"{command} --reference references.py:correct").status == 0
    failed = run_cli(f"{command} --reference references.py:swapped")
    assert failed.status == 1 and "FAIL" in failed.out and "Seed 1." in failed.out
    assert run_cli(f"{command} --draws 10").status == 3
    assert sorted(path.name for path in Path().iterdir()) == ["one.csv", "references.py"]


def test_check_defaults_to_all_models(run_cli, write_file, monkeypatch):
    monkeypatch.setattr(tp.models, "NAMES", ("beta-bernoulli", "gaussian-mean"))
    monkeypatch.setattr("truepost.reporting.save._render_figures", lambda report: {})
    result = run_cli("check --seed 1 --out figures")
    lines = result.out.splitlines()
    assert [line.split()[:2] for line in lines[1:3]] == [[name, "pass"] for name in tp.models.NAMES]
    assert (result.status, lines[-1]) == (0, "2 models: 2 pass.")
    assert tp.load("figures/gaussian-mean").model == "gaussian-mean"

    write_file("x.csv", "x\n0.5\n0.9\n")
    result = run_cli("check beta-bernoulli gaussian-mean --data x.csv --seed 1 --json")
    assert result.status == 2 and "beta-bernoulli: Row 2" in result.err
    assert [record["model"] for record in result.records] == ["gaussian-mean"]


def test_exact_preserves_labels_and_counts_missing_cells(run_cli, write_file):
    write_file("poll.csv", "The poll;\nChoice;Count\nBush;727\nДукакис;583\nother;\nother;137\n")
    [record] = run_cli("exact dirichlet --data poll.csv --set alpha=1 --json").records
    distribution = stats.beta(584, 728 + 138)
    assert record["quantities"][1] == pytest.approx(
        {
            "name": "theta[Дукакис]",
            "exact_mean": distribution.mean(),
            "exact_sd": distribution.std(),
        }
        | {
            "lower_95": distribution.ppf(0.025),
            "median": distribution.median(),
            "upper_95": distribution.ppf(0.975),
        }
    )
    text = run_cli("exact dirichlet --data poll.csv --set alpha=1").out
    assert all(substring in text for substring in ("0.40275", "1 missing cell", "starts at row 2"))


@pytest.mark.parametrize(
    "text",
    [
        "k\n1\n1\n0\n",
        "Survived\nYes\nyes\nNO\n",
        "TRUE\nTRUE\nFALSE\n",
        "2,3\n",
        "ID,K\n1,1\n2,1\n3,0",
    ],
)
def test_outcome_encodings_give_same_posterior(run_cli, write_file, text):
    write_file("data.csv", text)
    [record] = run_cli(f"exact beta-bernoulli --data data.csv {FLAT_PRIOR} --json").records
    assert record["quantities"][0]["exact_mean"] == pytest.approx(3 / 5)


def test_columns_and_decimal_options(run_cli, write_file):
    def compute_exact_mean(options):
        [record] = run_cli(f"exact gaussian-mean --json {options}").records
        return record["quantities"][0]["exact_mean"]

    write_file("wide.csv", "height,weight\n9,1.5\n7,2.5\n")
    write_file("headerless.csv", "1,5\n2,5\n")
    assert run_cli("exact gaussian-mean --data wide.csv").is_rejected("--columns")
    assert run_cli("exact gaussian-mean --data headerless.csv").is_rejected("--decimal comma")
    expected = pytest.approx((4 / 0.1) / (1 / 0.3 + 2 / 0.1))
    assert compute_exact_mean("--data wide.csv --columns WEIGHT") == expected
    assert compute_exact_mean("--data headerless.csv --decimal comma") == expected


@pytest.mark.parametrize("name", [name for name in tp.models.NAMES if name != "cos-uniform"])
def test_simulated_data_round_trip_exactly(run_cli, name):
    assert run_cli(f"simulate {name} --seed 4 -n 30 --out data.csv").status == 0
    model = tp.models.named(name)()
    simulated, read = model.simulate(30, seed=4), tp.files.read_table("data.csv")
    assert read.to_dict("list") == simulated.to_dict("list")
    assert model.scaled_to(read) == model.scaled_to(simulated)
    assert model.notes(read) == model.notes(simulated)


def test_simulate_prints_csv_and_does_not_overwrite(run_cli, write_file):
    result = run_cli("simulate gaussian-mean -n 5")
    assert len(pd.read_csv(io.StringIO(result.out))) == 5
    assert (
        run_cli(f"simulate gaussian-mean -n 5 --seed {result.err.split()[1][:-1]}").out
        == result.out
    )
    write_file("existing.csv", "existing")
    assert run_cli("simulate gaussian-mean --out existing.csv").is_rejected("exists")
    assert Path("existing.csv").read_text() == "existing"


def test_compare_aligns_csv_draws_by_label(run_cli, write_file):
    write_file("poll.csv", "choice,count\nyes,30\nno,9\nmaybe,4\n")
    draws = pd.DataFrame(np.random.default_rng(5).dirichlet([5, 31, 10], 4000))
    draws["extra"], draws["chain"] = draws[0] ** 2, np.repeat(range(4), 1000)

    def compare_with_labels(*labels):
        header = [*(f"theta[{label}]" for label in labels), "extra", "chain"]
        draws.to_csv("draws.csv", header=header, index=False)
        return run_cli("compare dirichlet draws.csv --data poll.csv --set alpha=1 --json")

    correct = compare_with_labels("maybe", "yes", "no")
    assert (correct.status, correct.records[0]["unjudged"]) == (0, ["extra"])
    assert compare_with_labels("yes", "no", "maybe").status == 1
    assert compare_with_labels("maybe", "yes", "never").is_rejected("labels of theta")
    draws.drop(columns=2).to_csv("draws.csv", header=["theta.1", "theta.2", "extra", "chain"])
    assert run_cli("compare draws.csv dirichlet --data poll.csv").is_rejected("shape (2,)")


def test_calibrate_saves_report_and_resumes_checkpoint(run_cli, monkeypatch):
    monkeypatch.setattr("truepost.reporting.save._render_figures", lambda report: {})
    command = "calibrate beta-bernoulli --simulations 100 --cores 1 --out runs --json"
    first = run_cli(f"{command} --seed 1")
    assert (first.status, first.records[0]["simulations"]) == (0, 100)
    assert tp.load("runs").verdict == "pass"
    assert run_cli(command).out == first.out
    assert run_cli(f"{command} --set a=5").is_rejected("cannot be resumed")


@pytest.mark.parametrize(
    ("command", "substring"),
    [
        ("", "COMMAND"),
        ("chek", "'chek'"),
        ("check beta", "no model called 'beta'"),
        ("check beta-bernoulli --seed -1", "--seed"),
        ("check beta-bernoulli --bogus", "--bogus"),
        ("check beta-bernoulli --set a", "KEY=VALUE"),
        ("check beta-bernoulli --set c=1", "It has a, b."),
        ("check beta-bernoulli --set a=-1", "-1"),
        ("check beta-bernoulli --set a=two", "two"),
        ("check beta-bernoulli --set a=0,5", "(0, 5)"),
        ("check beta-bernoulli --draws 0", "draws"),
        ("check beta-bernoulli --alpha 2", "alpha"),
        ("check beta-bernoulli --data absent.csv", "absent.csv"),
        ("check beta-bernoulli --data bad.csv", "Row 4, column 'k': 2"),
        ("check beta-bernoulli --columns k", "--columns needs --data"),
        ("check beta-bernoulli --out bad.csv", "is a file"),
        ("check beta-bernoulli --out .", "report.html was not written by truepost"),
        ("check --data bad.csv", "needs a model"),
        ("compare beta-bernoulli absent.nc", "absent.nc"),
        ("simulate gaussian -n 99999999999", "5,000,000"),
        ("check \x1b[2J.py", "\\x1b[2J.py"),
    ],
)
def test_invalid_input_prints_one_message_and_exits_with_status_2(
    run_cli, write_file, command, substring
):
    write_file("bad.csv", "k\n1\n\n2\n")
    write_file("report.html", "existing")
    assert run_cli(command).is_rejected(substring)


def test_internal_error_exits_with_status_70(run_cli, monkeypatch):
    monkeypatch.setattr("truepost.api.check", lambda *args, **options: 1 / 0)
    result = run_cli("check beta-bernoulli")
    assert result.status == 70 and "Traceback" in result.err


def test_error_messages_name_cli_flags(run_cli, write_file):
    write_file("heights.csv", "x\n171.5\n183.0\n166.2\n")
    write_file("years.csv", "2024\n0.5\n0.9\n")
    result = run_cli("check gaussian-mean --data heights.csv")
    assert result.is_rejected("implausible", "prior_mean") and result.err.count("--set") == 1
    assert run_cli("exact gaussian-mean --data years.csv").is_rejected("Set --header-row to")


def test_var_names_is_forwarded_only_if_set(run_cli, write_file, monkeypatch):
    def record_options(*args, **options):
        calls.append(options)
        raise tp.InputError("recorded")

    calls = []
    monkeypatch.setattr("truepost.api.compare", record_options)
    write_file("draws.csv", "chain,theta\n0,0.25\n0,0.5\n")
    run_cli("compare beta-bernoulli draws.csv")
    run_cli("compare beta-bernoulli draws.csv --var-names theta,tau")
    assert "var_names" not in calls[0] and calls[1]["var_names"] == ["theta", "tau"]
