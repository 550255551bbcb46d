"""The errors that truepost raises on purpose."""


class InputError(ValueError):
    """The data, model, draws or options cannot be used. The message names the cause."""


class NoExactPosterior(Exception):
    """No trustworthy reference could be found. The message names what is in the way."""


class ImproperPosterior(NoExactPosterior):
    """The posterior has infinite mass, so no reference of any kind exists."""


class UnresolvedMass(NoExactPosterior):
    """A solver found modes or a tail that it cannot cover, so a weaker search must not follow."""


class UnknownMoment(NoExactPosterior):
    """A mean or sd could not be computed. The CDF and the quantiles usually can."""


class SamplingError(RuntimeError):
    """The sampler could not run, for example because no starting point has a finite density."""
