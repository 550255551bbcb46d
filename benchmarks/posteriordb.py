"""Compare derived posteriors with posteriordb's published means and mean squares.

Usage: python benchmarks/posteriordb.py [--ten] [NAME ...]
"""

import argparse

import numpy as np
from measurement import print_header, print_row
from posteriordb_models import POSTERIORS, REPRESENTATIVE_NAMES, build_model, compute_z_scores

from truepost import NoExactPosterior, find_reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the posteriors to derive (default: all)")
    parser.add_argument("--ten", action="store_true", help="only the ten representative posteriors")
    options = parser.parse_args()
    print_header("Posterior", "Method", "Maximum error, in Monte Carlo standard errors")
    all_z_scores = []
    for name in options.names or (REPRESENTATIVE_NAMES if options.ten else POSTERIORS):
        try:
            posterior = find_reference(build_model(name), seed=1)
        except NoExactPosterior as error:
            print_row(name, "no reference", error)
        else:
            z_scores = dict(compute_z_scores(name, posterior))
            moment, z_score = max(z_scores.items(), key=lambda item: abs(item[1]))
            all_z_scores.extend(z_scores.values())
            print_row(name, posterior.method, f"{abs(z_score):.1f} ({moment})")
    if all_z_scores:
        rms = np.sqrt(np.mean(np.square(all_z_scores)))
        print(f"\nRoot mean square of {len(all_z_scores)} z-scores: {rms:.2f}")


if __name__ == "__main__":
    main()
