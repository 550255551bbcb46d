"""Check every textbook model, with default settings, on consecutive seeds.

The target is a pass, R-hat ≤ 1.01 and bulk ESS ≥ 1,000 on each seed. The exit status is 1 if a
model misses it. "Confirmation runs" counts the verdicts from a second, longer set of chains.

    python benchmarks/seeds.py [--seeds 20] [--first 0] [NAME ...]
"""

import argparse
import sys

from measurement import get_max_r_hat, get_min_ess, print_header, print_row

import truepost as tp

MAX_R_HAT, MIN_ESS = 1.01, 1000
# The default of `check`. A confirmation run is tested, and reported, at a smaller alpha.
ALPHA = 0.01


def check_seeds(name: str, seeds: range) -> bool:
    """Print the table row of one model, and return whether it meets the target."""
    model = tp.models.named(name)()
    reports = [tp.check(model, alpha=ALPHA, seed=seed, progress=False) for seed in seeds]
    quantities = [quantity for report in reports for quantity in report.quantities]
    pass_count = sum(report.verdict == "pass" for report in reports)
    confirmation_count = sum(report.alpha < ALPHA for report in reports)
    r_hat, ess = get_max_r_hat(quantities), get_min_ess(quantities)
    divergence_count = sum(report.divergences or 0 for report in reports)
    print_row(
        f"`{name}`",
        f"{pass_count} of {len(seeds)}",
        confirmation_count,
        f"{r_hat:.4f}",
        f"{ess:,.0f}",
        divergence_count,
    )
    for report in reports:
        if report.verdict != "pass":
            print(f"{name}, seed {report.seed}: {report.reason}", file=sys.stderr)
    return pass_count == len(seeds) and r_hat <= MAX_R_HAT and ess >= MIN_ESS


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=tp.models.NAMES, metavar="NAME")
    parser.add_argument("--seeds", type=int, default=20, help="the number of seeds")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.seeds)
    print_header(
        "Model", "Passes", "Confirmation runs", "Maximum R-hat", "Minimum bulk ESS", "Divergences"
    )
    failed_names = [name for name in options.names if not check_seeds(name, seeds)]
    if failed_names:
        print(f"Below the target: {', '.join(failed_names)}", file=sys.stderr)
    return 1 if failed_names else 0


if __name__ == "__main__":
    sys.exit(main())
