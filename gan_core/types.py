"""Array types that several modules share."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Array, Float, Int, UInt8

FeatureMaps = Float[Array, "batch height width channels"]
Kernel = Float[Array, "rows columns inputs outputs"]
Scalar = Float[Array, ""]
Metrics = dict[str, Scalar]
StateDict = Mapping[str, Any]  # a PyTorch state dict of arrays or lazily loaded tensors
Variables = dict[str, Any]  # Linen variable collections: nested dictionaries of arrays
Images = Float[np.ndarray, "count height width 3"]  # values in [0, 1]
Uint8Image = UInt8[np.ndarray, "height width channels"]  # RGB, or RGBA for a cutout
LabelMap = Int[np.ndarray, "height width"]
Uint8Images = UInt8[np.ndarray, "count height width channels"]
