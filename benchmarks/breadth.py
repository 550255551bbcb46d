"""Time and peak memory of the public functions and commands, at a base size and ten times it.

Usage: breadth.py [JOB...]. Each cell comes from a new process with warm disk caches. A function
is timed on its second call, and a command as the entire process. Run it on an idle machine.
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

from measurement import print_header, print_row, run_python, time_call

ROW_COUNT, DRAW_COUNT, SIMULATION_COUNT = 1000, 1000, 20
# Status 3 is an inconclusive verdict, which a short calibration gives.
EXIT_CODES = (0, 3)


def create_function_jobs(size_factor, directory):
    """Map each job's name to a setup function, which returns the callable to time."""
    # A child process inherits its parent's peak memory, so only the child imports these.
    import numpy as np
    import peers

    import truepost as tp

    row_count, draw_count = size_factor * ROW_COUNT, size_factor * DRAW_COUNT
    gaussian = tp.models.Gaussian()
    data = gaussian.simulate(row_count, seed=1)
    posterior = gaussian.posterior(data)
    model = peers.build_regression(row_count=row_count)
    x = np.linspace(0, 1, row_count)
    curve = (x, np.sin(6 * x))

    def create_report():
        return tp.check(gaussian, data, draws=draw_count, seed=1)

    def save_report():
        create_report().save(directory / "saved")
        return directory / "saved"

    def save_figure(report):
        report.plot().savefig(directory / "figure.png")

    def write_table(name):
        path = directory / name
        (data.to_excel if name.endswith("xlsx") else data.to_csv)(path, index=False)
        return path

    def sample_model(model, seed):
        return tp.sample(model, draws=draw_count, seed=seed)

    def compare_degrees():
        tp.compare_evidence(
            {degree: tp.models.Polynomial(degree).posterior(curve) for degree in range(6)}
        )

    return {
        "check": lambda: partial(tp.check, model, seed=1),
        "exact": lambda: lambda: tp.exact(model).sd("b"),
        "sample": lambda: partial(tp.sample, model, seed=1),
        "compare": lambda: partial(tp.compare, create_report().draws, posterior),
        "calibrate": lambda: partial(
            tp.calibrate,
            peers.build_eight_schools(),
            simulations=size_factor * SIMULATION_COUNT,
            seed=1,
        ),
        "scorecard": lambda: partial(tp.scorecard, sample_model, models=[gaussian], seed=1),
        "simulate": lambda: partial(gaussian.simulate, row_count, seed=1),
        "analytic": lambda: partial(tp.analytic.normal_inverse_gamma, data["x"]),
        "expectation": lambda: partial(
            tp.expectation, create_report().draws, lambda mu, sigma: mu / sigma
        ),
        "entropy": lambda: partial(tp.entropy, posterior, "mu"),
        "kl_divergence": lambda: partial(tp.kl_divergence, posterior, gaussian.posterior(), "mu"),
        "compare_evidence": lambda: compare_degrees,
        "plot": lambda: partial(save_figure, create_report()),
        "plots.belief": lambda: partial(tp.plots.belief, tp.models.GaussianMean(), data),
        "save": lambda: partial(create_report().save, directory / "saved"),
        "load": lambda: partial(tp.load, save_report()),
        "read_table, CSV": lambda: partial(tp.files.read_table, write_table("data.csv")),
        "read_table, xlsx": lambda: partial(tp.files.read_table, write_table("data.xlsx")),
        "read_draws": lambda: partial(tp.files.read_draws, save_report() / "draws.nc"),
    }


def create_command_jobs(size_factor):
    """Map each job's name to its arguments. Later commands read the output of earlier ones."""
    model = "gaussian --data data.csv"
    check = f"check {model} --seed 1 --draws {size_factor * DRAW_COUNT}"
    row_count, simulation_count = size_factor * ROW_COUNT, size_factor * SIMULATION_COUNT
    return {
        "truepost list": "list",
        "truepost simulate": f"simulate gaussian -n {row_count} --seed 1 --out data.csv",
        "truepost exact": f"exact {model}",
        "truepost check": check,
        "truepost check --out": f"{check} --out saved",
        "truepost compare": "compare gaussian saved/draws.nc --data data.csv",
        "truepost calibrate": f"calibrate {model} --seed 1 --simulations {simulation_count}",
    }


def measure_job(name, size_factor, directory):
    """Run one job in a new process, and return its table cell."""
    if command := create_command_jobs(size_factor).get(name):
        result = run_python(
            "-m", "truepost", *command.split(), exit_codes=EXIT_CODES, cwd=directory
        )
        seconds = result.seconds
    else:
        result = run_python(__file__, "--time", name, size_factor, cwd=directory)
        seconds = float(result.stdout)
    return f"{seconds:.2g} s, {result.peak_megabytes:.0f} MB"


def main(names):
    names = names or [*run_python(__file__, "--list").stdout.splitlines(), *create_command_jobs(1)]
    print_header("Job", "Base size", "Ten times")
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        for name in names:
            print_row(f"`{name}`", measure_job(name, 1, small), measure_job(name, 10, large))


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--list"]:
            print(*create_function_jobs(1, Path.cwd()), sep="\n")
        case ["--time", name, size_factor]:
            job = create_function_jobs(int(size_factor), Path.cwd())[name]()
            job()
            print(time_call(job)[0])
        case names:
            main(names)
