"""Calibrate every textbook model, on data the size of its example."""

import argparse

import truepost as tp

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=tp.models.NAMES)
    parser.add_argument("--simulations", type=int, default=500)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--cores", type=int)
    options = vars(parser.parse_args())
    print("| Model | Verdict | Quantities | Failed | Unmixed | Divergent | Reason |")
    print("|---" * 7 + "|")
    for name in options.pop("names"):
        try:
            report = tp.calibrate(tp.models.named(name)(), **options)
        except tp.InputError as error:
            cells = ["error", *[""] * 4, error]
        else:
            counts = [len(report.quantities), report.failed, report.unmixed, report.divergent]
            reason = "" if report.verdict == "pass" else " ".join([report.reason, *report.notes])
            cells = [report.verdict, *counts, reason]
        print(f"| `{name}` |", " | ".join(map(str, cells)), "|", flush=True)
