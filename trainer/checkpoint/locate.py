"""Finds the checkpoint that a user names by a run, a folder of checkpoints, or one of them."""

from pathlib import Path
from typing import Literal

from trainer.checkpoint.store import CheckpointStore
from trainer.run.best import best_score
from trainer.run.directory import CHECKPOINT_FOLDER, RunDir
from trainer.utils.errors import InputError

# None is the newest.
Step = int | Literal["best"] | None


def locate(place: str, step: Step = None) -> tuple[CheckpointStore, int | None]:
    """Returns the store that `place` names, and the step: `step`, or that of a named folder."""
    if "://" not in place:
        run = RunDir(place)
        if run.exists():
            store = CheckpointStore(run.stored_checkpoints())
            return store, choose_step(run, store, step)
        place = str(Path(place).expanduser().absolute())
    if step == "best":
        raise InputError(f"--step best needs a run's metrics, and {place} is no run directory")
    parent, _, name = place.rstrip("/").rpartition("/")
    if match := CHECKPOINT_FOLDER.fullmatch(name):
        return CheckpointStore(parent), step or int(match[1])
    return CheckpointStore(place), step


def choose_step(run: RunDir, store: CheckpointStore, step: Step) -> int | None:
    """Turns `best` into the number of the run's best step, which must have a checkpoint."""
    if step != "best":
        return step
    if not (best := best_score(run)):
        raise InputError(f"{run.path} has no best step: it has not logged checkpoint.best_metric")
    if best.step not in (steps := store.steps()):
        if not run.config()["checkpoint"].get("keep_best"):
            why = "checkpoint.keep_best=1 would have kept it"
        elif best.step > max(steps, default=0):
            why = "its save has not finished, and a run that is resumed makes it up"
        else:
            why = "it came before checkpoint.keep_best was set as it is now, or has been removed"
        raise InputError(
            f"the best {best.metric} was at step {best.step}, which has no checkpoint; {why}. "
            f"There are {', '.join(map(str, steps)) or 'none'}"
        )
    return best.step
