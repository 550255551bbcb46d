"""Access to the published data sets, and random generators for the simulated ones."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np

DEFAULT_DATA_DIRECTORY = Path(__file__).resolve().parents[3] / "shared" / "data"


def get_data_directory() -> Path:
    """Return `$TRUEPOST_DATA`, by default `../shared/data` beside the checkout."""
    return Path(os.environ.get("TRUEPOST_DATA", DEFAULT_DATA_DIRECTORY))


def load_dataset(name: str, collection: str = "posteriordb") -> dict[str, Any]:
    """Return the fields of a published data set as NumPy arrays and scalars."""
    fields = json.loads((get_data_directory() / collection / f"{name}.json").read_text())
    return {key: np.asarray(value)[()] for key, value in fields.get("data", fields).items()}


def create_rng(name: str) -> np.random.Generator:
    """Return a generator seeded by `name`, so that a simulated data set is reproducible."""
    return np.random.default_rng(zlib.crc32(name.encode()))
