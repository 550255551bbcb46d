"""The scorecard of PyMC's samplers and NumPyro's NUTS, each with its default settings."""

import argparse
import logging
import sys
import warnings

import pymc as pm
from measurement import print_header, print_row

import truepost as tp

COMMON_OPTIONS = {"progressbar": False, "compute_convergence_checks": False, "cores": 1}


def create_step_sampler(step_method, thin):
    """Return a sampler that runs `pm.sample` with `step_method` and keeps every `thin`-th draw."""

    def sample_model(model, seed, draws, chains):
        with model:
            idata = pm.sample(
                draws * thin, chains=chains, step=step_method(), random_seed=seed, **COMMON_OPTIONS
            )
        return idata.isel(draw=slice(None, None, thin), missing_dims="ignore")

    return sample_model


def sample_smc(model, seed, draws, chains):
    return pm.sample_smc(draws, chains=chains, model=model, random_seed=seed, **COMMON_OPTIONS)


def sample_numpyro(model, seed, draws, chains):
    return pm.sample(
        draws,
        chains=chains,
        nuts_sampler="numpyro",
        model=model,
        random_seed=seed,
        **COMMON_OPTIONS,
    )


SAMPLERS = {
    "NUTS": create_step_sampler(pm.NUTS, thin=1),
    "Metropolis": create_step_sampler(pm.Metropolis, thin=3),
    "Slice": create_step_sampler(pm.Slice, thin=1),
    "SMC": sample_smc,
    "NumPyro": sample_numpyro,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=tp.models.NAMES)
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--draws", type=int, default=1000)
    options = parser.parse_args()
    logging.getLogger("pymc").setLevel(logging.CRITICAL)
    warnings.simplefilter("ignore")
    scorecards = []
    for name in options.samplers:
        scorecards.append(tp.scorecard(SAMPLERS[name], options.models, draws=options.draws, seed=1))
        print(name, scorecards[-1], sep="\n", file=sys.stderr)
    print_header("Model", *options.samplers)
    for model in options.models:
        print_row(f"`{model}`", *(scorecard.verdicts[model] for scorecard in scorecards))
