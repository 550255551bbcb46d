"""The directory of published data sets and results, which are not part of the repository.

The environment variable TRUEPOST_DATA names it. The default is ../shared/data, relative to the
checkout.
"""

import os
from pathlib import Path

CONFIGURED_DIRECTORY = os.environ.get("TRUEPOST_DATA")
DEFAULT_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "data"
DATA_DIRECTORY = Path(CONFIGURED_DIRECTORY or DEFAULT_DIRECTORY).resolve()
