"""When to save."""

import time

from trainer.config import CheckpointConfig
from trainer.world import World

# `auto` spends at most 1% of the time on saving.
_AUTO_SECONDS = 300.0
_AUTO_RATIO = 100


class Cadence:
    """Only rank 0's clock counts, and it is asked at few steps, which it names in advance."""

    def __init__(self, config: CheckpointConfig, world: World, step: int) -> None:
        self.config, self.world = config, world
        self.saved(step, seconds=0)

    def saved(self, step: int, seconds: float) -> None:
        self._interval = self.config.seconds or max(_AUTO_SECONDS, _AUTO_RATIO * seconds)
        self._since, self._since_step, self._ask_at = time.monotonic(), step, step + 1

    def due(self, step: int) -> bool:
        if isinstance(every := self.config.every, int):
            return every > 0 and step % every == 0
        if step < self._ask_at:
            return False
        elapsed, steps = time.monotonic() - self._since, step - self._since_step
        steps_left = (self._interval - elapsed) * steps / elapsed
        # Never further ahead than has been measured: a GPU's first steps only look fast.
        wait = max(1, min(steps, int(steps_left / 2))) if steps_left > 0 else 0
        self._ask_at = step + self.world.broadcast(wait)
        return self._ask_at == step
