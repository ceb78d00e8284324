"""Decides what follows a failure: a restart, a wait for storage, a refusal or the end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from launch.supervisor.rendezvous.failures import Failure
from launch.supervisor.rendezvous.messages import JobSpec
from launch.supervisor.rendezvous.restarts import Restarts
from trainer.checkpoint.cadence import retry_pause
from trainer.training.out_of_memory import MicroBatchUse
from trainer.utils.durations import format_duration


@dataclass(frozen=True)
class Verdict:
    """What the coordinator does about a failure."""

    # The line for the console, or with an `exit_code` the error's message.
    message: str
    exit_code: int = 0
    # The seconds before the next round.
    pause: float = 0.0
    # Whether the failed node has to leave.
    refuse: bool = False
    # The events to record, each as its name and its fields.
    events: list[tuple[str, dict[str, Any]]] = field(default_factory=list)


@dataclass(frozen=True)
class Circumstances:
    """What the coordinator knows besides the failure itself."""

    # Whether this launch has taken a step, and whether the failed node has.
    proven: bool
    node_has_trained: bool
    # Whether the run can do without the failed node.
    dispensable: bool
    saved_step: int


class Judge:
    """Gives the verdict on each failure, and keeps `restarts` up to date."""

    def __init__(self, spec: JobSpec, restarts: Restarts, clock: Callable[[], float]) -> None:
        self.spec = spec
        self.restarts = restarts
        self.clock = clock
        # Since when storage has kept the ranks from starting, and how it failed last.
        self._storage_since: float | None = None
        self._storage_reason = ""

    def verdict(self, failure: Failure, known: Circumstances) -> Verdict:
        """Judges the failure that has ended a round."""
        if failure.bad_input and known.proven and not known.node_has_trained:
            fields = {"host": failure.host, "reason": failure.reason}
            line = f"going on without {failure.host}: {failure.reason}"
            return Verdict(line, refuse=True, events=[("node_refused", fields)])
        use = _micro_batch_at_fault(failure)
        if use and use.advice:
            failure.reason += f"; {use.advice}"
        fields = {key: getattr(failure, key) for key in ("rank", "host", "cause", "reason", "step")}
        # A launch that is refused at its start leaves no trace.
        events = [("failure", fields)] if failure.exit_code != 2 or known.proven else []
        if failure.exit_code:
            return Verdict(failure.reason, failure.exit_code, events=events)
        if failure.cause == "save" and known.proven:
            return self._wait_for_storage(failure, events)
        self._storage_since = None
        if use and not use.advice:
            self.restarts.out_of_memory = vars(use)
            sizes = {"step": failure.step, "was": use.size, "now": use.smaller}
            line = f"{failure}; trying a micro-batch of {use.smaller} in place of {use.size}"
            return Verdict(line, events=[*events, ("micro_batch_reduced", sizes)])
        limit = self.spec.launch.max_restarts
        if why := self.restarts.judge(failure, limit, known.dispensable, known.saved_step):
            return Verdict(f"{failure}; {why}", 1, events=events)
        pause = 0
        if failure.cause == "save" or (failure.traceback and not failure.error):
            # Storage or the network may need a moment.
            pause = min(60, 2 ** (self.restarts.used - 1) - 1)
        line = f"{failure}; restart {self.restarts.used} of {limit}"
        return Verdict(line, pause=pause, events=events)

    def note_progress(self) -> None:
        """Takes note that a round has got further than the last, so that storage has worked."""
        self._storage_since = None

    def _wait_for_storage(self, failure: Failure, events: list[Any]) -> Verdict:
        """The state is in the snapshots, so this uses up no restarts."""
        is_news = self._storage_since is None or failure.reason != self._storage_reason
        self._storage_reason = failure.reason
        if self._storage_since is None:
            self._storage_since = self.clock()
        waited = self.clock() - self._storage_since
        limit = self.spec.retry_seconds
        if waited > limit:
            message = f"{failure.reason}; giving up after checkpoint.retry_seconds={limit:g}"
            return Verdict(message, 1, events=events)
        line = (
            f"warning: {failure.reason}; trying again for up to {format_duration(limit - waited)}"
        )
        pause = retry_pause(waited)
        return Verdict(line, pause=pause, events=events) if is_news else Verdict("", pause=pause)


def _micro_batch_at_fault(failure: Failure) -> MicroBatchUse | None:
    """The ranks' micro-batch, if they have run out of the kind of memory that it takes."""
    if failure.cause != "oom" or not failure.micro_batch:
        return None
    use = MicroBatchUse(**failure.micro_batch)
    return use if "CUDA" in failure.reason or not use.on_gpu else None
