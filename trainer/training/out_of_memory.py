"""What a rank and its supervisor tell each other, to try again with less memory."""

import json
import math
from dataclasses import dataclass, replace

from trainer.checkpoint.format import checksum
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.distributed import devices
from trainer.distributed.world import World
from trainer.planning.auto import Choice
from trainer.training.supervision import Supervision
from trainer.training.train_state import TrainState, micro_batch_effects

_MEMORY_KEYS = ("activation_checkpointing", "precision", "loss_chunk", "float8", "ema")
_REMEDIES = "set train.activation_checkpointing=true, or see what pitstop plan finds for more ranks"


@dataclass(frozen=True)
class MemoryUse:
    """The micro-batch and the layout that the ranks train with, and what to try if it fails."""

    size: int
    # A digest of all else that decides their memory. With other settings, a limit is forgotten.
    settings: str
    on_gpu: bool
    # What the user can do, if Pitstop can do nothing.
    advice: str
    # Under `strategy=auto`: the most GiB that this layout might need by the planner's estimate,
    # and the most for the next, if that is what has to change.
    limit_gib: float | None = None
    leaner_gib: float | None = None

    @property
    def smaller(self) -> int:
        """The size to try after this one has run out of memory."""
        return math.ceil(self.size / 2)

    @property
    def next_micro_batch(self) -> int | None:
        """The largest micro-batch of the next try. A new layout comes with its own."""
        return None if self.leaner_gib else self.smaller

    @property
    def next_limit_gib(self) -> float | None:
        """The most that the layout of the next try may need."""
        return self.leaner_gib or self.limit_gib


def memory_settings(config: Config, world: World) -> str:
    """The digest for `MemoryUse.settings`. All ranks call it together."""
    train = [getattr(config.train, key) for key in _MEMORY_KEYS]
    settings = [redact(vars(config.model)), repr(config.strategy), train, config.context]
    digest = checksum(json.dumps([settings, devices.describe(world.device)], default=str).encode())
    return world.broadcast_object(digest)


def failed_use(supervision: Supervision, settings: str) -> MemoryUse | None:
    """What has last run out of memory with these settings, if anything has."""
    fields = supervision.out_of_memory
    return MemoryUse(**fields) if fields.get("settings") == settings else None


def describe_building(choice: Choice, settings: str, world: World) -> MemoryUse | None:
    """The use while the model is built, which only another layout can lower."""
    on_gpu = world.device.type == "cuda"
    limits = (choice.limit_gib, choice.leaner_gib)
    return MemoryUse(1, settings, on_gpu, "", *limits) if choice.leaner_gib else None


def describe_use(state: TrainState, choice: Choice, settings: str, is_fixed: bool) -> MemoryUse:
    """`is_fixed` says that the user has set `train.micro_batch`."""
    split = state.strategy.batch_split
    size = min(split.micro_batch, math.ceil(state.train.largest_batch / split.ranks))
    use = MemoryUse(size, settings, state.world.device.type == "cuda", "", choice.limit_gib)
    smaller = f"set train.micro_batch={use.smaller}"
    if choice.leaner_gib and (size == 1 or is_fixed):
        return replace(use, leaner_gib=choice.leaner_gib)
    if size == 1:
        return replace(use, advice=f"the micro-batch is already 1, so {_REMEDIES}")
    if is_fixed:
        return replace(use, advice=f"{smaller}, or null to let Pitstop find a size")
    if effects := micro_batch_effects(state.model):
        accept = f"if you accept that this changes {effects[0]}"
        return replace(use, advice=f"{smaller} {accept}, or {_REMEDIES}")
    return use
