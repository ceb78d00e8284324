"""Turns the user's config into that of a drill's runs, which write only to the drill's folder."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from trainer.config.overrides import Override
from trainer.config.schema import Config
from trainer.config.schema.placement import PlacementConfig
from trainer.config.tree import Tree, part_from_tree, to_tree
from trainer.run.directory import RunDir, new_name

C = TypeVar("C", bound=PlacementConfig)
_SUFFIX = ".drill"
# Keys that name what a real run of the same config may be using.
_SHARED_WITH_THE_RUN = ("checkpoint.dir", "log.prometheus_port", "slurm.name", "k8s.name")
# A drill's runs log every step, keep one checkpoint, and use no tracker or port of the real run.
_IN_A_DRILL: dict[str, Any] = dict.fromkeys(_SHARED_WITH_THE_RUN) | {
    "launch.endpoint": None,
    "wandb.mode": "disabled",
    "log.every": 1,
    "log.profile_steps": [],
    "checkpoint.keep": 1,
    "checkpoint.keep_every": 0,
    "checkpoint.keep_best": 0,
}


def drills_folder(run_dir: str | None) -> str:
    """The folder of a run's drills, beside `run_dir`. Such a folder stands for itself."""
    path = Path(run_dir or new_name())
    if path.name in ("", "..", "~"):
        path = path.expanduser().resolve()
    is_one = path.name.endswith(_SUFFIX) and not RunDir(path).exists()
    return str(path) if is_one else f"{path}{_SUFFIX}"


def set_job_apart(tree: Tree) -> None:
    """Changes a config that is not yet resolved, so that its job is not the real run's."""
    run = tree.get("run")
    given = run.get("dir") if isinstance(run, dict) else None
    Override("run.dir", drills_folder(given and str(given))).apply(tree)
    for key in _SHARED_WITH_THE_RUN:
        Override(key, None).apply(tree)


def moved(config: C, run_dir: str) -> C:
    """`config` for a run of a drill, with all its outputs in `run_dir`."""
    tree = to_tree(config)
    given = [path.rstrip("/") for path in (config.run.dir, tree["checkpoint"]["dir"]) if path]
    old = [spelling(path) for path in given for spelling in (str, _absolute, os.path.relpath)]
    tree = _redirected(tree, old, run_dir)
    for key, value in (_IN_A_DRILL | {"run.dir": run_dir}).items():
        Override(key, value).apply(tree)
    return part_from_tree(tree, type(config))


def _absolute(path: str) -> str:
    return str(Path(path).expanduser().absolute())


def _redirected(value: Any, old: list[str], new: str, is_output: bool = False) -> Any:
    """Moves the paths in `old` folders that may be written: a cache's, and the user's code's."""
    if isinstance(value, dict):
        is_output = is_output or "_target_" in value
        return {k: _redirected(v, old, new, is_output or k == "cache") for k, v in value.items()}
    if isinstance(value, list):
        return [_redirected(item, old, new, is_output) for item in value]
    if is_output and isinstance(value, str):
        for folder in old:
            if f"{value}/".startswith(f"{folder}/"):
                return new + value.removeprefix(folder)
    return value


def shortened(config: Config, steps: int) -> Config:
    """`config` for only its first `steps` steps."""
    train = config.train
    if train.fork_from:
        from trainer.checkpoint.locate import locate  # It imports torch.

        store, step = locate(train.fork_from)
        parent = store.open(step)
        steps += parent.progress.step
        # A parent that is still training would give the second run a later step.
        train = replace(train, fork_from=f"{store.url}/step_{parent.progress.step:08d}")
    every = config.checkpoint.every
    if config.launch.snapshot_gib == 0:
        every = 1  # A save waits for the one before, so one is complete at the first fault.
    elif not (isinstance(every, int) and 0 < every < steps):
        every = "auto"
    samples = min(config.eval.samples or train.global_batch, train.global_batch)
    return replace(
        config,
        train=replace(train, steps=max(train.steps, steps), stop_at=steps),
        eval=replace(config.eval, samples=samples, patience=None, prompts=[]),
        checkpoint=replace(config.checkpoint, every=every),
    )
