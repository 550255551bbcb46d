"""The textbook models, one per module."""

from importlib import import_module

from truepost.errors import InputError
from truepost.textbook import Textbook

_CLASSES = {
    "beta-bernoulli": "BetaBernoulli",
    "gaussian-mean": "GaussianMean",
    "gaussian": "Gaussian",
    "dirichlet": "Dirichlet",
    "cos-uniform": "CosUniform",
    "u-squared": "USquared",
    "u-squared-inverse": "USquaredInverse",
    "noisy-ellipse": "NoisyEllipse",
    "noisy-ellipse-angles": "NoisyEllipseAngles",
    "pca": "Pca",
    "pca-latent": "PcaLatent",
    "correlated-beliefs": "CorrelatedBeliefs",
    "linear-pair": "LinearPair",
    "covariance": "Covariance",
    "scaled-line": "ScaledLine",
    "polynomial": "Polynomial",
    "robust-t": "RobustT",
    "mixture": "Mixture",
}
NAMES = tuple(_CLASSES)


def named(name: str) -> type[Textbook]:
    """Return the model class whose command-line name is `name`."""
    if name not in _CLASSES:
        raise InputError(f"There is no model called {name!r}. The models are {', '.join(NAMES)}.")
    return getattr(import_module(f"{__name__}.{name.replace('-', '_')}"), _CLASSES[name])


def __getattr__(attribute: str) -> type[Textbook]:
    for name, class_name in _CLASSES.items():
        # The acronym may also be written in capitals: PCA, PCALatent.
        if attribute in (class_name, class_name.replace("Pca", "PCA")):
            return named(name)
    raise AttributeError(f"module {__name__!r} has no attribute {attribute!r}")


def __dir__() -> list[str]:
    return ["NAMES", "Textbook", "named", *_CLASSES.values()]
