"""What a rank and its supervisor tell each other, to retry with a smaller micro-batch."""

import json
import math
from dataclasses import dataclass

from trainer.checkpoint.format import checksum
from trainer.config.schema import Config
from trainer.config.secrets import redact
from trainer.distributed import devices
from trainer.distributed.world import World
from trainer.training.supervision import Supervision
from trainer.training.train_state import TrainState, micro_batch_effects

_MEMORY_KEYS = ("activation_checkpointing", "precision", "loss_chunk", "float8", "ema")
_REMEDIES = "set train.activation_checkpointing=true, or see what pitstop plan finds for more ranks"


@dataclass(frozen=True)
class MicroBatchUse:
    """The micro-batch that the ranks train with."""

    size: int
    # A digest of all else that decides their memory. With other settings, a limit is forgotten.
    settings: str
    on_gpu: bool
    # What the user can do, if Pitstop may not make it smaller.
    advice: str

    @property
    def smaller(self) -> int:
        """The size to try after this one has run out of memory."""
        return math.ceil(self.size / 2)


def memory_settings(config: Config, world: World) -> str:
    """The digest for `MicroBatchUse.settings`. All ranks call it together."""
    train = [getattr(config.train, key) for key in _MEMORY_KEYS]
    settings = [redact(vars(config.model)), repr(config.strategy), train, config.context]
    digest = checksum(json.dumps([settings, devices.describe(world.device)], default=str).encode())
    return world.broadcast_object(digest)


def failed_use(supervision: Supervision, settings: str) -> MicroBatchUse | None:
    """The smallest micro-batch that has run out of memory with these settings, if one has."""
    fields = supervision.out_of_memory
    return MicroBatchUse(**fields) if fields.get("settings") == settings else None


def describe_use(state: TrainState, settings: str, is_fixed: bool) -> MicroBatchUse:
    """`is_fixed` says that the user has set `train.micro_batch`."""
    split = state.strategy.batch_split
    size = min(split.micro_batch, math.ceil(state.train.largest_batch / split.ranks))
    smaller = f"set train.micro_batch={math.ceil(size / 2)}"
    advice = ""
    if size == 1:
        advice = f"the micro-batch is already 1, so {_REMEDIES}"
    elif is_fixed:
        advice = f"{smaller}, or null to let Pitstop find a size"
    elif effects := micro_batch_effects(state.model):
        advice = f"{smaller} if you accept that this changes {effects[0]}, or {_REMEDIES}"
    return MicroBatchUse(size, settings, state.world.device.type == "cuda", advice)
