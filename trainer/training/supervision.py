"""What passes between a rank and the launcher that supervises it."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from trainer.checkpoint.snapshots.memory import NodeMemory
from trainer.health.heartbeat import Heartbeat
from trainer.run.lease import Fence
from trainer.utils.signals import StopFlag


@dataclass
class Supervision:
    """A rank's link to its supervisor: lease, heartbeat, stop flag and files that outlive it.

    Without a supervisor, a rank makes one of its own that has no `memory` or `scratch`.
    """

    fence: Fence
    heartbeat: Heartbeat
    stop: StopFlag = field(default_factory=StopFlag)
    memory: NodeMemory = field(default_factory=NodeMemory)
    # A private file on this node that outlives the ranks.
    scratch: int | None = None
    # The run's recent failures, and the training time in which they came.
    failures: int = 0
    seconds: float = 0.0
    # Whether this launch has taken a step, which shows that its config and files are sound.
    proven: bool = False
    # When the launch began, as Unix time.
    launched_at: float = field(default_factory=time.time)
    # When it began on this node, by `time.monotonic`, if a supervisor has seen that.
    began: float | None = None
    # Whether this node has trained in this launch. Otherwise it gets a check before it does.
    has_trained: bool = False
    # How many GPUs it has trained on.
    gpus: int = 0
    # The event fields of each finding of that check.
    findings: list[dict[str, Any]] = field(default_factory=list)
    # The fields of the `MemoryUse` with which the run has last run out of memory.
    out_of_memory: dict[str, Any] = field(default_factory=dict)
    # Sends the supervisor a message of some kind.
    tell: Callable[[str, Any], None] = lambda kind, value: None
    # Set by the rank. After a failure it keeps the state as a snapshot, if the state is known to
    # be complete. Training cannot go on after a call.
    rescue: Callable[[], None] = lambda: None

    @property
    def launch_seconds(self) -> float:
        """How long ago the launch began on this node."""
        if self.began is None:
            return max(0, time.time() - self.launched_at)
        return time.monotonic() - self.began
