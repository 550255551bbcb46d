"""Draws of a problem, from truepost's sampler or from a user's."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from functools import cached_property
from typing import Any

import numpy as np

from truepost.core.draws import Chains
from truepost.core.progress import is_interactive
from truepost.core.types import Seed
from truepost.core.validation import validate_callable
from truepost.errors import InputError
from truepost.problem import Problem
from truepost.sampling import Sampler
from truepost.sampling.nuts import Task
from truepost.sampling.settings import Settings

# Maps a PyMC model to draws. It receives `seed`, `draws` and `chains` if it accepts them.
type UserSampler = Callable[..., Any]


class ChainRunner:
    """Samples one problem any number of times, and compiles it once.

    Attributes:
        options: The options of every run: truepost's defaults, the model's, and then the user's.
    """

    def __init__(self, problem: Problem, sampler: UserSampler | None, **options: Any) -> None:
        user_options = {name: value for name, value in options.items() if value is not None}
        _validate_options(options, sampler)
        self.problem, self.user_sampler = problem, sampler
        defaults = {"draws": Settings.draws, "chains": Settings.chains}
        defaults["progress"] = is_interactive()
        self.options: dict[str, Any] = defaults | problem.sampler_options | user_options

    def run(self, seed: Seed, concurrent_task: Task | None = None, **overrides: Any) -> Chains:
        """One run. truepost's sampler may call `concurrent_task`, as `Sampler.run` describes."""
        rng, options = np.random.default_rng(seed), self.options | overrides
        if (sampler := self.user_sampler) is None:
            chains = self._default_sampler.run(seed=rng, concurrent_task=concurrent_task, **options)
        else:
            options = {"seed": int(rng.integers(2**31))} | options
            accepted = {name: x for name, x in options.items() if accepts_option(sampler, name)}
            chains = self.problem.convert_draws(sampler(self.problem.pymc_model, **accepted))
            name = getattr(sampler, "__name__", type(sampler).__name__)
            chains = replace(chains, sampler=chains.sampler or name)
        return self.problem.complete_draws(chains, rng)

    @cached_property
    def _default_sampler(self) -> Sampler:
        return Sampler(self.problem.pymc_model)


def accepts_option(sampler: UserSampler | None, option: str) -> bool:
    """Whether `sampler` names `option` or takes `**kwargs`. `progress` must be named."""
    if sampler is None:
        return True
    parameters = _get_parameters(sampler)
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return option in parameters or (has_kwargs and option != "progress")


def _validate_options(options: Mapping[str, Any], sampler: UserSampler | None) -> None:
    """Raise InputError for an invalid value, or an option that no sampler names."""
    setting_names, sampler_names = [field.name for field in fields(Settings)], []
    if sampler is not None:
        validate_callable("sampler", sampler)
        sampler_names = list(_get_parameters(sampler))
    if unknown := [name for name in options if name not in setting_names + sampler_names]:
        raise InputError(
            f"Unknown option {unknown[0]!r}. The options are {', '.join(setting_names)}."
        )
    settings = {name: x for name, x in options.items() if name in setting_names and x is not None}
    if sampler is not None and settings.get("tune") == 0:
        del settings["tune"]  # A user's sampler may need no warm-up.
    Settings(**settings)


def _get_parameters(sampler: UserSampler) -> Mapping[str, inspect.Parameter]:
    # An annotation may name a type that is imported only under TYPE_CHECKING.
    return inspect.signature(sampler, annotation_format=Format.FORWARDREF).parameters
