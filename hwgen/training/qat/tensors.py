"""Conversions between the network's arrays and the tensors that train them."""

import numpy as np
import torch
from torch import Tensor


def convert_to_tensor(values: np.ndarray, dtype: type = np.float32) -> Tensor:
    return torch.from_numpy(np.array(values, dtype))


def convert_to_integers(values: Tensor) -> np.ndarray:
    return values.detach().round().cpu().numpy().astype(np.int64)


def collapse_uniform(values: np.ndarray) -> np.ndarray:
    """A scalar if all `values` are equal, because hardware then needs no memory for them."""
    return np.asarray(values.flat[0]) if (values == values.flat[0]).all() else values
