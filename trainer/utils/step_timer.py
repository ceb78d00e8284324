"""A rank's own time in each step: loading and computing, but not waiting for the others."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")


class StepTimer:
    """Measures how long this rank itself works in each step.

    On CUDA it times the device's stream with events, and never waits for one.
    """

    def __init__(self, device: torch.device) -> None:
        self._cuda = device.type == "cuda"
        # The present step's start and stop times in turn, so an odd number means it is running.
        self._marks: list[Any] = []
        self._paused = False
        self._pending_steps: deque[tuple[float, list[Any]]] = deque(maxlen=64)
        # How long the present step waited for its batch.
        self.data_wait = 0.0

    def fetching(self, batches: Iterable[T]) -> Iterator[T]:
        """Yields the batches, begins a new step with each, and times the wait for it."""
        start = time.perf_counter()
        for batch in batches:
            self.data_wait = time.perf_counter() - start
            self._marks = []
            self._pending_steps.append((self.data_wait, self._marks))
            yield batch
            start = time.perf_counter()

    def start(self) -> None:
        """Starts the timer, unless it is running."""
        if not len(self._marks) % 2:
            self._mark()

    def stop(self) -> None:
        """Stops the timer, if it is running."""
        if len(self._marks) % 2:
            self._mark()

    def _mark(self) -> None:
        if self._cuda:
            self._marks.append(torch.cuda.Event(enable_timing=True))
            self._marks[-1].record()
        else:
            self._marks.append(time.perf_counter())

    def through_backward(self, loss: Tensor) -> Tensor:
        """Runs the timer until the backward pass of `loss` has computed its last gradient.

        Our callback comes before DDP's, which waits for the other ranks.
        """
        engine = torch.autograd.Variable._execution_engine
        loss.grad_fn.register_prehook(lambda _: engine.queue_callback(self.stop))  # type: ignore[union-attr]
        self.start()
        return loss

    def pause_in_hooks(self, modules: Iterable[nn.Module]) -> None:
        """Pauses the timer during the modules' forward pre-hooks, where an engine gathers weights.

        Call it once the engine has added its hooks.
        """

        @torch.compiler.disable
        def pause(*_: Any) -> None:
            self._paused = bool(len(self._marks) % 2)
            self.stop()

        @torch.compiler.disable
        def resume(*_: Any) -> None:
            if self._paused:
                self.start()

        for module in modules:
            module.register_forward_pre_hook(pause, prepend=True)
            module.register_forward_pre_hook(resume)

    def take(self, with_wait: bool = True) -> list[float]:
        """Returns the seconds of each step that has ended since the last call.

        Call it between steps. The time includes that for the batch only `with_wait`.
        """
        seconds = []
        while self._pending_steps:
            wait, marks = self._pending_steps[0]
            wait *= with_wait
            if self._cuda and marks and not marks[-1].query():
                break
            spans = zip(marks[::2], marks[1::2], strict=False)
            compute = sum(a.elapsed_time(b) / 1e3 if self._cuda else b - a for a, b in spans)
            # A GPU works on the step before while its host waits for data.
            seconds.append(max(compute, wait) if self._cuda else compute + wait)
            self._pending_steps.popleft()
        return seconds
