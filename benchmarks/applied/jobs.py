"""Run one job of `benchmarks.applied_speed` on one model, and print its measurements as JSON.

python -m benchmarks.applied.jobs JOB MODEL SCALE DRAWS_PATH
"""

import json
import logging
import sys
import time
import warnings
from functools import partial

import numpy as np
import pymc as pm
import xarray as xr

import truepost as tp

from . import ALL_MODELS
from .fit import TARGET_ACCEPT

SEED, DRAW_COUNT, SIMULATION_COUNT = 201, 4000, 20


def compute_min_ess(idata):
    """The minimum bulk ESS over the elements that vary."""
    from truepost.verdict.diagnostics import compute_bulk_ess

    arrays = [np.moveaxis(x.values, (0, 1), (-2, -1)) for x in idata["posterior"].values()]
    return float(np.nanmin(np.concatenate([compute_bulk_ess(x) for x in arrays], axis=None)))


def run_peer(sampler, model, options):
    """Return the draws of four chains of 1,000, and the seconds that `az.summary` then took."""
    options = options | {"chains": 4, "cores": 2, "random_seed": SEED, "progressbar": False}
    if not isinstance(model, pm.Model):
        idata = model.fit(inference_method=sampler, **options)
    elif model.discrete_value_vars and sampler == "nutpie":
        idata = pm.sample(model=model, compute_convergence_checks=False, **options)
    else:
        options |= {"nuts_sampler": sampler, "compute_convergence_checks": False}
        idata = pm.sample(model=model, **options)
    start = time.perf_counter()
    import arviz as az

    az.summary(idata)
    return idata, time.perf_counter() - start


def draw_from_reference(model):
    posterior = tp.find_reference(model, seed=SEED)
    return posterior, posterior.to_datatree(seed=SEED)


def describe_result(job, result, draws_path):
    """The fields of the record that come from the result of a job."""
    match job, result:
        case _, tp.NoExactPosterior() | tp.InputError():
            return {"error": str(result)}
        case "nutpie" | "numpyro", (idata, summary_seconds):
            if job == "nutpie":
                groups = {name: idata[name].to_dataset() for name in ("posterior", "sample_stats")}
                xr.DataTree.from_dict(groups).map_over_datasets(xr.Dataset.drop_attrs).to_netcdf(
                    draws_path, engine="h5netcdf"
                )
            return {"ess": compute_min_ess(idata), "summary_seconds": summary_seconds}
        case "sample", idata:
            return {"ess": compute_min_ess(idata)}
        case "check" | "compare", report:
            record = {"method": report.method, "verdict": report.verdict, "reason": report.reason}
            return record | {"ess": compute_min_ess(report.draws)}
        case "find_reference", (posterior, _):
            ess = 1 / (1 / DRAW_COUNT + posterior.error**2)
            return {"ess": ess, "method": posterior.method, "reference_error": posterior.error}
    return {}


def main(job, name, scale, draws_path):
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    model = ALL_MODELS[name](int(scale))
    ready_time = time.time()
    options = {"target_accept": TARGET_ACCEPT[name]} if name in TARGET_ACCEPT else {}
    idata = xr.load_datatree(draws_path, engine="h5netcdf") if job == "compare" else None
    function = {
        "nutpie": partial(run_peer, job, model, options),
        "numpyro": partial(run_peer, job, model, options),
        "sample": lambda: tp.sample(model, seed=SEED, **options),
        "check": lambda: tp.check(model, seed=SEED, **options),
        "compare": lambda: tp.compare(idata, model),
        "find_reference": partial(draw_from_reference, model),
        "exact": lambda: tp.exact(model),
        "lint": lambda: tp.lint(model),
        "reparameterize": lambda: tp.reparameterize(model),
        "calibrate": lambda: tp.calibrate(model, simulations=SIMULATION_COUNT, seed=SEED),
    }[job]
    start = time.perf_counter()
    try:
        result = function()
    except (tp.NoExactPosterior, tp.InputError) as error:
        result = error
    record = {"ready_time": ready_time, "call_seconds": time.perf_counter() - start}
    print("\n" + json.dumps(record | describe_result(job, result, draws_path)))


if __name__ == "__main__":
    main(*sys.argv[1:])
