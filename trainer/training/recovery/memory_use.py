"""What a rank and its supervisor tell each other, to try again with less memory."""

import math
from dataclasses import dataclass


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
