"""A plug-in that damages the snapshots in its node's memory."""

import contextlib
import os
import signal
from pathlib import Path

from testbed.faults import Paced
from trainer.checkpoint.snapshots.slots import LocalSlot


class Damaging(Paced):
    """Once rank 1 has two snapshots, it flips a bit in so many `newest`, and kills itself.

    It writes the steps of both into the file `marker`, and takes no time while that exists.
    """

    def __init__(self, newest, marker):
        self.marker = Path(marker)
        self.newest = newest
        super().__init__(seconds=0 if self.marker.exists() else 0.3)

    def loss(self, outputs, targets):
        loss = super().loss(outputs, targets)
        if os.environ["RANK"] == "1" and not self.marker.exists():
            own = {note.info.progress.step: (slot, note) for slot, note in _notes() if note.rank}
            if len(own) == 2:
                for step in sorted(own)[-self.newest :]:
                    slot, note = own[step]
                    offset = max(slot.table(note).values(), key=lambda one: one.length).offset
                    (byte,) = os.pread(slot.descriptor, 1, offset)
                    os.pwrite(slot.descriptor, bytes([byte ^ 1]), offset)
                self.marker.write_text(" ".join(map(str, sorted(own))))
                os.kill(os.getpid(), signal.SIGKILL)
        return loss


def _notes():
    for link in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(FileNotFoundError):
            slot = LocalSlot(int(link.name))
            if "pitstop-snapshot" in str(link.readlink()) and (note := slot.note()):
                yield slot, note
