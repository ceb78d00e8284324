"""`train.fork_from`: a new run that continues another one's checkpoint."""

from pathlib import Path
from typing import Any

from trainer.checkpoint import compatibility
from trainer.checkpoint.format import Manifest
from trainer.checkpoint.locate import locate
from trainer.checkpoint.reading import Checkpoint
from trainer.config.schema import Config
from trainer.config.schema.data import MixtureConfig
from trainer.data.iterables import require_one_stream
from trainer.distributed.world import World
from trainer.optim.checks import require_same_state
from trainer.run.directory import RunDir
from trainer.training.setup.components import Components
from trainer.training.setup.train_state import TrainState
from trainer.utils.errors import InputError


def open_parent(config: Config, run: RunDir, world: World) -> Checkpoint:
    """The checkpoint to continue. All ranks call it together."""
    with world.sync_errors():
        store, step = locate(config.train.fork_from or "")
    # The parent may have saved more since an attempt that ended before the fork's first save.
    earlier = world.broadcast_object(run.parent() if world.rank == 0 else None)
    checkpoint = store.open(step, world)
    if earlier and step is None and earlier["id"] == checkpoint.manifest.run_id:
        checkpoint = store.open(earlier["step"], world)
    return checkpoint


def describe_parent(manifest: Manifest) -> dict[str, Any]:
    """What a fork records about the checkpoint that it began from."""
    return {
        "id": manifest.run_id,
        "dir": manifest.config["run"]["dir"],
        "step": manifest.progress.step,
        "samples": manifest.progress.samples,
    }


def refuse_a_late_fork(own: Manifest, config: Config) -> None:
    """A run that has checkpoints resumes from them, and would ignore another `train.fork_from`."""
    wanted = config.train.fork_from
    before = own.config["train"].get("fork_from")
    if wanted and not (before and Path(before).resolve() == Path(wanted).resolve()):
        if own.progress.parent and not before:  # A command in between has left the key out.
            return
        raise InputError(
            f"{config.run.dir} has checkpoints of its own, so it cannot start from "
            f"train.fork_from={wanted}; give the fork a new run.dir"
        )


def check(parent: Checkpoint, config: Config, components: Components) -> list[str]:
    """Refuses data, a model or an optimizer that cannot go on from `parent`, or returns notes."""
    manifest = parent.manifest
    notes = compatibility.check_fork_samples(manifest, config, components.data.info)
    parent.check_fits(components.model)
    require_same_state(manifest.config, config, components.model)
    _refuse_overridden_changes(manifest, config)
    if manifest.config["train"]["global_batch"] != config.train.global_batch:
        require_one_stream(components.data, "a fork with another train.global_batch")
    return notes


def _refuse_overridden_changes(parent: Manifest, config: Config) -> None:
    """Refuses a new batch size or weight that a stage, as a rule the parent's, would override."""
    step = parent.progress.step + 1
    stage = config.train.by_stage.at(step)
    # For each key: the parent's value, the fork's, and the one that holds at its first step.
    size = config.train.global_batch
    values: dict[str, tuple[float, float, float]] = {
        "train.global_batch": (parent.config["train"]["global_batch"], size, stage.global_batch)
    }
    if isinstance(config.data, MixtureConfig):
        before = MixtureConfig(parent.config["data"]["sources"]).weights
        for label in stage.weights.keys() & before.keys():
            weights = (before[label], config.data.weights[label], stage.weights[label])
            values[f"data.sources.{label}.weight"] = weights
    for key, (old, new, effective) in values.items():
        if new not in (old, effective):
            raise InputError(
                f"{key}={new} would have no effect, because train.stages has set it to "
                f"{effective} by step {step}; add a stage at that step, or set train.stages=[]"
            )


def load(parent: Checkpoint, state: TrainState) -> None:
    """Takes over the parent's state, and leaves behind what only concerns the parent."""
    progress = state.progress
    if parent.progress.step >= state.train.last_step:
        raise InputError(
            f"train.fork_from is at step {parent.progress.step}, and the fork would end at step "
            f"{state.train.last_step}; its steps count on from there, so raise train.steps"
        )
    state.load(parent, fork=True)
    progress.parent = describe_parent(parent.manifest)
    progress.rollbacks = 0
    progress.diverged_at = 0
    progress.stopped_at = None
