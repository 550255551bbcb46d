"""Conversion to the types of strict JSON."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


def convert_to_json(value: Any, encode: Callable[[Any], Any] = lambda value: None) -> Any:
    """Convert recursively: an array to a list, inf and nan to None, an unknown type to a string.

    `encode` overrides that for a value that JSON lacks, unless it returns None.
    """
    if isinstance(value, np.datetime64):
        value = value.astype("datetime64[us]")
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, Mapping):
        return {str(key): convert_to_json(item, encode) for key, item in value.items()}
    if (encoded := encode(value)) is not None or isinstance(value, float):
        return encoded
    if isinstance(value, list | tuple | range) or np.ndim(value):
        return [convert_to_json(item, encode) for item in value]
    return convert_to_json(value[()], encode) if isinstance(value, np.ndarray) else str(value)
