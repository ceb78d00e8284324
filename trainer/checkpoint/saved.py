"""Presents a stored state to the strategies, whichever layout wrote it and wherever it lies."""

import contextlib
import copy
from collections import defaultdict
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.format import (
    AVERAGE,
    BASE,
    GROUPS,
    MODEL,
    OPTIMIZER,
    RESIZED,
    Progress,
    dtype_named,
    model_state,
)
from trainer.checkpoint.shard_files import ShardFile, Table
from trainer.distributed.shards import TensorShard, sharded_tensors
from trainer.distributed.world import World
from trainer.models.spec import spec_of
from trainer.utils.errors import InputError


class Overlap(NamedTuple):
    """One copy that loading has to make: the part `slices` of a stored shard goes to `target`."""

    key: str
    shard: TensorShard
    slices: tuple[slice, ...]
    target: Tensor


class SavedState:
    """The base of checkpoints and snapshots: progress, plain values and the shards of tensors."""

    # What error messages call it.
    name: str

    def __init__(
        self, progress: Progress, values: dict[str, Any], catalog: Catalog, world: World | None
    ) -> None:
        """With a `world`, all ranks read together, and each learns of damage that any finds."""
        self.progress = progress
        self.values = values
        self.catalog = catalog
        self.world = world
        # The shape and the dtype of each whole tensor.
        self.tensors = {
            key: (torch.Size(shape), dtype_named(dtype, key))
            for key, (dtype, shape) in catalog.tensors.items()
        }
        # The keys that are read from another key's shards.
        self._redirected: dict[str, str] = {}
        self._optimizer_keys = defaultdict(list)
        for key in (*self.tensors, *self.values):
            if key.startswith((OPTIMIZER, GROUPS)):
                owner, _, leaf = key.rpartition(".")
                self._optimizer_keys[owner].append(leaf)

    def optimizer_keys(self, owner: str, prefix: str = OPTIMIZER) -> list[str]:
        """Returns the names of the optimizer state that is stored for the parameter `owner`.

        With `prefix=GROUPS`, `owner` names a parameter group instead.
        """
        return self._optimizer_keys[prefix + owner]

    def weights_only(self) -> "SavedState":
        """Returns a view of this state that lists no optimizer state."""
        view = copy.copy(self)
        view._optimizer_keys = defaultdict(list)
        return view

    def averaged(self) -> Self:
        """Returns a view of this state in which each weight that has an average is that average."""
        view = copy.copy(self)
        view._redirected = {
            MODEL + key.removeprefix(AVERAGE): key
            for key in self.tensors
            if key.startswith(AVERAGE)
        }
        return view

    def match_base(self, model: nn.Module) -> None:
        """Refuses a LoRA model whose frozen weights are not those that this state names.

        A state that holds them itself makes the run keep them.
        """
        base = spec_of(model).base
        if not (record := self.values.get(BASE)):
            spec_of(model).base = None
        elif base and base.digest != record["digest"]:
            raise InputError(
                f"{self.name} holds only LoRA adapters, and the weights or config.json in "
                f"model.path={base.path} are not those that they were trained on; "
                f"restore the model that was in {record['path']}"
            )

    def check_fits(self, model: nn.Module) -> None:
        """Refuses a model whose state has other names or shapes than the stored one.

        The config cannot tell that the user has edited their model's code.
        """
        self.match_base(model)
        omitted = spec_of(model).base_names
        stored: dict[str, Any] = dict.fromkeys(self.values, "a value")
        stored |= {key: list(shape) for key, (shape, _) in self.tensors.items()}
        live = {
            key: list(value.shape) if isinstance(value, Tensor) else "a value"
            for key, value in model_state(model).items()
            if key.removeprefix(MODEL) not in omitted
        }
        for key in sorted(live.keys() | {key for key in stored if key.startswith(MODEL)}):
            resized = RESIZED + key.removeprefix(MODEL) in self.values
            if live.get(key) != stored.get(key) and not resized:
                raise InputError(
                    f"the model does not fit {self.name}: {key.removeprefix(MODEL)} is "
                    f"{live.get(key, 'absent')} here and {stored.get(key, 'absent')} there"
                )

    def read(self, into: dict[str, Any]) -> None:
        """Fills the tensors among the values of `into`, in place. All ranks call it together."""
        with sync_errors(self.world):
            for rank, overlaps in sorted(self.overlaps(into).items()):
                with self._open(rank) as (file, table):
                    overlaps.sort(key=lambda one: table[one.key, one.shard.offset].offset)
                    for key, shard, slices, target in overlaps:
                        _, dtype = self.tensors[key]
                        file.copy(table[key, shard.offset], shard, dtype, slices, target)

    def overlaps(self, into: dict[str, Any]) -> dict[int, list[Overlap]]:
        """The copies that fill the tensors of `into`, by the rank that has stored their shards.

        It raises if they would leave a gap.
        """
        found = defaultdict(list)
        for name, local_shards in sharded_tensors(into).items():
            key = self._redirected.get(name, name)
            holders = self.catalog.holders(key)
            for wanted, view in local_shards.items():
                covering = self.catalog.covering(key, wanted)
                if sum(common.numel for _, common in covering) != view.numel():
                    raise InputError(f"the model does not fit {self.name}: it lacks part of {name}")
                for shard, common in covering:
                    overlap = Overlap(key, shard, common.slices(shard), view[common.slices(wanted)])
                    found[self._choose(holders[shard])].append(overlap)
        return found

    def _choose(self, ranks: list[int]) -> int:
        """Which of the ranks that have stored the same shard to read it from."""
        return ranks[0]

    def _open(self, rank: int) -> contextlib.AbstractContextManager[tuple[ShardFile, Table]]:
        """Opens what `rank` has stored."""
        raise NotImplementedError


def sync_errors(world: World | None) -> contextlib.AbstractContextManager[None]:
    """The world's `sync_errors`, or a block that does nothing for a reader that is alone."""
    return world.sync_errors() if world else contextlib.nullcontext()
