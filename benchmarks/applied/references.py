"""The method, error and cost of `find_reference` on the applied models, against NUTS.

python -m benchmarks.applied.references --output-directory fits --seeds 301 302 [--models NAME ...]

A z-score is the difference of two means, in their combined standard errors. The other mean is the
published one where inference_gym has it, and otherwise that of all the NUTS fits together.
"""

import json
import time

import arviz as az
import numpy as np
import xarray as xr

import truepost as tp

from . import ALL_MODELS
from .datasets import get_data_directory
from .fit import load_fit, parse_arguments

PUBLISHED_MODELS = ("item_response", "volatility_100")


def load_means(name, seeds, output_directory):
    """Each variable's mean, the Monte Carlo standard error of that, and its sd."""
    if name in PUBLISHED_MODELS:
        text = (get_data_directory() / "inference_gym" / f"{name}.json").read_text()
        rows = json.loads(text)["reference"]
        return {key: np.array([x["mean"], x["mcse"], x["sd"]]) for key, x in rows.items()}
    fits = [load_fit(name, seed, output_directory)["posterior"].to_dataset() for seed in seeds]
    draws, dims = xr.concat(fits, "chain").astype(float), ("chain", "draw")
    columns = draws.mean(dims), az.mcse(draws), draws.std(dims)
    return {key: np.array([column[key] for column in columns]) for key in draws}


def compute_z_scores(posterior, means):
    """The z-score of each element that varies and whose sd is known to be finite."""
    z_scores = []
    for name, (mean, mcse, sd) in means.items():
        marginal = posterior.marginal(name)
        error = max(posterior.error, marginal.effective_size**-0.5) * sd
        z = (marginal.get_moment("mean") - mean) / np.hypot(mcse, error)
        is_tested = np.isfinite(np.ma.filled(marginal.get_moment("sd"), np.nan)) & (
            sd > 1e-9 * np.abs(mean)
        )
        z_scores.append(np.ma.filled(z, np.nan)[is_tested])
    return np.concatenate(z_scores, axis=None)


def main():
    arguments = parse_arguments(__doc__)
    print("| Model | Method | Error (sd) | CPU seconds | Means | Largest z | Rms z |")
    print("|---|---|---|---|---|---|---|")
    for name in arguments.models:
        model, start = ALL_MODELS[name](), time.process_time()
        try:
            posterior = tp.find_reference(model, seed=arguments.seeds[0])
        except tp.NoExactPosterior as error:
            print(f"| {name} | refused | | {time.process_time() - start:.1f} | {error} | | |")
            continue
        seconds = time.process_time() - start
        z = compute_z_scores(
            posterior, load_means(name, arguments.seeds, arguments.output_directory)
        )
        print(
            f"| {name} | {posterior.method} | {posterior.error:.2g} | {seconds:.1f} | {z.size} "
            f"| {np.abs(z).max(initial=0):.1f} | {np.sqrt(np.mean(z**2)):.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
