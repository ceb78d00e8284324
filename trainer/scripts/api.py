"""`attach`, and the object that it returns. Their public names are part of the interface."""

import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from trainer.data.datasets import is_stream
from trainer.scripts import hf, lightning, link, rows
from trainer.scripts.batches import Shares, StreamShares
from trainer.scripts.objects import attach_all
from trainer.scripts.session import Session
from trainer.scripts.witness import Witness, reads_again
from trainer.utils.errors import InputError, nearest

_FRAMEWORKS = {
    "transformers.trainer.Trainer": hf.attach,
    "lightning.pytorch.trainer.trainer.Trainer": lightning.attach,
    "pytorch_lightning.trainer.trainer.Trainer": lightning.attach,
}


def attach(*trainers: Any, **objects: Any) -> "Run":
    """Restores the run's newest state into `objects`, and keeps it from then on.

    They are anything with `state_dict` and `load_state_dict`. A `Trainer` of transformers or
    Lightning is passed without a name. All ranks call it, once. Outside `pitstop exec`, it restores
    and saves nothing.
    """
    supervisor = _link()
    if len(objects) == 1 and not trainers and _framework(*objects.values()):
        trainers = (objects.popitem()[1],)
    if not (trainers or objects):
        raise InputError("attach has been given nothing; write attach(model=model, ...)")
    framework = _framework(trainers[0]) if len(trainers) == 1 else None
    if trainers and not framework:
        raise InputError(
            "attach takes one Trainer of transformers or Lightning, and anything else by name, "
            "as in attach(model=model, optimizer=optimizer)"
        )
    if supervisor and _attached:
        raise InputError("attach has been called before; give all objects to one call")
    run = Run()
    attached = attach_all(objects)
    for one in attached:
        if supervisor and supervisor.config.checkpoint.check_samples and reads_again(one.object):
            Witness(one.object)
        one.flatten()
    if supervisor:
        _attached.append(run)
        if framework:
            framework(trainers[0], supervisor, functools.partial(run._open, supervisor, objects))
        else:
            run._session = Session(supervisor, attached)
    return run


# A process has one supervisor and one run.
_attached: list["Run"] = []


@functools.cache
def _link() -> link.Link | None:
    return link.Link(name) if (name := os.environ.get(link.VARIABLE)) else None


def _framework(trainer: Any) -> Callable[..., None] | None:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(trainer).__mro__)
    return next((_FRAMEWORKS[name] for name in names if name in _FRAMEWORKS), None)


class Run:
    """A training run, as a script sees it on one rank."""

    def __init__(self) -> None:
        self._session: Session | None = None
        # Without a session, these stand in for its progress.
        self._step = 0
        self._samples = 0
        self._stopped = False
        # The last step of the latest loop, if that has come to its end.
        self._ended_at = -1
        # By the id of each iterable data set, in the order in which the loops have come to them.
        self._streams: dict[int, StreamShares] = {}

    def _open(self, supervisor: link.Link, given: dict[str, Any], own: dict[str, Any]) -> Session:
        """Begins the session of a framework, which has made its `own` objects by now."""
        if self._session:
            raise InputError("an attached Trainer trains once; use one run.dir for each training")
        for name in given.keys() & own.keys():
            raise InputError(f"attach({name}=...): the Trainer's own has that name; choose another")
        self._session = Session(supervisor, attach_all(own | given))
        return self._session

    @property
    def step(self) -> int:
        """The number of steps taken so far."""
        return self._session.progress.step if self._session else self._step

    def batches(
        self,
        dataset: Any,
        global_batch: int,
        steps: int,
        collate: Callable[[list], Any] | None = None,
        *,
        seed: int = 0,
        workers: int = 0,
    ) -> Iterator[Any]:
        """Yields this rank's share of each global batch, until the run has taken `steps` steps.

        Each epoch has its own order, which `seed` decides. `workers` processes load ahead.
        An iterable data set has an order of its own, and is read in this process.
        """
        rank, size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        if dist.is_initialized():
            rank, size = dist.get_rank(), dist.get_world_size()
        _require_count("global_batch", global_batch, least=1)
        if global_batch % size:
            fitting = nearest(
                global_batch, [size * max(1, global_batch // size + n) for n in (0, 1)]
            )
            raise InputError(
                f"{size} ranks cannot share global_batch={global_batch} evenly; use {fitting}"
            )
        if is_stream(dataset):
            if workers:
                raise InputError("run.batches reads an iterable data set itself; leave workers out")
            new = StreamShares(dataset, str(len(self._streams)), rank, size)
            stream = self._streams.setdefault(id(dataset), new)
            return self._stream_batches(stream, global_batch, steps, collate, seed)
        shares = Shares(dataset, global_batch // size, seed, collate)
        data = {"the data set's length": len(dataset), "the seed": seed}
        if not self._enter(steps, global_batch, data):
            return iter(())
        first = self._session.progress.samples if self._session else self._samples
        first += rank * shares.size
        starts = range(first, first + (steps - self.step) * global_batch, global_batch)
        load = functools.partial(shares.load, starts, workers, torch.cuda.is_initialized())
        return self._loop(steps, global_batch, load)

    def _stream_batches(
        self,
        shares: StreamShares,
        global_batch: int,
        steps: int,
        collate: Callable[[list], Any] | None,
        seed: int,
    ) -> Iterator[Any]:
        state = self._session.state.stream_state if self._session else None

        def open_stream() -> None:
            if self._session and state and steps > self.step and state.count > len(self._streams):
                with self._session.world.sync_errors():
                    raise InputError(
                        "the script has left out a finished loop over another iterable data set, "
                        "so this one's place is not known; begin with the first loop, which "
                        "run.batches passes over at once"
                    )
            shares.open(seed, state)

        if not self._enter(steps, global_batch, {"the seed": seed}, open_stream=open_stream):
            return iter(())
        return self._loop(steps, global_batch, lambda: shares.load(global_batch, collate))

    def steps(self, n: int) -> Iterator[int]:
        """Yields what `range(n)` would, from the restored step on."""
        if not self._enter(n, 0, {}, "run.steps leaves the data to the script"):
            return iter(())
        return self._loop(n, 0, lambda: iter(range(self.step, n)))

    def _enter(
        self,
        steps: int,
        global_batch: int,
        data: dict[str, Any],
        fixed_by: str = "",
        open_stream: Callable[[], object] = lambda: None,
    ) -> bool:
        _require_count("steps", steps, least=0)
        if steps <= self._ended_at:
            raise InputError(
                f"steps={steps} counts from the run's start, and an earlier loop has gone to step "
                f"{self._ended_at}; give each loop the total so far"
            )
        if not (session := self._session):
            open_stream()
            return True
        if not session.enter(steps, global_batch, data, fixed_by, open_stream):
            self._ended_at = steps
            return False
        session.announce(steps)
        return True

    def _loop(self, steps: int, global_batch: int, load: Callable[[], Iterator[Any]]) -> Iterator:
        items = load()
        session = self._session
        try:
            while session.before_step() if session else self._step < steps and not self._stopped:
                began = time.perf_counter()
                item = next(items)
                data_wait = time.perf_counter() - began
                yield item
                self._step += 1
                self._samples += global_batch
                if session:
                    session.after_step(self.step + 1, data_wait)
            self._ended_at = steps
        finally:
            if session:
                session.abandon()

    def log(self, **values: Any) -> None:
        """Adds numbers to this step's row. A loss is averaged over the ranks that give it."""
        row = rows.checked(values)
        if self._session:
            self._session.log(row)

    def stop(self) -> None:
        """Ends the loop after this step, and saves that. All ranks call it, as they would break."""
        self._stopped = True
        if self._session:
            self._session.stop()


def _require_count(name: str, value: Any, least: int) -> None:
    if not hasattr(value, "__index__") or value < least:
        raise InputError(f"{name}={value!r} must be a whole number of at least {least}")
