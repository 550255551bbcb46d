"""Type aliases that every package uses."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type Values = Mapping[str, Array]
type Seed = int | np.random.SeedSequence | np.random.Generator | None
