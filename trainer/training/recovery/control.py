"""Lets all ranks agree on when to save, to take a snapshot and to stop."""

import time
from typing import NamedTuple

from trainer.distributed.world import World

# The ranks synchronise about this often, or after each step if that is longer.
_SYNC_SECONDS = 0.2


class ControlFlags(NamedTuple):
    """What should happen after a step. A flag that any rank sets holds for all."""

    # Whether it is time for a save, and for another try of one that has failed.
    save: bool = False
    retry: bool = False
    signalled: bool = False
    asked_to_stop: bool = False
    # Whether saves have failed for longer than is allowed, and whether a snapshot's copy has.
    out_of_retries: bool = False
    copy_failed: bool = False
    # These hold until every rank says otherwise: a save is running, a snapshot is still being
    # copied, and no snapshot is due.
    saving: bool = True
    copying: bool = True
    no_snapshot: bool = True


class ControlSync:
    """Combines the ranks' flags on the host, at steps that they have agreed on in advance."""

    def __init__(self, world: World, step: int) -> None:
        self.world = world
        self._next = step
        self._step = step
        self._time = time.monotonic()

    def due(self, step: int) -> bool:
        """Whether the ranks have agreed to call `sync` after `step`."""
        return step >= self._next

    def sync(self, step: int, local_flags: ControlFlags) -> ControlFlags:
        """Combines the flags of all ranks, and agrees on the step of the next call.

        All ranks call it together when it is due.
        """
        now = time.monotonic()
        steps = step - self._step
        # The steps until the next sync. They at most double, as a GPU's first steps only look fast.
        ahead = min(2 * steps, steps * _SYNC_SECONDS / max(now - self._time, 1e-9))
        # The maximum of the negated values is the fewest steps that any rank proposes.
        negated_ahead, *flags = self.world.all_reduce_max([-ahead, *local_flags])
        self._step = step
        self._time = now
        self._next = step + (max(1, int(-negated_ahead)) if self.world.size > 1 else 1)
        return ControlFlags(*map(bool, flags))
