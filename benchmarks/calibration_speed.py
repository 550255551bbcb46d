"""Calibration against simuk, with the same draws and compilation included.

It times the applied models that are named, or else eight schools on simulated data.
Each side runs in a fresh process, first with empty disk caches and then with warm ones. The
clock starts once PyMC is imported. To save time simuk runs fewer simulations: its total is the
first one, plus the mean of the others for all the rest. `--truepost` scales truepost likewise.
Run this on an idle machine.
"""

import argparse
import sys
import tempfile
import time

import peers
from applied import ALL_MODELS
from measurement import redirect_caches, run_python, time_call

SAMPLER_OPTIONS = {"draws": 400, "tune": 400, "chains": 2}
DEFAULT_SIMULATIONS = 500


def time_truepost(model, options):
    import truepost as tp

    def time_simulations(count):
        return time_call(lambda: tp.calibrate(model, simulations=count, seed=1, **SAMPLER_OPTIONS))

    if options.truepost and options.truepost < options.simulations:
        first, others = (time_simulations(count)[0] for count in (1, options.truepost))
        return first + others / options.truepost * (options.simulations - 1)
    seconds, report = time_simulations(options.simulations)
    is_full_run = not options.models and options.simulations >= DEFAULT_SIMULATIONS
    assert report.verdict == "pass" or not is_full_run, report
    return seconds


def time_simuk(model, options):
    import simuk

    finish_times = []

    class TimedSBC(simuk.SBC):
        def _get_posterior_samples(self, data):
            posterior = super()._get_posterior_samples(data)
            finish_times.append(time.perf_counter())
            return posterior

    start = time.perf_counter()
    settings = SAMPLER_OPTIONS | {"cores": 2}
    sbc = TimedSBC(model, "prior", options.simuk, settings, seed=1, progress_bar=False)
    sbc.run_simulations()
    seconds_per_fit = (finish_times[-1] - finish_times[0]) / (len(finish_times) - 1)
    return finish_times[0] - start + seconds_per_fit * (options.simulations - 1)


SIDES = {"truepost": time_truepost, "simuk": time_simuk}


def time_subprocess(side, name, directory, arguments):
    arguments = [*sys.argv, *arguments, "--side", side, "--model", name]
    process = run_python(*arguments, env=redirect_caches(f"{directory}/{side}"))
    return float(process.stdout.split()[-1])


def compare_model(name, cache_states):
    """Print one row for each cache state. A model whose prior cannot be simulated has no ratio."""
    with tempfile.TemporaryDirectory() as directory:
        for caches in ("empty", "warm"):
            # A run that only fills the caches needs few simulations.
            counts = [] if caches in cache_states else ["--simulations", "2", "--simuk", "2"]
            try:
                seconds, peer = (time_subprocess(x, name, directory, counts) for x in SIDES)
            except RuntimeError as error:
                print(f"| {name} | {str(error).strip().splitlines()[-1]} | | | |", flush=True)
                return
            if caches in cache_states:
                cells = [
                    name,
                    caches,
                    f"{seconds:.1f} s",
                    f"{peer:,.0f} s",
                    f"{peer / seconds:.0f}×",
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", choices=ALL_MODELS)
    parser.add_argument("--simulations", type=int, default=DEFAULT_SIMULATIONS)
    parser.add_argument(
        "--simuk", type=int, help="simulations that simuk runs: 50, or 4 for an applied model"
    )
    parser.add_argument("--truepost", type=int, help="simulations that truepost runs: all")
    parser.add_argument("--warm", action="store_true", help="skip the timing with empty caches")
    parser.add_argument("--side", choices=SIDES, help=argparse.SUPPRESS)
    parser.add_argument("--model", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.simuk = options.simuk or (4 if options.models else 50)
    if options.simuk < 2:
        parser.error(f"--simuk must be at least 2, got {options.simuk}")
    if options.side:
        build_model = ALL_MODELS[options.model] if options.models else peers.build_eight_schools
        print(SIDES[options.side](build_model(), options))
        sys.exit()
    print(f"| Model | Caches | truepost | simuk, scaled from {options.simuk} | Ratio |")
    print("|---|---|---|---|---|")
    for name in options.models or ["eight_schools"]:
        compare_model(name, ["warm"] if options.warm else ["empty", "warm"])
