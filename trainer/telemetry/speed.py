"""Measures throughput and MFU between one training row and the next."""

import contextlib
from collections.abc import Callable, Iterator


class SpeedMeter:
    """Turns the growing count of samples into samples and tokens per second, and MFU."""

    def __init__(
        self,
        samples: int,
        tokens_per_sample: float | None,
        peak_samples_per_s: float | None,
        clock: Callable[[], float],
    ) -> None:
        self._clock = clock
        self.tokens_per_sample = tokens_per_sample
        self.peak = peak_samples_per_s
        self._samples = samples
        self._since = self._clock()

    def read(self, samples: int) -> dict[str, float]:
        """Returns the rates since the last call, given the `samples` that the run has consumed."""
        now = self._clock()
        rate = (samples - self._samples) / (now - self._since)
        self._samples = samples
        self._since = now
        figures = {"samples_per_s": rate}
        if self.tokens_per_sample:
            figures["tokens_per_s"] = rate * self.tokens_per_sample
        if self.peak:
            figures["mfu"] = rate / self.peak
        return figures

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leaves the block's time out of the rates, as for evaluation and saving."""
        start = self._clock()
        yield
        self._since += self._clock() - start
