"""A pipeline stage of a model whose forward pass does more than chain its modules.

The stage runs that forward pass, with its masks, rotary angles and scales. Stand-ins take the place
of the other stages' modules meanwhile.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.models.plan import LibraryPlan


class Stage(nn.Module):
    """Holds some `blocks` of a model, and at the model's ends the modules around them."""

    model: nn.Module

    def __init__(self, model: nn.Module, plan: LibraryPlan, blocks: range) -> None:
        super().__init__()
        vars(self)["model"] = model  # No submodule, or an engine would take all of its weights.
        every = plan.block_list(model)
        self.is_first = not blocks.start
        self.is_last = blocks.stop == len(every)
        names = [*plan.before] * self.is_first + [*plan.after] * self.is_last
        self.ends = nn.ModuleList(model.get_submodule(name) for name in (*names, *plan.everywhere))
        self.blocks = nn.ModuleList(every[blocks.start : blocks.stop])
        # What the hidden states go through before the first of these blocks, and after the last.
        self.entry = nn.Sequential()
        self.exit = nn.Sequential()
        # The output of the stage before, for the next forward pass.
        self.received: Any = None
        self._block_outputs = plan.block_outputs
        calls: dict[str, Callable[..., Any]] = {}
        for name in () if self.is_first else plan.before:
            calls[name] = functools.partial(self._embed, model.get_submodule(name))
        for number, block in enumerate(every[: blocks.stop + 1]):
            ends = (number == blocks.start, number == blocks.stop - 1)
            call: Any = self._skip if number < blocks.start else _leave
            if number in blocks:
                call = functools.partial(self._run, block, *ends)
            calls[f"{plan.blocks}.{number}"] = call
        self._swaps = []
        for name, call in calls.items():
            path, _, key = name.rpartition(".")
            stand_in = _StandIn(model.get_submodule(name), call)
            self._swaps.append((model.get_submodule(path), key, stand_in))
        parts = plan.blocks.split(".")
        self._callers = [model.get_submodule(".".join(parts[:n])) for n in range(len(parts))]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Takes the model's inputs. The last stage returns its outputs, and others their states."""
        for caller in self._callers:
            caller.training = self.training
        for parent, key, stand_in in self._swaps:
            parent._modules[key] = stand_in
        try:
            return self.model(*args, **kwargs)
        except _Left as left:
            return left.args[0].contiguous()
        finally:
            self.received = None
            for parent, key, stand_in in self._swaps:
                parent._modules[key] = stand_in.original

    def _embed(self, module: nn.Module, x: Tensor, *_: Any, **__: Any) -> Tensor:
        """Later code needs only the shape of the embeddings."""
        if not isinstance(module, nn.Embedding):
            return x
        return self.received.new_zeros(()).expand(*x.shape, module.embedding_dim)

    def _skip(self, *args: Any, **kwargs: Any) -> Any:
        x = hidden_states(args, kwargs)
        return (x, *[None] * (self._block_outputs - 1)) if self._block_outputs else x

    def _run(self, block: nn.Module, enters: bool, exits: bool, *args: Any, **kwargs: Any) -> Any:
        if enters:
            x = hidden_states(args, kwargs) if self.is_first else self.received
            args, kwargs = with_hidden_states(args, kwargs, self.entry(x))
        outputs = block(*args, **kwargs)
        return map_hidden_states(self.exit, outputs) if exits else outputs


class _Left(Exception):
    """Ends the forward pass at the next stage's first block, and carries that one's input."""


def _leave(*args: Any, **kwargs: Any) -> None:
    raise _Left(hidden_states(args, kwargs))


class _StandIn(nn.Module):
    """Has the attributes of the `original` module, and does something else when it is called."""

    def __init__(self, original: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(original=original, forward=call)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("original"), name)


def hidden_states(args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """The first argument of a block or of its attention, which `transformers` may give by name."""
    return args[0] if args else kwargs["hidden_states"]


def with_hidden_states(args: tuple, kwargs: dict[str, Any], x: Tensor) -> tuple[tuple, dict]:
    """The same arguments, with `x` as the first."""
    return ((x, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": x})


def map_hidden_states(function: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    """Applies `function` to a module's output, or to the first of several."""
    if isinstance(outputs, torch.Tensor):
        return function(outputs)
    return (function(outputs[0]), *outputs[1:])
