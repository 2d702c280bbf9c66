"""Type aliases for NumPy arrays."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# (height, width, 3) uint8 in BGR order. The dtype is Any because OpenCV's stubs do not preserve it.
ImageArray: TypeAlias = NDArray[Any]
Floats: TypeAlias = NDArray[np.floating[Any]]
# (n, 4): left, top, right, bottom.
Boxes: TypeAlias = Floats
Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]
