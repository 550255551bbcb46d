"""Applied models as users write them, on published and simulated data.

`MODELS[name](scale=1)` builds a model. `scale` multiplies the rows and groups of simulated data,
and has no effect on published data. `HELD_OUT_MODELS` must never be used to choose a setting.
`python -m benchmarks.applied.fit` samples the models.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from . import fields, formulas, held_out, hierarchical, latent_classes, regression, time_series


def collect_builders(*modules: ModuleType) -> dict[str, Callable[..., Any]]:
    return {
        name.removeprefix("build_"): builder
        for module in modules
        for name, builder in vars(module).items()
        if name.startswith("build_")
    }


MODELS = collect_builders(regression, hierarchical, latent_classes, time_series, fields, formulas)
HELD_OUT_MODELS = collect_builders(held_out)
ALL_MODELS = MODELS | HELD_OUT_MODELS
