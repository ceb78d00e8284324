"""Manages a run's checkpoints: which exist, which to keep, and which to set aside."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from trainer.checkpoint.format import Damaged, Manifest
from trainer.checkpoint.owner import Owner
from trainer.checkpoint.reading import Checkpoint, Folder
from trainer.checkpoint.storage import open_storage
from trainer.config.schema.training import CheckpointConfig
from trainer.distributed.world import World
from trainer.run.directory import CHECKPOINT_FOLDER, RunDir
from trainer.utils.errors import InputError, using_storage
from trainer.utils.files import require_writable
from trainer.utils.mounts import require_renames

# How many of the latest multiples of `checkpoint.every` a rollback can always go back to.
_TARGETS_KEPT = 2


def folder_name(step: int) -> str:
    """Returns the name of the folder that holds the checkpoint of `step`."""
    return f"step_{step:08d}"


class _Summary(NamedTuple):
    """What pruning needs from a manifest."""

    scores: dict[str, float]
    # Whether an earlier launch's `keep_every` keeps it, or another folder's run saved it. What one
    # launch has promised to keep, a later one with other settings does not remove.
    is_protected: bool = False
    # Whether its own step was not finite, so that a rollback may have to go behind it.
    in_streak: bool = False
    # Whether the run ends with it.
    is_final: bool = False


class CheckpointStore:
    """The checkpoints in one folder or under one URL, by step."""

    def __init__(self, url: str) -> None:
        self.storage = open_storage(url)
        self.url = self.storage.url
        self._scores: dict[int, dict[str, float]] = {}
        self._summaries: dict[int, _Summary] = {}
        # Set by a run that writes to a `checkpoint.dir`, which other runs may name too.
        self.owner: Owner | None = None

    def steps(self) -> list[int]:
        """Lists the steps of the committed checkpoints, oldest first."""
        return sorted(
            int(m[1]) for name in self.storage.names() if (m := CHECKPOINT_FOLDER.fullmatch(name))
        )

    def has_damaged(self) -> bool:
        """Whether any checkpoint has been set aside as damaged."""
        return any(name.startswith("damaged_step_") for name in self.storage.names())

    def open(self, step: int | None = None, world: World | None = None) -> Checkpoint:
        """Opens the checkpoint of `step`, or the newest. With a `world`, all ranks call it."""
        if world:
            steps = world.broadcast_object(self.steps() if world.rank == 0 else [])
        else:
            steps = self.steps()
        if not steps:
            raise InputError(f"{self.url} holds no checkpoint")
        if step is not None and step not in steps:
            raise InputError(f"{self.url} has no step {step}, only {', '.join(map(str, steps))}")
        return Checkpoint(self.storage, folder_name(steps[-1] if step is None else step), world)

    def verify(self, step: int | None) -> list[str]:
        """Reads every byte of a checkpoint, and returns what is wrong with it."""
        try:
            return [str(damage) for damage in self.open(step).verify()]
        except Damaged as damage:
            return [str(damage)]
        except OSError as error:
            return [f"cannot read it: {error}"]

    def set_aside(self, step: int, why: str) -> str:
        """Renames a checkpoint so that nothing resumes from it and nothing prunes it."""
        base = f"{why}_{folder_name(step)}"
        taken = self.storage.names()
        names = itertools.chain([base], (f"{base}_{n}" for n in itertools.count(2)))
        new = next(name for name in names if name not in taken)
        with using_storage(self.url):
            self.storage.rename(folder_name(step), new)
        self._forget(step)
        return new

    def manifests(self) -> Iterator[Manifest]:
        """Yields the manifests that are sound, the newest first."""
        for step in reversed(self.steps()):
            with contextlib.suppress(Damaged):
                yield Folder(self.storage, folder_name(step)).manifest()

    def require_own(self) -> None:
        """Refuses a store whose newest checkpoint is not from its `owner`."""
        if self.owner and (newest := next(self.manifests(), None)):
            self.owner.check(newest, self.url)

    def inheritance(self, run: RunDir) -> tuple[str, list[str]] | None:
        """The id and the launches that a new run directory takes from its own checkpoints."""
        with using_storage(self.url):
            manifests = [] if run.exists() else list(self.manifests())
        if not manifests:
            return None
        Owner.of(run).check(manifests[0], self.url)
        return manifests[0].run_id, [manifest.launch for manifest in manifests]

    def begin(self, step: int) -> str:
        """Starts the checkpoint of `step`, and returns the place for its files.

        An existing checkpoint of that step is set aside.
        """
        if step in self.steps():
            self.set_aside(step, "replaced")
        self._summaries.pop(step, None)
        return self.storage.begin(folder_name(step))

    def prune(self, config: CheckpointConfig, committed: int) -> None:
        """Removes the checkpoints up to the step `committed` that `config` does not keep.

        What a failing storage leaves behind is removed after a later save.
        """
        with contextlib.suppress(OSError):
            self._prune(config, committed)

    def _prune(self, config: CheckpointConfig, committed: int) -> None:
        steps = [step for step in self.steps() if step <= committed]
        kept = set(steps[-config.keep :])
        if steps and not self._summary(steps[-1]).is_final:
            kept |= self._for_rollbacks(config, steps)
        if config.keep_every:
            # A failure can put a milestone's save off, and then the next step stands for it.
            periods = itertools.groupby(steps, lambda step: step // config.keep_every)
            kept |= {next(in_period) for period, in_period in periods if period}
        if config.keep_best:
            scores = {s: config.best_sign * self._score(s, config.best_metric) for s in steps}
            ranked = sorted((score, step) for step, score in scores.items() if math.isfinite(score))
            kept |= {step for _, step in ranked[: config.keep_best]}
        for step in steps:
            if step not in kept and not self._summary(step).is_protected:
                self.storage.remove(folder_name(step))
                self._forget(step)

    def _for_rollbacks(self, config: CheckpointConfig, steps: list[int]) -> set[int]:
        """The checkpoints that a rollback would need, which saves at stops must not push out."""
        sound = (step for step in reversed(steps) if not self._summary(step).in_streak)
        needed = list(itertools.islice(sound, config.keep))
        if needed and config.every and isinstance(config.every, int):
            newest = needed[0] // config.every
            for back in range(min(config.keep - 1, _TARGETS_KEPT)):
                target = (newest - back) * config.every
                needed += [step for step in steps if step <= target][-1:]
        return set(needed)

    def _summary(self, step: int) -> _Summary:
        """Reads a checkpoint's manifest only once, since a run may keep thousands."""
        if step not in self._summaries:
            try:
                manifest = Folder(self.storage, folder_name(step)).manifest()
            except Damaged:
                return _Summary({})
            every = manifest.config.get("checkpoint", {}).get("keep_every")
            is_foreign = self.owner and not self.owner.may_remove(manifest)
            is_protected = bool(is_foreign or (every and step % every == 0))
            in_streak = bool(manifest.progress.streak)
            is_final = step == manifest.config.get("train", {}).get("steps")
            self._summaries[step] = _Summary(manifest.scores, is_protected, in_streak, is_final)
        return self._summaries[step]

    def _forget(self, step: int) -> None:
        self._scores.pop(step, None)
        self._summaries.pop(step, None)

    def note_scores(self, step: int, scores: dict[str, float]) -> None:
        """Remembers for `keep_best` the scores of a step that was saved before it was evaluated."""
        self._scores[step] = scores

    def _score(self, step: int, metric: str) -> float:
        scores = self._scores[step] if step in self._scores else self._summary(step).scores
        return scores.get(metric, math.nan)


def open_store(config: CheckpointConfig, run_dir: RunDir) -> CheckpointStore:
    """Checks the run's folders, and returns the store of its checkpoints."""
    with using_storage(run_dir.path):
        run_dir.check_usable()
    url = run_dir.checkpoints(config.dir)
    with using_storage(url):
        store = CheckpointStore(url)
        if "://" not in url:
            require_writable("checkpoint.dir", Path(url))
            require_renames("checkpoint.dir", Path(url))
    return store
