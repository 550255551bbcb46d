import numpy as np
import pytest

from truepost.core import validation
from truepost.errors import InputError


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (validation.validate_integer, ("draws", 0, 1), "draws must be an integer >= 1, got 0."),
        (validation.validate_integer, ("n", 2.0, 1), "n must be an integer >= 1, got 2.0."),
        (validation.validate_integer, ("n", 8, 2, 7), "n must be an integer in [2, 7], got 8."),
        (validation.validate_alpha, (1,), "alpha must be in (0, 1), got 1."),
        (validation.validate_alpha, ("0.1",), "alpha must be in (0, 1), got '0.1'."),
        (validation.validate_probability, ("p", np.nan), "p must be in (0, 1), got nan."),
        (validation.validate_callable, ("sampler", None), "sampler must be callable, got None."),
        (validation.normalize_seed, (-1,), "seed must be an integer >= 0, got -1."),
    ],
)
def test_error_names_argument_and_value(function, arguments, message):
    with pytest.raises(InputError) as error:
        function(*arguments)
    assert str(error.value) == message


def test_normalize_seed_returns_reproducible_int():
    assert type(validation.normalize_seed(np.int64(0))) is int
    assert validation.normalize_seed(2**70) == 2**70
    first, second = (validation.normalize_seed(np.random.default_rng(3)) for _ in range(2))
    assert first == second
