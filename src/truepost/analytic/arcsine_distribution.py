"""The distribution of the cosine of a uniform angle."""

import numpy as np
from scipy import stats

from truepost.core.types import Values
from truepost.distributions.base import Standard
from truepost.distributions.posterior import Posterior


def arcsine() -> Posterior:
    """`w` ~ Uniform(0, 1) and `u` = cos 2πw, whose density is 1 / (π √(1 - u²))."""

    def draw(n: int, rng: np.random.Generator) -> Values:
        w = rng.random(n)
        return {"w": w, "u": np.cos(2 * np.pi * w)}

    return Posterior(
        {"w": Standard(stats.uniform, 0, 1), "u": Standard(stats.arcsine, loc=-1, scale=2)},
        draw,
        log_evidence=0.0,
        explanation=["With no data this is the prior: u is arcsine-distributed on [-1, 1]."],
    )
