"""A rank of the run with faults. It trains as any other, but never overtakes the drill.

Steps can be far shorter than the drill takes to see them in a file. Without this, the step at which
a fault comes would be luck, and it might come before the first snapshot or after the run's end.
"""

import os
import time

from launch.drill.records import DrillFolder
from launch.workloads import training_rank
from trainer.config.schema import Config
from trainer.health.heartbeat import Heartbeat, Phase
from trainer.training.supervision import Supervision

# The least time in which a run reaches its first fault. A snapshot is due well within it.
_SECONDS_TO_A_FAULT = 2.0
# After this long the run goes on without its fault, and the drill then fails.
_LONGEST_WAIT = 120.0


def train(
    folder: DrillFolder, plan: dict[int, str], gap: int, config: Config, supervision: Supervision
) -> bool:
    """Trains, and waits after each step in `plan` for its fault. They are `gap` steps apart."""
    supervision.heartbeat = _PacedHeartbeat(supervision, folder, plan, _SECONDS_TO_A_FAULT / gap)
    return training_rank.train(config, supervision)


class _PacedHeartbeat(Heartbeat):
    """Waits at the beat with which a step begins. A callback would rule out a replica's rescue."""

    def __init__(
        self, supervision: Supervision, folder: DrillFolder, plan: dict[int, str], seconds: float
    ) -> None:
        vars(self).update(vars(supervision.heartbeat))
        self._stop = supervision.stop
        self._folder = folder
        # The other ranks go into the next step, where a fault would find them too.
        self._plan = plan if os.environ["RANK"] == "0" else {}
        self._step_seconds = seconds
        self._next_step_at = 0.0

    def beat(self, phase: Phase) -> None:
        if phase == "step":
            self.rest(self._next_step_at - time.monotonic(), lambda: self._stop.raised)
            if cause := self._plan.get(self.step):
                self.rest(
                    _LONGEST_WAIT, lambda: self._stop.raised or cause in self._folder.faults()
                )
            self._next_step_at = time.monotonic() + self._step_seconds
        super().beat(phase)
