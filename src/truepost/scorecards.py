"""One sampler, checked on every textbook model."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from truepost.api import check
from truepost.core.progress import show_progress
from truepost.core.report import BaseReport, Summary, Verdict, create_table
from truepost.core.types import Seed
from truepost.core.validation import normalize_seed, validate_alpha, validate_callable
from truepost.errors import InputError
from truepost.files.atomic import name_subdirectories
from truepost.problem import Model
from truepost.runner import UserSampler
from truepost.sampling.settings import Settings
from truepost.verdict.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass(frozen=True)
class ModelScore:
    """The result on one model, with its smallest bulk ESS and its largest R-hat."""

    model: str
    verdict: str
    ess_bulk: float
    r_hat: float
    reason: str


@dataclass(frozen=True, eq=False, repr=False)
class Scorecard(BaseReport):
    """A sampler's results by model: the report of `check`, or the exception that it raised."""

    kind = "scorecard"
    notes = ()
    _json_attributes = ("sampler", "seed", "scores")

    sampler: str
    results: Mapping[str, Report | Exception]
    seed: int

    @cached_property
    def scores(self) -> list[ModelScore]:
        return [_summarize_result(name, result) for name, result in self.results.items()]

    @property
    def verdicts(self) -> dict[str, str]:
        """For each model "pass", "fail", "inconclusive" or "error"."""
        return {score.model: score.verdict for score in self.scores}

    @cached_property
    def verdict(self) -> Verdict:  # type: ignore[override]
        """A fail if any model fails, and a pass only if all pass."""
        verdicts = set(self.verdicts.values())
        return "fail" if "fail" in verdicts else "pass" if verdicts == {"pass"} else "inconclusive"

    @cached_property
    def reason(self) -> str:  # type: ignore[override]
        counts, order = Counter(self.verdicts.values()), ("pass", "fail", "inconclusive", "error")
        return ", ".join(f"{counts[key]} {key}" for key in order if counts[key]) + "."

    @property
    def table(self) -> DataFrame:
        """One row for each model."""
        return create_table(ModelScore, self.scores)

    def summarize(self, max_rows: int) -> Summary:
        """Every model is displayed, whatever `max_rows` is."""
        rows = [[s.model, f"{s.ess_bulk:,.0f}", f"{s.r_hat:.3f}", s.verdict] for s in self.scores]
        details = [f"{s.model}: {s.reason}" for s in self.scores if s.verdict != "pass"]
        header = ["", "bulk ESS", "R-hat", ""]
        return Summary(self.sampler, header, rows, len(rows), [*details, f"Seed {self.seed}."])

    def save(self, folder: str | PathLike[str]) -> Path:
        """Write an HTML report, and save each model's report in a subdirectory, for `load`."""
        names = name_subdirectories(self.results)
        for name, result in zip(names, self.results.values(), strict=True):
            if isinstance(result, Report):
                result.save(Path(folder) / name)
        return super().save(folder)


def scorecard(
    sampler: UserSampler,
    models: Iterable[str | Model] | Mapping[str, Model] | None = None,
    *,
    draws: int | None = None,
    chains: int | None = None,
    alpha: float = 0.01,
    seed: Seed = None,
    progress: bool | None = None,
) -> Scorecard:
    """Run `check` with a sampler on every textbook model, each with its example data.

    An exception is recorded as that model's result, and the remaining models still run.

    Args:
        sampler: A function from a `pm.Model` to draws. It receives `seed`, `draws` and `chains`
            if it names them or takes `**kwargs`.
        models: Textbook models or their names, or a dict from names to any models.
        draws: As for `check`.
        chains: As for `check`.
        alpha: The significance level for each model.
        seed: Makes the result reproducible. Each check receives this same seed.
        progress: Whether to show progress; by default only in a terminal or a notebook.
    """
    validate_callable("sampler", sampler)
    validate_alpha(alpha)
    sizes: dict[str, Any] = {"draws": draws, "chains": chains}
    Settings(**{name: size for name, size in sizes.items() if size is not None})  # Validates them.
    seed, models_by_name = normalize_seed(seed), _resolve_models(models)
    results: dict[str, Report | Exception] = {}
    with show_progress("Checking models", len(models_by_name), progress) as set_completed:
        for name, model in models_by_name.items():
            try:
                results[name] = check(
                    model, sampler=sampler, alpha=alpha, seed=seed, progress=False, **sizes
                )
            except Exception as error:
                results[name] = error
            set_completed(len(results))
    return Scorecard(getattr(sampler, "__name__", "sampler"), results, seed)


def _summarize_result(name: str, result: Report | Exception) -> ModelScore:
    if isinstance(result, Exception):
        reason = f"{type(result).__name__}: {result}".strip().partition("\n")[0]
        return ModelScore(name, "error", np.nan, np.nan, reason)
    ess = np.fmin.reduce([quantity.ess_bulk for quantity in result.quantities], initial=np.nan)
    r_hat = np.fmax.reduce([quantity.r_hat for quantity in result.quantities], initial=np.nan)
    return ModelScore(name, result.verdict, ess, r_hat, result.reason)


def _resolve_models(models: Iterable[str | Model] | Mapping[str, Model] | None) -> dict[str, Model]:
    from truepost import models as catalog

    if isinstance(models, Mapping):
        models_by_name = dict(models)
    else:
        items = catalog.NAMES if models is None else [models] if type(models) is str else models
        instances: list[Any] = [catalog.named(x)() if isinstance(x, str) else x for x in items]
        models_by_name = {model.name or "model": model for model in instances}
        if len(models_by_name) < len(instances):
            raise InputError("models has duplicate names. Pass a dict from names to models.")
    if not models_by_name:
        raise InputError(f"models must not be empty, got {models!r}.")
    return models_by_name
