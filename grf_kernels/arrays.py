"""The array types that cross the kernel boundary. All are C-contiguous and writable."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
Indices = NDArray[np.uint32]  # unsigned, so Numba emits no check for negative positions
Counts = NDArray[np.int64]
Bytes = NDArray[np.uint8]
Flags = NDArray[np.bool_]
Uint64s = NDArray[np.uint64]

WIDTH, HALF = 16, 8  # lanes in a vector, and in half of one: the units of an array's padding
