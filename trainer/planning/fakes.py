"""Runs a model on torch's fake tensors, which have shapes and no values, as a GPU would."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only

from trainer.config.targets import describe_user_error
from trainer.models import experts
from trainer.models.copies import copy_with
from trainer.utils.errors import InputError


class NeedsValues(InputError):
    """The model cannot run on fake tensors, because what it does depends on their values."""


@contextlib.contextmanager
def faking() -> Iterator[None]:
    """Within the block, new tensors are fake, and keep for the backward pass what CUDA would."""
    attention: Any = F.scaled_dot_product_attention

    # For these two, a CPU keeps much more for the backward pass than CUDA's fused kernels do.
    def rms_norm(x: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Tensor:
        return F.layer_norm(x, shape, weight)

    def without_dropout(*arguments: Any, **options: Any) -> Tensor:
        named = dict(zip(("dropout_p", "is_causal"), arguments[4:], strict=False))
        return attention(*arguments[:4], **named | options | {"dropout_p": 0.0})

    def by_one_expert(rows: Tensor, weights: Tensor, **_: Any) -> Tensor:
        """Does the work of a grouped product, for which fake tensors take only bf16."""
        return rows @ weights[0]

    with (
        mock.patch.object(F, "grouped_mm", by_one_expert),
        mock.patch.object(experts, "split_sizes", experts.even_split_sizes),
        fake_tensor.FakeTensorMode(allow_non_fake_inputs=True),
        mock.patch.multiple(F, rms_norm=rms_norm, scaled_dot_product_attention=without_dropout),
        # It logs a traceback for each error that it raises.
        mock.patch.object(logging.getLogger(fake_tensor.__name__), "disabled", True),
    ):
        yield


def batch(example: Any, samples: int, dtype: torch.dtype | None = None) -> Any:
    """Returns a fake batch of `samples` like `example`, its floating-point tensors as `dtype`."""
    return tree_map_only(Tensor, lambda t: _like(t, (samples, *t.shape[1:]), dtype), example)


def copy(
    model: nn.Module, example: Any, samples: int, dtype: torch.dtype | None
) -> tuple[nn.Module, Any]:
    """Returns a fake copy of `model`, and a fake batch of `samples` for it."""
    fakes = {id(t): _like(t, t.shape, dtype) for t in model.buffers()}
    for parameter in model.parameters():
        fakes[id(parameter)] = nn.Parameter(
            _like(parameter, parameter.shape, dtype), parameter.requires_grad
        )
    with fake_tensor.unset_fake_temporarily():
        fake = copy_with(model, fakes)
    return fake, batch(example, samples, dtype)


def _like(tensor: Tensor, shape: Any, dtype: torch.dtype | None) -> Tensor:
    return torch.empty(shape, dtype=dtype if dtype and tensor.is_floating_point() else tensor.dtype)


def run(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function`, and turns any failure into an `InputError` that says where it arose."""
    try:
        return function(*arguments)
    except InputError:
        raise
    except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException) as e:
        raise NeedsValues(
            f"the model cannot run without real numbers: {describe_user_error(e)}"
        ) from e
    except Exception as error:
        cause: Any = error.__cause__ or error  # A pipeline wraps it.
        raise InputError(
            f"the step fails: {' '.join(describe_user_error(cause).split())}"
        ) from error
