"""Tries again with less memory, after an attempt has run out of it."""

import json
import math

from trainer.checkpoint.format import checksum
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.data.batching.loader import NormGroups
from trainer.distributed import devices
from trainer.distributed.world import World
from trainer.planning import auto
from trainer.training.recovery.memory_use import MemoryUse
from trainer.training.setup.components import Components
from trainer.training.setup.train_state import TrainState
from trainer.training.supervision import Supervision

_MEMORY_KEYS = ("activation_checkpointing", "precision", "loss_chunk", "float8", "ema")
_REMEDIES = "set train.activation_checkpointing=true, or see what pitstop plan finds for more ranks"


class MemoryFit:
    """Chooses an attempt's layout and micro-batch, below any that have run out of memory.

    All ranks use it together.
    """

    def __init__(self, config: Config, world: World, supervision: Supervision) -> None:
        self._world = world
        self._supervision = supervision
        self._settings = _memory_settings(config, world)
        fields = supervision.out_of_memory
        self._failed = MemoryUse(**fields) if fields.get("settings") == self._settings else None
        # Whether the user has left `train.micro_batch` to Pitstop.
        self.is_open = not config.train.micro_batch
        self.largest = self._failed.next_micro_batch if self._failed and self.is_open else None
        # Otherwise the run has no state yet, and a smaller pass can have smaller groups.
        self._keeps_groups = bool(config.train.norm_batch)
        self.choice = auto.Choice()

    def choose_layout(self, config: Config, components: Components) -> Config:
        """Resolves `strategy=auto`. While the model is built, only another layout can need less."""
        limit_gib = self._failed.next_limit_gib if self._failed else None
        config, self.choice = auto.resolve(
            config, self._world, components.model, components.example, limit_gib
        )
        if self.choice.leaner_gib:
            self._tell(1, leaner_gib=self.choice.leaner_gib)
        return config

    def report(self, state: TrainState) -> None:
        """Tells the supervisor what the ranks train with, and what is to be done if that fails."""
        if self._failed and self.largest:
            size = self._failed.size
            state.notices.append(f"a micro-batch of {size} has run out of memory in this run")
        split = state.strategy.batch_split
        size = min(split.micro_batch, math.ceil(state.train.largest_batch / split.ranks))
        size = split.micro_batch if split.groups else size
        if self.choice.leaner_gib and (size == 1 or not self.is_open):
            self._tell(size, leaner_gib=self.choice.leaner_gib)
        else:
            self._tell(size, self._advice(size, split.groups if self._keeps_groups else None))

    def _advice(self, size: int, groups: NormGroups | None) -> str:
        smaller = f"set train.micro_batch={math.ceil(size / 2)}"
        if size == 1:
            return f"the micro-batch is already 1, so {_REMEDIES}"
        if groups and size <= groups.least_micro_batch:
            fewer = f"set train.norm_batch={math.ceil(groups.size / 2)}"
            return f"{fewer} if you accept that this changes the loss curve, or {_REMEDIES}"
        if not self.is_open:
            return f"{smaller}, or null to let Pitstop find a size"
        return ""

    def _tell(self, size: int, advice: str = "", leaner_gib: float | None = None) -> None:
        on_gpu = self._world.device.type == "cuda"
        use = MemoryUse(size, self._settings, on_gpu, advice, self.choice.limit_gib, leaner_gib)
        self._supervision.tell("memory_use", vars(use))


def _memory_settings(config: Config, world: World) -> str:
    train = [getattr(config.train, key) for key in _MEMORY_KEYS]
    settings = [redact(vars(config.model)), repr(config.strategy), train, config.context]
    digest = checksum(json.dumps([settings, devices.describe(world.device)], default=str).encode())
    return world.broadcast_object(digest)
