"""Arrays on their way to the device, without the host waiting for it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from batchgen.engine.step import Ints

LARGE = 1 << 21  # bytes from which torch's threads copy faster than NumPy's one


def send(array: Ints | NDArray[np.float32], device: torch.device) -> Tensor:
    sent = _stage(array.view(np.int32), len(array), device).to(device, non_blocking=True)
    return sent.view(torch.float32) if array.dtype == np.float32 else sent


def fill(buffer: Tensor, array: Ints, length: int | None = None) -> None:
    """Pads with zeros up to `length`."""
    length = len(array) if length is None else length
    buffer[:length].copy_(_stage(array, length, buffer.device), non_blocking=True)


def fill_counted(buffer: Tensor, count: Tensor, array: Ints) -> None:
    """For a kernel that reads from `count`, [1], how much of the buffer is filled."""
    fill(buffer, array)
    fill(count, np.array([len(array)], np.int32))


def _stage(array: Ints, length: int, device: torch.device) -> Tensor:
    staged = torch.empty(length, *array.shape[1:], dtype=torch.int32, pin_memory=device.type == "cuda")
    view = staged.numpy()
    view[len(array) :] = 0
    if array.nbytes > LARGE:
        staged[: len(array)] = torch.from_numpy(array)
    else:
        view[: len(array)] = array
    return staged
