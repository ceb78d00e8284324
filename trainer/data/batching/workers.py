"""How a loader starts its worker processes."""

import gc
import multiprocessing.context
import os
from multiprocessing.connection import Pipe
from typing import Any

from trainer.utils.garbage import uncollected

# How long a fork may take to reach its first line.
_START_SECONDS = 5.0


class _Worker(multiprocessing.context.ForkProcess):
    """A fork that is made again if it does not begin.

    A child inherits the locks that other threads held, such as a process group's, and now and then
    deadlocks on one inside `os.fork`. A worker takes no lock of its loader until it has been heard.
    """

    @staticmethod
    def _Popen(process: Any) -> Any:
        seconds = _START_SECONDS
        while True:
            ours, theirs = process._pipe = Pipe()
            with ours, theirs:
                with uncollected():
                    child = multiprocessing.context.ForkProcess._Popen(process)
                if ours.poll(seconds):
                    ours.send_bytes(b"")
                    return child
            child.kill()
            child.wait()
            seconds *= 2

    def run(self) -> None:
        """Reports to the parent, waits for its answer, and then works."""
        # The parent's garbage may hold CUDA objects, and freeing one would abort a fork.
        gc.freeze()
        gc.enable()
        parents, pipe = vars(self).pop("_pipe")
        parents.close()  # Or a parent that has died would be waited for.
        with pipe:
            pipe.send_bytes(b"")
            pipe.recv_bytes()
        # Or a tokenizer would wait forever for threads that only the parent has.
        os.environ["TOKENIZERS_PARALLELISM"] = "false"
        super().run()


class Forks(multiprocessing.context.ForkContext):
    """A `DataLoader`'s `multiprocessing_context`. A fork server starts workers 40 times slower."""

    Process = _Worker
