"""Plug-ins that harm a run's data, or that misbehave between its steps."""

import os
import shutil
import signal
import time
from pathlib import Path

from testbed.user_code import Points


def flip(file, place=0):
    """Changes one bit, and leaves the file's size and time as they were."""
    status = file.stat()
    with file.open("r+b") as stream:
        byte = os.pread(stream.fileno(), 1, place)[0]
        os.pwrite(stream.fileno(), bytes([byte ^ 1]), place)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


class Vandal:
    """A callback that does `what` to the file or folder `place` after step 4, once.

    Its state is the number of evaluations that it has seen.
    """

    def __init__(self, what="", place="", seconds=0.0):
        self.what = what
        self.place = Path(place)
        self.seconds = seconds
        self.seen = 0

    def on_step(self, run):
        if run.step != 4 or run.rank:
            return
        time.sleep(self.seconds)
        if self.what == "hog":
            raise MemoryError
        marker = run.dir / "struck"
        if not self.what or marker.exists():
            return
        marker.touch()
        if self.what == "flip":
            flip(next(self.place.glob("tokens-*/tokens")), 1000)
        elif self.what == "rewrite":
            with self.place.open("r+b") as file:
                file.write(self.place.read_bytes()[2:])
        elif self.what == "touch":
            self.place.touch()
        elif self.what == "purge":
            shutil.rmtree(self.place)
        elif self.what.startswith("move"):
            self.place.rename(self.place.with_name("away"))
        if self.what in ("purge", "move and die"):
            os.kill(os.getpid(), signal.SIGKILL)

    def on_evaluation(self, run):
        self.seen += 1
        run.log(seen=self.seen)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


class Mounted(Points):
    """A user's data set that reads `file` as it is made, and for each sample."""

    def __init__(self, file):
        super().__init__()
        self.file = Path(file)
        self.file.read_bytes()

    def __getitem__(self, index):
        self.file.read_bytes()
        return super().__getitem__(index)
