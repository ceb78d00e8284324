"""Chooses the kernel behind a model's attention on a GPU. Nothing else does."""

import contextlib
from typing import Any

import torch
from torch.nn import attention
from torch.nn.attention import SDPBackend

from trainer.data.batching.loader import MicroBatch, sample_shapes
from trainer.models.attention import runs_flash
from trainer.models.spec import ModelSpec

# By the GPU's major version: the separate packages that beat torch's FlashAttention-2, best first.
_FASTER_FLASH = {9: ("FA3", "FA4"), 10: ("FA4",)}


class AttentionKernel:
    """Gives samples of one fixed shape to cuDNN, and all others to the best FlashAttention.

    On Hopper and Blackwell cuDNN is about twice as fast as FlashAttention-2, but it takes up to
    400 ms to build a plan for each new shape.
    """

    def __init__(
        self, spec: ModelSpec, device: torch.device, dtype: torch.dtype, fixed: Any = None
    ) -> None:
        """`fixed` is a batch of inputs, if all are expected to have its shape."""
        self._was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        self._flash = _activate_flash(spec, device, dtype)
        usable = fixed is not None and _cudnn_comes_first(spec, device, dtype)
        self._cudnn_shapes = sample_shapes(fixed) if usable else None
        torch.backends.cuda.enable_cudnn_sdp(usable)

    def __str__(self) -> str:
        if self._cudnn_shapes is None:
            return f"attention runs on {self._flash}"
        return f"attention runs on cuDNN, and on {self._flash} for samples of another shape"

    def select(self, micro: MicroBatch, training: bool) -> bool:
        """Sets the kernel for a pass on `micro`. Returns True if cuDNN is now given up for good.

        That is once training meets a second shape, as the next compiled graph would serve all.
        """
        if self._cudnn_shapes is None:
            return False
        rows = micro.boundaries and micro.boundaries.rows  # Under `cp`, the samples as they were.
        fits = ([[rows[1]]] if rows else sample_shapes(micro.inputs)) == self._cudnn_shapes
        torch.backends.cuda.enable_cudnn_sdp(fits)
        if training and not fits:
            self._cudnn_shapes = None
        return self._cudnn_shapes is None

    def close(self) -> None:
        """Gives a script that goes on its own setting back."""
        torch.backends.cuda.enable_cudnn_sdp(self._was_enabled)


def _activate_flash(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> str:
    """Activates the fastest FlashAttention that is installed, and returns its name."""
    if not runs_flash(device, dtype):
        return "torch's memory-efficient kernel"
    # The newer ones raise an error on dropout, which a user's own model may have.
    is_safe = spec.takes_boundaries and not spec.attention_dropout
    major, _ = torch.cuda.get_device_capability(device)
    for name in _FASTER_FLASH.get(major, ()) if is_safe else ():
        if not attention.current_flash_attention_impl():
            with contextlib.suppress(ImportError):
                attention.activate_flash_attention_impl(name)
    return f"FlashAttention-{(attention.current_flash_attention_impl() or 'FA2')[2:]}"


def _cudnn_comes_first(spec: ModelSpec, device: torch.device, dtype: torch.dtype) -> bool:
    """Asks torch, which knows cuDNN's faulty versions, its limits and the user's settings."""
    if device.type != "cuda":
        return False
    size = spec.head_size or 64
    probe = torch.empty(1, 1, 128, size, device=device, dtype=dtype, requires_grad=True)
    choice = torch._fused_sdp_choice(probe, probe, probe, is_causal=True)
    return choice == SDPBackend.CUDNN_ATTENTION.value
