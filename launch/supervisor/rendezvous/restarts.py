"""Whether to start again after a failure. Its record outlives the supervisor."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from trainer.config.schema.placement import LaunchConfig
from trainer.health.failures import Failure

_REMEMBERED = 20
_DAY = 24 * 3600


@dataclass
class Restarts:
    """The restart budget and the recent failures of a run, as stored in its directory."""

    # The restarts and hangs since the run last passed `furthest`, its highest step so far.
    used: int = 0
    hangs: int = 0
    furthest: int = 0
    # The time spent in rounds. All times in this record are on that clock.
    seconds: float = 0.0
    # The latest failures, and when the one before them came.
    recent: list[dict[str, Any]] = field(default_factory=list)
    since: float = 0.0
    # The nodes that were alone in not reaching the data, and when.
    cut_off: dict[str, float] = field(default_factory=dict)
    # The fields of the `MemoryUse` with which the run has last run out of memory.
    out_of_memory: dict[str, Any] = field(default_factory=dict)
    # The numbers of ranks with which a script can go on, if it has said so.
    sizes: list[int] = field(default_factory=list)

    def count(self, failure: Failure, saved: int) -> None:
        """Refills the budget if the run has got further than before, and counts a hang."""
        # A rank that fails as it starts reports step 0, however far the run has come.
        reached = max(failure.step, saved)
        if reached > self.furthest:
            self.used = 0
            self.hangs = 0
        self.furthest = max(self.furthest, reached)
        if failure.cause == "hang":
            self.hangs += 1

    def judge(
        self, failure: Failure, config: LaunchConfig, dispensable: bool, saved: int = 0
    ) -> str | None:
        """Records a failure, and returns the reason to give up, or None to restart.

        `dispensable` says that the run can do without the failed node. `saved` is the step of the
        last checkpoint.
        """
        earlier = self.recent[-1] if self.recent else {}
        stalled = saved <= earlier.get("saved", 0)
        self.count(failure, saved)
        # How many failures in a row before this one raised the same error at the same step.
        repeats = 0
        if failure.error and (failure.step or stalled):
            for previous in reversed(self.recent):
                if (previous["error"], previous["step"]) != (failure.error, failure.step):
                    break
                repeats += 1
        # Twice on one node may be that node's hardware, so the others get one try.
        local = repeats == 1 and dispensable and earlier["node"] == failure.node
        blamed = not failure.secondary and failure.cause not in ("save", "data")
        entry = {key: getattr(failure, key) for key in ("cause", "error", "step", "node")}
        self.recent.append(
            entry
            | {"at": self.seconds, "saved": saved, "strikes": _REMEMBERED if local else blamed}
        )
        if len(self.recent) > _REMEMBERED:
            self.since = self.recent.pop(0)["at"]
        if repeats and not local:
            return "the same step has failed this way before"
        # A node that this failure shuts out must not take the run with it.
        shut_out = dispensable and failure.node in self.unreliable(config)
        limit = config.max_restarts
        if self.used >= limit + bool(limit and shut_out):
            return f"giving up after {self.used} restarts without progress"
        self.used += 1
        return None

    def unreliable(self, config: LaunchConfig) -> set[str]:
        """Returns the nodes that have failed too often, or been cut off, in a day of training."""
        strikes: Counter[str] = Counter()
        for entry in self.recent:
            if self.seconds - entry["at"] < _DAY:
                strikes[entry["node"]] += entry["strikes"]
        limit = min(config.max_node_failures, _REMEMBERED)
        failing = {node for node, count in strikes.items() if count >= limit}
        return failing | {node for node, at in self.cut_off.items() if self.seconds - at < _DAY}
