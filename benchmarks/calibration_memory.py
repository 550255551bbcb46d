"""Peak memory of a calibration as the simulations grow, on one core and in one process.

The peak never falls, so each row shows what its run added to those above it.
"""

import argparse

import peers
from measurement import get_peak_megabytes

import truepost as tp

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("simulations", type=int, nargs="*", default=[500, 5000])
    parser.add_argument("--model", default="eight_schools", choices=peers.USER_MODELS)
    options = parser.parse_args()
    print("| Simulations | Peak memory | Verdict |\n|---|---|---|")
    for simulations in options.simulations:
        model = peers.USER_MODELS[options.model]()
        report = tp.calibrate(model, simulations=simulations, seed=1, cores=1)
        print(f"| {simulations:,} | {get_peak_megabytes():.0f} MB | {report.verdict} |", flush=True)
