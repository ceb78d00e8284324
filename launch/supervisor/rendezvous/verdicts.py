"""Decides what follows a failure: a restart, a wait for storage, a refusal or the end."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from launch.schedulers import allocation
from launch.supervisor.rendezvous.messages import JobSpec
from launch.supervisor.rendezvous.restarts import Restarts
from trainer.checkpoint.cadence import retry_pause
from trainer.health.failures import Failure
from trainer.training.recovery.memory_use import MemoryUse
from trainer.utils.durations import format_duration
from trainer.utils.errors import EXIT_INTERRUPTED

# The ranks save before the try that follows a second hang, so a run cannot end sooner.
_FEWEST_TRIES_OF_A_CALLBACK = 3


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
    # The steps of the last checkpoint, and at which the last round that trained has ended.
    saved_step: int
    reached: int


class Judge:
    """Gives the verdict on each failure, and keeps `restarts` up to date."""

    def __init__(self, spec: JobSpec, restarts: Restarts, clock: Callable[[], float]) -> None:
        self.spec = spec
        self.restarts = restarts
        self.clock = clock
        # Since when storage has kept the ranks from starting, and how it failed last.
        self._storage_since: float | None = None
        self._storage_reason = ""
        # The nodes that have failed to read the data since then, and whether each has trained.
        self._without_data: dict[str, bool] = {}
        # The step and the reason of the last bad input that was held against a node that trained.
        self._suspect_input = (-1, "")

    def verdict(self, failure: Failure, known: Circumstances) -> Verdict:
        """Judges the failure that has ended a round."""
        if self._costs_only_its_node(failure, known):
            fields = {"host": failure.host, "reason": failure.reason}
            line = f"going on without {failure.host}: {failure.reason}"
            return Verdict(line, refuse=True, events=[("node_refused", fields)])
        use = _use_at_fault(failure)
        if use and use.advice:
            failure.reason += f"; {use.advice}"
        fields = {key: getattr(failure, key) for key in ("rank", "host", "cause", "reason", "step")}
        # A launch that is refused at its start leaves no trace.
        events = [("failure", fields)] if failure.exit_code != 2 or known.proven else []
        if failure.node_fault and known.proven:  # The run has no other node, and Slurm has.
            code = EXIT_INTERRUPTED if allocation.current().fixed_size else 1
            return Verdict(str(failure), code, events=events)
        if failure.exit_code:
            return Verdict(failure.reason, failure.exit_code, events=events)
        if failure.cause == "save" and known.proven:
            return self._wait_for_storage(failure, events)
        if failure.cause == "data" and known.proven:
            self._find_cut_off_node(failure, known)
            return self._wait_for_storage(failure, events)
        self.note_progress()
        if failure.callback_seconds:
            return self._give_callback_more_time(failure, known, events)
        if use and not use.advice:
            self.restarts.out_of_memory = vars(use)
            if use.leaner_gib:
                return Verdict(f"{failure}; trying a layout that needs less memory", events=events)
            sizes = {"step": failure.step, "was": use.size, "now": use.smaller}
            line = f"{failure}; trying a micro-batch of {use.smaller} in place of {use.size}"
            return Verdict(line, events=[*events, ("micro_batch_reduced", sizes)])
        if use:  # What has not helped must not slow down the next try, or a later launch.
            self.restarts.out_of_memory = {}
        launch = self.spec.launch
        if why := self.restarts.judge(failure, launch, known.dispensable, known.saved_step):
            return Verdict(f"{failure}; {why}", 1, events=events)
        pause = 0
        if failure.cause == "save" or (failure.traceback and not failure.error):
            # Storage or the network may need a moment.
            pause = min(60, 2 ** (self.restarts.used - 1) - 1)
        used = self.restarts.used
        line = f"{failure}; restart {used} of {max(used, launch.max_restarts)}"
        return Verdict(line, pause=pause, events=events)

    def _costs_only_its_node(self, failure: Failure, known: Circumstances) -> bool:
        """Whether a launch that has trained goes on without the node that has failed.

        Bad input on one node may be that node's copy of it, so the others get one try.
        """
        if not known.proven or self.spec.launch.single_node:
            return False
        if failure.node_fault or not failure.bad_input:
            return failure.node_fault
        if failure.cause == "data" and not known.node_has_trained:
            # The data may be away for all, and a newcomer only the first to need it.
            return known.dispensable and not any(self._without_data.values())
        found = (failure.step or known.reached, failure.reason)
        if not known.node_has_trained:
            return found != self._suspect_input
        is_second = found[0] == self._suspect_input[0]
        # In mid-step it is more likely a sample, and not worth the wait for a new node.
        worth_a_try = known.dispensable or not failure.step
        if failure.on_several_nodes or is_second or not (failure.exit_code and worth_a_try):
            return False
        self._suspect_input = found
        return True

    def note_progress(self) -> None:
        """Takes note that a round has got further than the last, so that storage has worked."""
        self._storage_since = None
        self._without_data.clear()

    def _find_cut_off_node(self, failure: Failure, known: Circumstances) -> None:
        """Does without a node that has been alone in lacking the data, until another lacks it."""
        self._without_data[failure.node] = known.node_has_trained
        waited = 0 if self._storage_since is None else self.clock() - self._storage_since
        if failure.on_several_nodes or len(self._without_data) > 1:
            for node in self._without_data:
                self.restarts.cut_off.pop(node, None)
        elif known.dispensable and waited > self.spec.launch.node_timeout:
            self.restarts.cut_off[failure.node] = self.restarts.seconds

    def _give_callback_more_time(
        self, failure: Failure, known: Circumstances, events: list[Any]
    ) -> Verdict:
        """It may only be slow, so this uses up no restarts and counts against no node."""
        self.restarts.count(failure, known.saved_step)
        limit = self.spec.retry_seconds
        if self.restarts.hangs < _FEWEST_TRIES_OF_A_CALLBACK or failure.callback_seconds < limit:
            return Verdict(f"{failure}; trying again with twice the time", events=events)
        why = f"giving up after checkpoint.retry_seconds={limit:g}"
        advice = "if it is only slow, let it call run.log now and then"
        return Verdict(f"{failure}; {why} ({advice})", 1, events=events)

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


def _use_at_fault(failure: Failure) -> MemoryUse | None:
    """What the ranks trained with, if they have run out of the memory that a pass takes."""
    if failure.cause != "oom" or not failure.memory_use or failure.between_steps:
        return None
    use = MemoryUse(**failure.memory_use)
    return use if failure.on_gpu or not use.on_gpu else None
