"""Watches a forward pass, to learn how a user's model treats its weights.

A sharding engine gathers a block's weights only while the block is called, and only for reading.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainer.models import call

# Operators after which Python can branch on a tensor's values.
_READS = ("_local_scalar_dense", "nonzero", "is_nonzero", "equal", "_unique2")


@dataclass
class WeightUse:
    """What a model does with its weights that a sharding engine has to allow for.

    Names are those of the unwrapped model. The default is a model that does nothing unusual.
    """

    # Blocks whose weights are used from outside, or that only some batches call.
    irregular: set[str] = field(default_factory=set)
    # Blocks, and modules outside of them, that one batch was seen to use and another not.
    conditional: set[str] = field(default_factory=set)
    # What makes them so, if that is known, to follow a name in a message.
    cause: str = ""
    # For a model with towers: the inputs of the first batch. Other inputs use other weights.
    input_names: frozenset[str] | None = None
    # Parameters that the forward pass changes.
    written: set[str] = field(default_factory=set)
    # Whether it is a user's model, which may do other things in other batches.
    unknown: bool = False


def observe(copy: nn.Module, blocks: list[str], batches: Iterable[Any]) -> WeightUse:
    """Runs `copy` on each batch of inputs, and reports how it uses its weights.

    `copy` is a model that may be changed in the process.
    """
    for module in copy.modules():  # In training some need a GPU, or read their count of batches.
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.training = False
    tracer = _WeightTracer(copy, blocks)
    orders = []
    reads = []
    for inputs in batches:
        tracer.order = []
        tracer.read = set()
        with tracer.hooks(), tracer, torch.no_grad():
            call(copy, inputs)
        orders.append(tracer.order)
        reads.append(tracer.read)
    use = tracer.use
    use.written |= {
        name for name, p in copy.named_parameters() if _storage_id(p) not in tracer.names
    }
    for name, parameter in copy.named_parameters():
        if parameter.requires_grad and len({name in read for read in reads}) > 1:
            use.conditional.add(name.rpartition(".")[0] or name)
    for block in blocks:
        calls = {order.count(block) for order in orders}
        if len(calls) > 1:  # Its neighbours in the list are then likely to be chosen among, too.
            use.conditional.add(block)
            parent = block.rpartition(".")[0]
            use.irregular |= {other for other in blocks if other.rpartition(".")[0] == parent}
        elif calls == {0}:
            use.irregular.add(block)
    return use


def _storage_id(tensor: Tensor) -> int:
    """Identifies a tensor's storage: the same for all its views, also on the meta device."""
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


class _WeightTracer(TorchDispatchMode):
    """A dispatch mode that notes which operators read or write weights, and in which block."""

    def __init__(self, model: nn.Module, blocks: list[str]) -> None:
        super().__init__()
        self.use = WeightUse(unknown=True)
        # The blocks that this batch has called, and the parameters that it has used.
        self.order: list[str] = []
        self.read: set[str] = set()
        # Held, so that no later tensor gets one of their ids.
        self._storages = [parameter.untyped_storage() for parameter in model.parameters()]
        self.names = {_storage_id(parameter): name for name, parameter in model.named_parameters()}
        self._blocks = {model.get_submodule(name): name for name in blocks}
        self._owners = {
            _storage_id(p): name for m, name in self._blocks.items() for p in m.parameters()
        }
        self._inside: list[str] = []
        self._branched = False

    @contextlib.contextmanager
    def hooks(self) -> Iterator[None]:
        """Tracks which blocks are running, for the length of a `with` block."""
        self._branched = False
        with contextlib.ExitStack() as stack:
            for block in self._blocks:
                stack.enter_context(block.register_forward_pre_hook(self._enter, prepend=True))
                stack.enter_context(block.register_forward_hook(self._leave))
            yield

    def _enter(self, block: nn.Module, _: Any) -> None:
        name = self._blocks[block]
        if self._branched and not self._inside:
            self.use.irregular.add(name)
        self._branched = False
        self._inside.append(name)
        self.order.append(name)

    def _leave(self, *_: Any) -> None:
        self._inside.pop()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._inside and operator.overloadpacket.__name__ in _READS:
            self._branched = True
        # A parametrisation, such as peft's adapter on experts, sets its weight to itself.
        if operator is torch.ops.aten.set_.source_Tensor and len({*map(_storage_id, args)}) == 1:
            return operator(*args)
        declared = operator._schema.arguments
        values = {argument.name: value for argument, value in zip(declared, args, strict=False)}
        for argument in declared:
            for leaf in tree_leaves((values | (kwargs or {})).get(argument.name)):
                storage = _storage_id(leaf) if isinstance(leaf, Tensor) else 0
                if storage in self._owners and self._owners[storage] not in self._inside:
                    self.use.irregular.add(self._owners[storage])
                if storage not in self.names:
                    continue
                self.read.add(self.names[storage])
                if argument.alias_info and argument.alias_info.is_write:
                    self.use.written.add(self.names[storage])
        return operator(*args, **kwargs or {})
