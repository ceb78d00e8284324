"""The state of Python's, NumPy's and torch's global random generators."""

import math
import random
import struct
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

# Each is a Mersenne Twister's words and position, and a normal variate that has been drawn ahead.
_PYTHON = struct.Struct("<625Id")
_NUMPY = struct.Struct("<2496siid")


class Generators(NamedTuple):
    """A copy of their state on one rank."""

    python: bytes
    numpy: bytes
    cpu: bytes
    cuda: bytes

    @classmethod
    def capture(cls, device: torch.device | None = None) -> "Generators":
        """Copies the present state, with that of a GPU's generator. It waits for no GPU."""
        _, words, ahead = random.getstate()
        legacy: Any = np.random.get_state()
        on_gpu = device is not None and device.type == "cuda"
        return cls(
            _PYTHON.pack(*words, math.nan if ahead is None else ahead),
            _NUMPY.pack(legacy[1].tobytes(), *legacy[2:]),
            _to_bytes(torch.get_rng_state()),
            _to_bytes(torch.cuda.get_rng_state(device or "cuda")) if on_gpu else b"",
        )

    def restore(self, device: torch.device | None = None) -> None:
        """Makes this the present state."""
        *words, ahead = _PYTHON.unpack(self.python)
        random.setstate((3, tuple(words), None if math.isnan(ahead) else ahead))
        key, position, has_gauss, gauss = _NUMPY.unpack(self.numpy)
        np.random.set_state(("MT19937", np.frombuffer(key, np.uint32), position, has_gauss, gauss))
        torch.set_rng_state(_to_tensor(self.cpu))
        if self.cuda and device is not None and device.type == "cuda":
            torch.cuda.set_rng_state(_to_tensor(self.cuda), device)

    def pack(self) -> Tensor:
        """The state as bytes, whose number never changes."""
        return _to_tensor(b"".join(self))

    @classmethod
    def unpack(cls, packed: Tensor) -> "Generators":
        """The inverse of `pack`."""
        raw = _to_bytes(packed)
        cpu = _PYTHON.size + _NUMPY.size
        cuda = cpu + len(torch.get_rng_state())
        return cls(raw[: _PYTHON.size], raw[_PYTHON.size : cpu], raw[cpu:cuda], raw[cuda:])


def _to_bytes(tensor: Tensor) -> bytes:
    return tensor.numpy().tobytes()


def _to_tensor(raw: bytes) -> Tensor:
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8)
