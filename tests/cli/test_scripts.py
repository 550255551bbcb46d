import os
import signal
import subprocess
import sys

import numpy as np
import pytest

BINOMIAL_SCRIPT = """\
    import argparse
    import pymc as pm

    argparse.ArgumentParser().parse_args()
    print("building")

    def build(successes=7):
        with pm.Model() as model:
            pm.Binomial("k", 10, pm.Beta("theta", 2, 5), observed=successes)
        return model

    coin = alias = build()

    if __name__ == "__main__":
        raise RuntimeError("must not run")
"""

CUSTOM_MODEL = """\
    from dataclasses import dataclass
    import truepost as tp
    from truepost.models import BetaBernoulli

    @dataclass(frozen=True)
    class CustomBernoulli(BetaBernoulli):
        b: float = 9.0

        def simulate(self, n=10, seed=None):
            return super().simulate(n // self.a // 0, seed)
"""


def get_exact_mean(result):
    return result.records[0]["quantities"][0]["exact_mean"]


def test_script_output_is_redirected_to_stderr(run_cli, write_file):
    write_file("coin.py", BINOMIAL_SCRIPT)
    result = run_cli("check coin.py --seed 1 --json")
    assert (result.status, result.err, result.records[0]["model"]) == (0, "building\n", "coin.py")
    assert get_exact_mean(result) == pytest.approx(9 / 17)


def test_target_name_selects_model_or_factory(run_cli, write_file):
    write_file("sibling_module.py", BINOMIAL_SCRIPT)
    write_file("two.py", "from sibling_module import build\nlow, high = build(1), build(9)\nn = 3")
    assert run_cli("exact two.py").is_rejected("low, high", "two.py:low")
    assert get_exact_mean(run_cli("exact two.py:high --json")) == pytest.approx(11 / 17)
    assert get_exact_mean(run_cli("exact two.py:build --json")) == pytest.approx(9 / 17)
    assert run_cli("exact two.py:n").is_rejected("int, not a model")
    assert run_cli("exact two.py:absent").is_rejected("'absent'")
    assert run_cli("exact two.py:low --data two.py").is_rejected("requires a textbook model")
    assert run_cli("exact two.py:low --set a=1").is_rejected("no hyperparameter")
    assert run_cli("simulate two.py:low").is_rejected("Only a textbook model")


def test_nested_model_is_part_of_its_parent(run_cli, write_file):
    write_file(
        "nested.py",
        """\
        import pymc as pm
        with pm.Model() as parent:
            with pm.Model("part") as part:
                pm.Normal("x", 3, 2)
            pm.Normal("y", 1, 4)
        """,
    )
    [record] = run_cli("exact nested.py --json").records
    assert {quantity["name"] for quantity in record["quantities"]} == {"part::x", "y"}


def test_exact_reports_improper_posterior_and_infinite_moment(run_cli, write_file):
    write_file("flat.py", "import pymc as pm\nwith pm.Model() as model: pm.Flat('x')")
    result = run_cli("exact flat.py --json")
    assert (result.status, result.records[0]["verdict"]) == (3, "inconclusive")
    write_file(
        "wide.py", "import pymc as pm\nwith pm.Model() as model: pm.InverseGamma('x', 1.5, 3)"
    )
    [quantity] = run_cli("exact wide.py --json").records[0]["quantities"]
    assert (quantity["exact_mean"], quantity["exact_sd"]) == (pytest.approx(6), None)


def test_custom_textbook_model_takes_data_and_settings(run_cli, write_file):
    write_file("custom.py", CUSTOM_MODEL)
    write_file("k.csv", "k\n1\n0\n1\n")
    assert get_exact_mean(
        run_cli("exact custom.py --data k.csv --set a=4 --json")
    ) == pytest.approx(6 / 16)
    assert run_cli("simulate custom.py:CustomBernoulli").is_rejected(
        "custom.py, line 10: ZeroDivisionError"
    )


@pytest.mark.parametrize(
    ("script", "substring"),
    [
        ("x = 1\ny = (\n", "model.py, line 2: SyntaxError"),
        ("def f():\n    return missing\n\nf()", "model.py, line 2: NameError"),
        ("import pymc as pm\n\npm.Normal('x')", "model.py, line 3: TypeError"),
        ("import sys\nsys.exit(0)", "model.py, line 2: the script exits"),
        ("import truepost\n\ntruepost.models.BetaBernoulli(a=-1)", "model.py, line 3"),
        ("x = 1", "defines no model"),
    ],
)
def test_script_error_reports_source_line(run_cli, write_file, script, substring):
    write_file("model.py", script)
    assert run_cli("check model.py").is_rejected(substring)


def test_custom_sampler_is_tested(run_cli, write_file):
    write_file("one.csv", "k\n1\n")
    write_file(
        "samplers.py",
        """\
        import numpy as np

        def prior(model, seed, draws, chains):
            return {"theta": np.random.default_rng(seed).beta(2, 2, (chains, draws))}

        steps = 3
        """,
    )
    command = "check beta-bernoulli --data one.csv --seed 1 --sampler samplers.py"
    assert run_cli(f"{command}:prior").status == 1
    assert run_cli(f"{command}:steps").is_rejected("must be callable")
    assert run_cli(command).is_rejected("FILE.py:NAME")


def test_compare_uses_custom_reference(run_cli, write_file):
    theta = np.random.default_rng(1).beta(3, 7, 2000)
    write_file(
        "draws.csv", "chain,theta\n" + "".join(f"{i // 500},{x}\n" for i, x in enumerate(theta))
    )
    write_file(
        "references.py",
        """\
        from scipy import stats
        correct, swapped = {"theta": stats.beta(3, 7)}, {"theta": stats.beta(7, 3)}
        """,
    )
    command = "compare beta-bernoulli draws.csv --alpha 0.0001 --reference references.py"
    assert [run_cli(f"{command}:{name}").status for name in ("correct", "swapped")] == [0, 1]


def test_custom_simulator_replaces_the_prior(run_cli, write_file):
    write_file(
        "tilted.py",
        """\
        import pymc as pm
        with pm.Model() as model:
            mu = pm.Flat("mu")
            pm.Potential("prior", -((mu - 3) ** 2) / 8)
            pm.Normal("y", mu, 5, observed=[0.0, 0.0])

        def correct(rng, center=3):
            mu = rng.normal(center, 2)
            return {"mu": mu, "y": rng.normal(mu, 5, 2)}

        def shifted(rng):
            return correct(rng, center=7)
        """,
    )
    command = "calibrate tilted.py --simulations 80 --seed 1 --cores 1 --alpha 0.0001"
    assert run_cli(command).is_rejected("simulat")
    assert run_cli(f"{command} --simulator tilted.py:correct").status == 0
    assert run_cli(f"{command} --simulator tilted.py:shifted").status == 1


@pytest.mark.skipif(os.name != "posix", reason="sends a signal")
def test_sigint_exits_130_and_descriptor_writes_go_to_stderr(tmp_path):
    (tmp_path / "slow.py").write_text(
        "import os, signal, time\nsignal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "os.write(1, b'started\\n')\ntime.sleep(600)"
    )
    command = [sys.executable, "-m", "truepost", "check", tmp_path / "slow.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"started\n"
        process.send_signal(signal.SIGINT)
        out, err = process.communicate(timeout=60)
    assert (process.returncode, out, err.strip()) == (130, b"", b"truepost: interrupted.")
