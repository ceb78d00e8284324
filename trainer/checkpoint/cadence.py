"""Computes how often to save and to take a snapshot."""

import math

from trainer.config.schema.training import CheckpointConfig

# Used until a run has shown how often it fails.
_ASSUMED_SECONDS_BETWEEN_FAILURES = 6 * 3600.0
_MIN_SAVE_SECONDS = 30.0
# The fraction of training time that snapshots take, and the most if failures are frequent.
_SNAPSHOT_OVERHEAD = 0.01
_MOST_SNAPSHOT_OVERHEAD = 0.02
_LONGEST_RETRY_PAUSE = 30.0


def best_interval(cost: float, between_failures: float | None) -> float:
    """Returns the seconds between saves that balance the time spent saving against the work lost.

    This is Young's formula. `cost` is the seconds that one save takes from training.
    """
    return math.sqrt(2 * cost * (between_failures or _ASSUMED_SECONDS_BETWEEN_FAILURES))


def save_interval(cost: float, duration: float, between_failures: float | None) -> float:
    """Returns the seconds between checkpoints, each of which takes `duration` to write.

    Storage is left idle for most of the time, however little a save costs training.
    """
    return max(_MIN_SAVE_SECONDS, 5 * duration, best_interval(cost, between_failures))


def snapshot_interval(cost: float, duration: float, between_failures: float | None) -> float:
    """Returns the seconds between snapshots, each of which takes `duration` to copy.

    They cost 1% of training time, and up to 2% if the run fails so often that this pays off. The
    network is left idle for most of the time.
    """
    interval = cost / _SNAPSHOT_OVERHEAD
    if between_failures:
        interval = min(interval, best_interval(cost, between_failures))
    return max(interval, cost / _MOST_SNAPSHOT_OVERHEAD, 5 * duration)


def retry_pause(failing_for: float) -> float:
    """Returns the seconds to wait before storage is tried again."""
    return min(_LONGEST_RETRY_PAUSE, failing_for / 2)


def due_by_step(config: CheckpointConfig, step: int, saved_step: int) -> bool:
    """Whether a multiple of `every` or `keep_every` has been reached since `saved_step`.

    So a save is also due if the one at the last multiple was lost and the state came from memory.
    """
    return saved_step + steps_to_save(config, saved_step) <= step


def steps_to_save(config: CheckpointConfig, step: int) -> float:
    """The steps from `step` to the next multiple of `every` or `keep_every`."""
    periods = (config.every if isinstance(config.every, int) else 0, config.keep_every)
    return min((period - step % period for period in periods if period), default=math.inf)


def is_milestone(config: CheckpointConfig, step: int, saved_step: int) -> bool:
    """Whether `keep_every` keeps `step`, as the first to be saved in its period."""
    period = config.keep_every
    return bool(period and step // period > saved_step // period)
