"""Time and peak memory of truepost on the applied models, against `pm.sample` and `az.summary`.

python -m benchmarks.applied_speed [--models NAME ...] [--jobs JOB ...] [--scales 1 10]

Each job is a new process, whose time includes Python's start, the import of PyMC and building the
model. The summary also gives the ratios of the calls alone. The peer is the faster of nutpie and
NumPyro. Run it on an idle machine.
"""

import argparse
import json
import os
import tempfile
import time
from itertools import product
from pathlib import Path
from statistics import median

from .measurement import print_header, print_row, redirect_caches, run_python

PEERS = ("nutpie", "numpyro")
FUNCTIONS = (
    *("sample", "check", "compare", "find_reference"),
    *("exact", "lint", "reparameterize", "calibrate"),
)
COMMANDS = ("truepost-check", "truepost-compare", "truepost-exact", "truepost-lint")
RATIOS = ("compare", "check", "check, ESS", "sample", "find_reference")
TIME_FIELDS = {"process": "seconds", "call": "call_seconds"}
ROOT = Path(__file__).resolve().parents[1]
LIST_MODELS = (
    "import json, benchmarks.applied as x; print(json.dumps([[*x.MODELS], [*x.HELD_OUT_MODELS]]))"
)


def measure_job(job, name, scale, directory, timeout, is_cold):
    """The record of one process. It has no `seconds` if the process failed or timed out."""
    draws_path, script = directory / f"{name}-{scale}.nc", directory / "model.py"
    arguments = ["benchmarks.applied.jobs", job, name, scale, draws_path]
    if job in COMMANDS:
        lines = ["from benchmarks.applied import ALL_MODELS", f"model = ALL_MODELS[{name!r}]"]
        script.write_text("\n".join(lines) + f"({scale})\n")
        arguments = ["truepost", job.removeprefix("truepost-"), f"{script}:model"]
        arguments += [draws_path] * (job == "truepost-compare")
    with tempfile.TemporaryDirectory() as cache:
        environment = redirect_caches(cache) if is_cold else None
        options = {"cwd": ROOT, "env": environment, "timeout": timeout}
        start_time = time.time()
        try:
            # A command exits with 1 or 3 for a verdict other than a pass.
            codes = (0, 1, 3) if job in COMMANDS else (0,)
            result = run_python("-m", *arguments, exit_codes=codes, **options)
        except RuntimeError as error:
            return {"error": str(error).strip().splitlines()[-1]}
    if job in COMMANDS:
        return {"seconds": result.seconds, "megabytes": result.peak_megabytes}
    record = json.loads(result.stdout.splitlines()[-1])
    seconds = record.pop("ready_time") - start_time + record["call_seconds"]
    return record | {"seconds": seconds, "megabytes": result.peak_megabytes}


def measure_model(name, scale, directory, arguments):
    records = {}
    for job in (*arguments.peers, *arguments.jobs):
        # NumPyro matters only where it is the faster peer. It has no disk cache to fill.
        timeout = arguments.timeout
        if job == "numpyro":
            timeout = records["nutpie"].get("seconds", timeout)
        for _ in range(1 + (arguments.cache == "fill" and job != "numpyro")):
            records[job] = measure_job(
                job, name, scale, directory, timeout, arguments.cache == "empty"
            )
    return records


def compute_ratios(records, field):
    """The ratios to the peer, by the time in `field`. For `compare`, a fraction of its time."""
    finished = {job: x for job, x in records.items() if "seconds" in x and "error" not in x}
    if not (peers := [finished[job] for job in PEERS if job in finished]):
        return {}
    peer = min(peers, key=lambda record: record["seconds"])
    ratios = {}
    for job in finished.keys() & {"compare", "check", "sample", "find_reference"}:
        speedup = peer[field] / finished[job][field]
        ess_ratio = finished[job]["ess"] / peer["ess"]
        ratios[job] = {"compare": 1 / speedup, "check": speedup}.get(job, speedup * ess_ratio)
        if job == "check":
            ratios["check, ESS"] = ess_ratio
    return ratios


def print_summary(title, records_by_model):
    print(f"\n{title}\n")
    print_header("Ratio", "Timed", "Models", "Median", "Worst")
    for job, (timed, field) in product(RATIOS, TIME_FIELDS.items()):
        ratios = {name: compute_ratios(x, field) for name, x in records_by_model.items()}
        if values := {name: x[job] for name, x in ratios.items() if job in x}:
            worst = (max if job == "compare" else min)(values, key=values.get)
            cells = f"{median(values.values()):.2f}", f"{values[worst]:.2f} ({worst})"
            print_row(job, timed, len(values), *cells)


def format_record(record):
    if "seconds" not in record:
        return "no result"
    suffix = ", refused" * ("error" in record)
    return f"{record['seconds']:.1f} s, {record['megabytes']:.0f} MB{suffix}"


def main():
    tuned, held_out = json.loads(run_python("-c", LIST_MODELS, cwd=ROOT).stdout)
    names, jobs = [*tuned, *held_out], [*FUNCTIONS, *COMMANDS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=names, default=names, metavar="NAME")
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs)
    parser.add_argument(
        "--no-numpyro", dest="peers", action="store_const", const=PEERS[:1], default=PEERS
    )
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    parser.add_argument("--timeout", type=float, default=600, help="seconds for one process")
    parser.add_argument(
        "--cache",
        choices=["fill", "keep", "empty"],
        default="fill",
        help="fill the disk caches by an untimed run, keep them as they are, or use empty ones",
    )
    parser.add_argument("--json", type=Path, default=os.devnull, help="append each record here")
    arguments = parser.parse_args()
    for scale in arguments.scales:
        print(f"\nScale {scale}\n")
        print_header("Model", *arguments.peers, *arguments.jobs)
        results = {}
        for name in arguments.models:
            with tempfile.TemporaryDirectory() as directory:
                records = measure_model(name, scale, Path(directory), arguments)
            with arguments.json.open("a") as file:
                print(json.dumps({"model": name, "scale": scale, **records}), file=file)
            print_row(name, *map(format_record, records.values()))
            results[name] = records
        for title, group in (("Tuned models", tuned), ("Held-out models", held_out)):
            print_summary(title, {name: x for name, x in results.items() if name in group})


if __name__ == "__main__":
    main()
