"""Gives a rank the parts of all lanes, and runs the workers that make those of its own lanes."""

import contextlib
import mmap
import os
import time
import traceback
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import numpy as np

from trainer.config.secrets import scrub
from trainer.data.batching.workers import Forks
from trainer.data.streaming.lanes import Documents, Lane, Plan
from trainer.data.streaming.parts import TOKEN, Cursor, Part, PartFiles, Refused
from trainer.utils.errors import FatalError, InputError, Stale, Unavailable
from trainer.utils.signals import heed_only_the_parent

# How many parts of each lane are made beyond those in use, if a step takes at most one.
_AHEAD = 2
_POLL = 0.01
_LONGEST_POLL = 0.2


class Share(NamedTuple):
    """This rank's place among those that see the same folder, and its number of workers."""

    rank: int
    ranks: int
    workers: int


class Supply:
    """One rank's end of a stream, from `cursors` on. No rank may `take` until all have made it."""

    def __init__(
        self, plan: Plan, seed: int, cursors: list[Cursor], files: PartFiles, share: Share
    ) -> None:
        self._files = files
        own = [n for n in range(plan.lanes) if n * share.ranks // plan.lanes == share.rank]
        with _reaching(files):
            files.folder.mkdir(parents=True, exist_ok=True)
            lanes = [Lane(plan, seed, n, files.take_over(n, cursors[n])) for n in own]
        self._oldest = {n: cursors[n].part for n in own}
        # Shared with the workers: each lane's part that is in use, how many parts they may read
        # from there on, and the last epoch that they may begin.
        shared = np.frombuffer(mmap.mmap(-1, 8 * (plan.lanes + 2)), np.int64)
        self._wanted, self._lead, self._epoch = np.split(shared, [-2, -1])
        self._wanted[:] = [cursor.part for cursor in cursors]
        self.expect(1, min(cursor.epoch for cursor in cursors))
        self._workers: dict[int, tuple[Any, Connection]] = {}
        for first in range(min(share.workers, len(lanes))):
            theirs = lanes[first :: share.workers]
            errors, reports = Pipe(duplex=False)
            process = Forks().Process(target=self._work, args=(theirs, reports), daemon=True)
            process.start()
            reports.close()
            self._workers |= {lane.number: (process, errors) for lane in theirs}

    def close(self) -> None:
        """Ends the workers. The parts stay, for the next attempt."""
        for process, errors in set(self._workers.values()):
            process.kill()
            process.join()
            errors.close()

    def expect(self, pools: int, epoch: int) -> None:
        """Has the workers allow for a step that takes so many pools, and stop after `epoch`."""
        self._lead[0] = _AHEAD + 2 * pools - 1
        self._epoch[0] = epoch

    def take(self, lane: int, cursor: Cursor) -> Part:
        """Waits for the lane's part at `cursor`. That is a hang once no worker gets on."""
        self._wanted[lane] = cursor.part
        self._epoch[0] = max(self._epoch[0], cursor.epoch)
        pause = _POLL
        with _reaching(self._files):
            while not (part := self._files.read(lane, cursor.part)):
                has_failed = lane in self._workers and self._workers[lane][1].poll()
                is_overdue = self._files.newest(lane) >= cursor.part
                if part := self._files.read(lane, cursor.part):
                    break
                if has_failed:
                    raise self._error(lane)
                if is_overdue:
                    raise Stale(f"a file in {self._files.folder} is damaged or gone")
                time.sleep(pause)
                pause = min(1.1 * pause, _LONGEST_POLL)
        if part.refusal:
            raise Refused(part.refusal)
        return part

    def release(self, cursors: list[Cursor]) -> None:
        """Deletes this rank's parts before `cursors`."""
        with _reaching(self._files):
            for lane, oldest in self._oldest.items():
                self._files.remove(lane, range(oldest, cursors[lane].part))
                self._oldest[lane] = cursors[lane].part

    def _error(self, lane: int) -> Exception:
        process, errors = self._workers[lane]
        with contextlib.suppress(EOFError):
            return errors.recv()
        process.join()
        return RuntimeError(f"a worker of the stream has died, with exit code {process.exitcode}")

    def _work(self, lanes: list[Lane], reports: Connection) -> None:
        heed_only_the_parent(0)
        try:
            self._keep_ahead(lanes)
        except Exception as error:
            is_ours = isinstance(error, FatalError)
            reports.send(error if is_ours else RuntimeError(traceback.format_exc()))
        os._exit(0)  # Its threads may be in the middle of a request.

    def _keep_ahead(self, lanes: list[Lane]) -> None:
        """Tokenises the most urgent lane's next part, while each lane has a thread that reads."""
        assert lanes[0].plan.tokenizer  # Loaded once, and not by each thread.
        threads = ThreadPoolExecutor(len(lanes))
        made = {lane: lane.cursor for lane in lanes}
        reading: dict[Lane, Future[Documents]] = {}

        def read_on() -> None:
            for lane in lanes:
                is_due = lane.cursor.part < self._wanted[lane.number] + self._lead[0]
                if lane not in reading and is_due and lane.cursor.epoch <= self._epoch[0]:
                    reading[lane] = threads.submit(lane.read)

        while True:
            read_on()
            if not reading:
                time.sleep(_POLL)
                continue
            lane = min(reading, key=lambda one: made[one].part - self._wanted[one.number])
            try:
                documents = reading.pop(lane).result()
            except Unavailable:
                raise
            except InputError as error:
                lanes.remove(lane)
                part = Part(np.zeros(0, TOKEN), made[lane], "", [], scrub(str(error)))
            else:
                read_on()
                part = lane.tokenise(documents, made[lane])
            with _reaching(self._files):
                self._files.write(lane.number, made[lane].part, part)
            made[lane] = part.after


@contextlib.contextmanager
def _reaching(files: PartFiles) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Unavailable(f"cannot use {files.folder}: {error.strerror}") from None
