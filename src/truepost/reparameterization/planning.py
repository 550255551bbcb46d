"""Choose, verify and apply the rewrites of one model."""

import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pymc as pm

from truepost.core.types import Values
from truepost.graph.model_copies import copy_model
from truepost.reparameterization.candidates import (
    find_effects,
    find_multivariate_effects,
    is_discrete,
)
from truepost.reparameterization.centering import choose_centering
from truepost.reparameterization.changes import Change, Reparameterization, list_factor_names
from truepost.reparameterization.editing import Rewrite, apply_rewrite, rebuild_model
from truepost.reparameterization.enumeration import NotSummableError
from truepost.reparameterization.marginalization import marginalize
from truepost.reparameterization.multivariate import rewrite_multivariate
from truepost.reparameterization.pilot import Pilot, run_pilot
from truepost.reparameterization.points import build_model_function, convert_draws, unconstrain
from truepost.reparameterization.verification import (
    VerificationError,
    verify_affine_rewrite,
    verify_marginalization,
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    """A model with verified changes, and posterior points on its unconstrained space.

    Attributes:
        work: What the changes add to the cost of a leapfrog step, in observations.
        final_names: The variables that a rewrite made, and that no other rewrite may use.
    """

    model: pm.Model
    points: Sequence[Values]
    changes: tuple[Change, ...] = ()
    work: float = 0
    final_names: frozenset[str] = frozenset()

    def apply(self, rewrite: Rewrite) -> Draft:
        """Raises VerificationError if the rewrite changes the posterior."""
        model, new = apply_rewrite(self.model, rewrite), rewrite.declarations
        invert = build_model_function(
            self.model, [unconstrain(model, x.rv, x.inverse) for x in new]
        )
        names = [model.rvs_to_values[x.rv].name for x in new]
        points = [dict(x) | dict(zip(names, invert(x), strict=True)) for x in self.points]
        verify_affine_rewrite(self.model, model, points)
        changes, work = (*self.changes, rewrite.change), self.work + rewrite.work
        return Draft(model, points, changes, work, self.final_names)

    def get_shape(self, name: str) -> tuple[int, ...]:
        """The shape of a free variable on the unconstrained space."""
        return self.points[0][self.model.rvs_to_values[self.model[name]].name].shape


def center_effects(draft: Draft, names: Sequence[str]) -> Draft:
    """Give each of the effects `names` its best form.

    The largest come first. The fit of each later one holds their new variables fixed, and so sees
    the likelihood with those effects integrated out.
    """
    sizes = {name: np.prod(draft.get_shape(name)) for name in names}
    # Of two equal sizes, the later variable may depend on the earlier one.
    for name in sorted(names, key=lambda name: (-sizes[name], -names.index(name))):
        for effect in find_effects(draft.model):
            if effect.rv.name == name and (
                rewrite := choose_centering(draft.model, effect, draft.points, draft.final_names)
            ):
                final_names = draft.final_names | {x.rv.name for x in rewrite.declarations}
                draft = replace(draft.apply(rewrite), final_names=final_names)
    return draft


def center_multivariate(draft: Draft, name: str) -> Draft:
    """Express the variable `name` by elementwise ones, and give those their best form."""
    rewrite = rewrite_multivariate(draft.model, draft.model[name], draft.get_shape(name))
    expanded = draft.apply(rewrite)
    result = center_effects(expanded, [x.rv.name for x in rewrite.declarations])
    return draft if result is expanded and rewrite.change.form == "split" else result


def reparameterize_model(model: pm.Model) -> pm.Model:
    """A new model with the posterior of `model`, and a `reparameterization` attribute."""
    planner = _Planner(copy_model(model))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        if planner.sum_out_discrete():
            planner.improve_continuous()
    result = rebuild_model(planner.model, {})
    result.reparameterization = Reparameterization(
        tuple(planner.changes), tuple(planner.notes), planner.original, list_factor_names(result)
    )
    return result


class _Planner:
    def __init__(self, original: pm.Model) -> None:
        self.original = self.model = original
        self.changes: list[Change] = []
        self.notes: list[str] = []

    def sum_out_discrete(self) -> bool:
        """Return whether every free variable is now continuous."""
        if names := [rv.name for rv in self.model.free_RVs if is_discrete(rv)]:
            with self._record_failure(f"Summing out {', '.join(names)}"):
                model, changes = marginalize(self.model)
                verify_marginalization(self.model, model)
                self.model, self.changes = model, changes
        return not self.model.discrete_value_vars

    def improve_continuous(self) -> None:
        """Keep each group of rewrites that makes a pilot run more efficient."""
        trials: list[tuple[list[str], Callable[[Draft], Draft]]] = [
            ([rv.name], partial(center_multivariate, name=rv.name))
            for rv in find_multivariate_effects(self.model)
        ]
        if names := [effect.rv.name for effect in find_effects(self.model)]:
            trials.append((names, partial(center_effects, names=names)))
        if not trials:
            if not self.changes:
                self.notes.append(
                    "No rewrite applies: it has no hierarchical or discrete variable."
                )
            return
        monitored = [rv.name for rv in self.original.free_RVs if not is_discrete(rv)]
        with self._record_failure("The pilot run"):
            pilot = run_pilot(self.model, monitored)
            work = pilot.work
            for names, rewrite_draft in trials:
                subject = ", ".join(names)
                with self._record_failure(f"Rewriting {subject}"):
                    draft = Draft(self.model, convert_draws(self.model, pilot.draws))
                    if pilot.is_efficient or not (draft := rewrite_draft(draft)).changes:
                        self.notes.append(f"No other form of {subject} would sample better.")
                        continue
                    trial, cost_ratio = run_pilot(draft.model, monitored), 1 + draft.work / work
                    if trial.is_close_to(pilot, cost_ratio):
                        pilot = run_pilot(self.model, monitored, is_long=True)
                        trial = run_pilot(draft.model, monitored, is_long=True)
                    is_better = trial.is_better_than(pilot, cost_ratio)
                    self.notes.append(_describe_trial(draft, pilot, trial, is_better))
                    if is_better:
                        self.model, pilot, work = draft.model, trial, work + draft.work
                        self.changes += draft.changes

    @contextmanager
    def _record_failure(self, action: str) -> Iterator[None]:
        """Abandon a rewrite that raises. An op in a user's graph may raise anything."""
        try:
            yield
        except NotSummableError as error:
            self.notes.append(str(error))
        except VerificationError as error:
            self.notes.append(f"{action} was rejected by verification: {error}.")
        except Exception as error:
            logger.debug("%s failed", action, exc_info=True)
            first_line = str(error).partition("\n")[0]
            self.notes.append(f"{action} raised {type(error).__name__}: {first_line}")


def _describe_trial(draft: Draft, before: Pilot, after: Pilot, is_kept: bool) -> str:
    names = ", ".join(change.variable for change in draft.changes)
    return (
        f"{'The' if is_kept else 'Not applied: the'} new form of {names} gave "
        f"{after.efficiency / before.efficiency:,.1f} times the minimum ESS per gradient in a "
        f"pilot run, with {after.divergent_fraction:.1%} divergent transitions against "
        f"{before.divergent_fraction:.1%}."
    )
