"""All that a script has attached, as snapshots and checkpoints hold it.

Nothing says which of it the ranks share, so each rank compares its own with rank 0's, and stores
what differs under keys of its own.
"""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from trainer.checkpoint.format import CALLBACKS, Progress, checksum
from trainer.checkpoint.saved import SavedState
from trainer.data import DataInfo
from trainer.distributed.shards import LocalShards, TensorShard
from trainer.distributed.world import World
from trainer.health.replicas import sum_of_bits
from trainer.scripts.generators import Generators
from trainer.scripts.loaders import OwnLoaders
from trainer.scripts.objects import Attached, RankView, is_sharded
from trainer.training.setup.stream_state import StreamState
from trainer.utils.errors import InputError
from trainer.utils.nested import Flat
from trainer.utils.seeds import derive_seed, seed_all

_RECORD = f"{CALLBACKS}@attached"
_GENERATORS = "@generators"


class ScriptState:
    """The `RunState` of a script. All ranks use it together."""

    def __init__(self, attached: list[Attached], world: World, check_samples: bool = True) -> None:
        self.attached = attached
        self.world = world
        self.progress = Progress()
        self.info = DataInfo("")
        self.stream_state = StreamState(world, check_samples)
        self.loaders = OwnLoaders(attached)
        self.aliases = {k: v for one in attached for k, v in one.aliases.items()}
        # What decides the order of the data in the present loop, and what did in the loaded state.
        self.data: dict[str, Any] = {}
        self.loaded_data: dict[str, Any] | None = None
        # Why the present loop cannot go on with another number of ranks, if it cannot.
        self.fixed_by_loop = ""
        self._differing = ""
        self._source = ""
        self._generators: Generators | None = None
        self._loaded_ranks = world.size
        self._loaded_versions = 0

    @property
    def fixed_by(self) -> str:
        """Why the run has to keep its number of ranks, or an empty string."""
        differing = self._differing and f"the state of {self._differing} differs between ranks"
        return self.fixed_by_loop or differing

    def saved_progress(self) -> Progress:
        """The progress as a checkpoint has it."""
        return replace(self.progress)

    def collect(self) -> dict[str, Any]:
        """This rank's part of the state, by key."""
        world = self.world
        with world.sync_errors():
            parts = [one.flatten() for one in self.attached]
        flat = {key: value for part in parts for key, value in part.items()}
        differing = self._differing_keys(flat)
        # Buffers, such as a batch norm's, may differ too, but a new rank can do with rank 0's.
        owners = [
            number
            for number, (one, part) in enumerate(zip(self.attached, parts, strict=True), start=1)
            if (differing & part.keys()) - one.buffer_keys
        ]
        (owner,) = world.all_reduce_max([max(owners, default=0)])
        self._differing = self.attached[int(owner) - 1].name if owner else ""
        own = _own_prefix(world.rank)
        state = {own * (key in differing) + key: _shards(value) for key, value in flat.items()}
        # Each rank has an entry of its own, so a snapshot is whole only with every rank's slot.
        state[own + _GENERATORS] = (self._generators or Generators.capture(world.device)).pack()
        state[_RECORD] = {
            "kinds": {one.name: one.kind for one in self.attached},
            "ranks": world.size,
            "fixed_by": self.fixed_by,
            "data": self.data,
        }
        return state | self.stream_state.collect()

    def _differing_keys(self, flat: Flat) -> set[str]:
        if self.world.size == 1:
            return set()
        digests = _digests({key: value for key, value in flat.items() if not is_sharded(value)})
        first = self.world.broadcast_object(digests)
        return {key for key, digest in digests.items() if first.get(key) != digest}

    def load(self, saved: SavedState) -> None:
        """Restores all but the random generators, which wait for `restore_generators`."""
        world = self.world
        stored = RankView(saved, _own_prefix(world.rank))
        parameters = [parameter for one in self.attached for parameter in one.parameters]
        mesh = next((getattr(p, "device_mesh", None) for p in filter(is_sharded, parameters)), None)
        into: Flat = {}
        with world.sync_errors():
            record = self._fitting_record(saved)
            for one in self.attached:
                into |= one.prepare(stored, world.device, mesh, is_first=world.rank == 0)
        into = {stored.keys.get(key, key): _shards(tensor) for key, tensor in into.items()}
        key = _own_prefix(world.rank if world.rank < record["ranks"] else 0) + _GENERATORS
        into[key] = torch.empty(saved.tensors[key][0], dtype=torch.uint8, device="cpu")
        saved.read(into)
        self.stream_state.read(saved)
        self._source = saved.name
        self.apply(with_modules=True)
        self._generators = Generators.unpack(into[key])
        self._loaded_ranks = record["ranks"]
        self._loaded_versions = self._versions()
        self.loaded_data = record["data"]
        vars(self.progress).update(vars(saved.progress))

    def _fitting_record(self, saved: SavedState) -> dict[str, Any]:
        if not (record := saved.values.get(_RECORD)):
            raise InputError(f"{saved.name} is not a script's; choose another run.dir")
        ours = {one.name: one.kind for one in self.attached}
        for name in ours | record["kinds"]:
            here, there = (kinds.get(name, "not attached") for kinds in (ours, record["kinds"]))
            if here != there:
                raise InputError(
                    f"the script does not fit {saved.name}: {name} is {here} here and {there} there"
                )
        if record["fixed_by"] and record["ranks"] != self.world.size:
            raise InputError(
                f"{saved.name} needs {record['ranks']} rank(s), and this launch has "
                f"{self.world.size}: {record['fixed_by']}"
            )
        return record

    def apply(self, with_modules: bool = False) -> None:
        """Gives the objects what has been loaded, again if the script has changed them since."""
        with self.world.sync_errors():
            for one in self.attached:
                if self._source and (with_modules or not one.is_module):
                    one.load(self._source)

    def is_overwritten(self) -> bool:
        """Whether the script has written to the weights since they were loaded."""
        return self.world.any_rank(self._versions() != self._loaded_versions)

    def _versions(self) -> int:
        return sum(parameter._version for one in self.attached for parameter in one.parameters)

    def end_epochs(self) -> None:
        """Before a loop with steps to take: lets a loader that is at an epoch's end begin anew."""
        if self._generators and self.loaders.end_epochs(self._source):
            self._generators.restore(self.world.device)  # Its iter() draws from them.

    def restore_generators(self) -> None:
        """Ends the loading, just before the loop goes on. Until then a script draws as it did."""
        if not (generators := self._generators):
            return
        world = self.world
        if world.size > self._loaded_ranks:
            # A new rank shares with rank 0 the generators that the script has seeded alike.
            own = Generators.capture(world.device)
            first = world.broadcast_object(own)
            if world.rank >= self._loaded_ranks:
                seed_all(derive_seed(self.progress.step, "rank", world.rank), world.device)
                choices = zip(own, first, generators, Generators.capture(world.device), strict=True)
                generators = Generators(*(old if a == b else new for a, b, old, new in choices))
        if not self.loaders.settle(self._source):
            generators.restore(world.device)
        for one in self.attached:
            one.finish_loading()
        self._generators = None
        self._source = ""


def _own_prefix(rank: int) -> str:
    return f"{CALLBACKS}@rank{rank}."


def _shards(value: Any) -> Any:
    """A DTensor as its local shard, and anything else as it is."""
    if not is_sharded(value):
        return value
    (chunk,) = value.__create_chunk_list__()
    shard = TensorShard(tuple(value.shape), tuple(chunk.offsets), tuple(chunk.sizes))
    local = value.to_local().detach()
    return LocalShards({shard: local} if local.numel() else {})


def _digests(flat: Flat) -> dict[str, Any]:
    """A checksum of each value. It waits for a GPU once."""
    digests: dict[str, Any] = {}
    sums = {}
    for key, value in flat.items():
        if not isinstance(value, Tensor):
            digests[key] = checksum(json.dumps(value).encode())
        elif value.is_floating_point() or value.is_cuda:
            digests[key] = [tuple(value.shape)]
            sums[key] = sum_of_bits(value)
        else:  # Such as indices, whose sum is the same in any order.
            digests[key] = (tuple(value.shape), checksum(value.contiguous().numpy().tobytes()))
    for device in {one.device for one in sums.values()}:
        keys = [key for key, one in sums.items() if one.device == device]
        for key, total in zip(keys, torch.stack([sums[k] for k in keys]).tolist(), strict=True):
            digests[key].append(total)
    return digests
