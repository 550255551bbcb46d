import os

import pytest
from published_data import CONFIGURED_DIRECTORY, DATA_DIRECTORY

os.environ.setdefault("MPLBACKEND", "agg")


@pytest.fixture(scope="session")
def published_data_directory():
    """The directory of published test data. Skips if it is absent and TRUEPOST_DATA is unset."""
    if DATA_DIRECTORY.is_dir():
        return DATA_DIRECTORY
    if CONFIGURED_DIRECTORY:
        pytest.fail(f"TRUEPOST_DATA must be a directory, got {CONFIGURED_DIRECTORY!r}")
    pytest.skip(f"{DATA_DIRECTORY} does not exist; set TRUEPOST_DATA to the published test data")
