"""The stored keys of a saved report, which are independent of the classes' attribute names.

A stored key never changes. To rename an attribute, map its key to the new name. To add a field,
add its key with the value that older archives imply, and increment `FORMAT` if the current format
has been released.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from truepost.calibration.report import Calibration
from truepost.calibration.uniformity import RankStatistics
from truepost.core.draws import Chains
from truepost.core.findings import CauseFigure, FigureAxis, Finding
from truepost.core.labels import Labels
from truepost.distributions import tabulated
from truepost.verdict.report import Quantity, Report

FORMAT = 2


class Codec(NamedTuple):
    """Converts an attribute's value to its stored value, and back."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


_IDENTITY = Codec(lambda value: value, lambda value: value)


class Schema:
    """The stored form of one dataclass.

    Args:
        keys: The stored keys, separated by spaces.
        renamed: The attribute of each key that does not have its attribute's name.
        defaults: The stored value of each key that format 1 lacks.
        codecs: The codec of each key whose value is not JSON, an array or a date.
    """

    def __init__(
        self,
        record_type: type,
        keys: str,
        renamed: Mapping[str, str] = {},
        defaults: Mapping[str, Any] = {},
        codecs: Mapping[str, Codec | Schema] = {},
    ) -> None:
        self.record_type, self.defaults = record_type, defaults
        self.attributes = {key: renamed.get(key, key) for key in [*keys.split(), *defaults]}
        self.codecs = dict.fromkeys(self.attributes, _IDENTITY) | dict(codecs)

    def dump(self, instance: Any) -> dict[str, Any]:
        return {
            key: self.codecs[key].dump(getattr(instance, attribute))
            for key, attribute in self.attributes.items()
        }

    def load(self, record: Mapping[str, Any]) -> Any:
        record = {**self.defaults, **record}
        values = {name: self.codecs[key].load(record[key]) for key, name in self.attributes.items()}
        return self.record_type(**values)

    def create_sequence_codec(self, sequence_type: type) -> Codec:
        return Codec(
            lambda instances: list(map(self.dump, instances)),
            lambda records: sequence_type(map(self.load, records)),
        )

    def create_optional_codec(self) -> Codec:
        return Codec(
            lambda instance: instance and self.dump(instance),
            lambda record: record and self.load(record),
        )


LABELS = Schema(Labels, "dims coords")
CHAINS = Schema(
    Chains,
    "values stats labels observed",
    defaults={"constant_data": {}, "sampler": ""},
    codecs={"labels": LABELS},
)
FINDING = Schema(Finding, "code variable severity message")
FIGURE_AXIS = Schema(FigureAxis, "label draws reference marked")
CAUSE_FIGURE = Schema(
    CauseFigure,
    "title x y marker_label",
    codecs={"x": FIGURE_AXIS.create_optional_codec(), "y": FIGURE_AXIS},
)
QUANTITY = Schema(
    Quantity,
    "name variable index exact_mean exact_sd mean sd mcse_mean mcse_sd ess_bulk ess_tail r_hat "
    "p_value verdict finding partner",
    defaults={"has_unknown_moment": False, "effect_size": 0.0},
)
# `Report.fit` is code, so the archive stores its image.
REPORT = Schema(
    Report,
    "verdict reason chains reference quantities suspicious alpha method p_value divergences "
    "unjudged notes model description hyperparameters seed",
    defaults={"detectable_bias": math.nan, "detectable_spread": math.nan}
    | {"sampler": "", "findings": (), "cause_figure": None, "label_invariant": None},
    codecs={
        "chains": CHAINS,
        "reference": Codec(
            lambda posterior: posterior and tabulated.serialize_posterior(posterior),
            lambda record: record and tabulated.deserialize_posterior(record),
        ),
        "quantities": QUANTITY.create_sequence_codec(tuple),
        "findings": FINDING.create_sequence_codec(list),
        "cause_figure": CAUSE_FIGURE.create_optional_codec(),
    },
)
REPORT.codecs["label_invariant"] = REPORT.create_optional_codec()
RANK_STATISTICS = Schema(
    RankStatistics, "name bias sd_ratio coverage_50 coverage_90 p_value problem"
)
CALIBRATION = Schema(
    Calibration,
    "verdict reason alpha simulations quantities ranks failed divergent unmixed kept_draws "
    "detectable_bias detectable_spread notes seed model description hyperparameters",
    codecs={"quantities": RANK_STATISTICS.create_sequence_codec(tuple)},
)
SCHEMAS_BY_KIND = {"comparison": REPORT, "calibration": CALIBRATION}
