"""Reads a run's stored config, which may come from anyone, for a command that goes on from it."""

import inspect
import re
import sys
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from trainer.config import compose
from trainer.config.frozen import escaped_tree
from trainer.config.hydra_section import Launch, is_hydra_override
from trainer.config.overrides import Override, parse
from trainer.config.schema import Config
from trainer.config.schema.training import MUON
from trainer.config.secrets import REDACTED
from trainer.config.targets import locate
from trainer.config.tree import Tree, flatten
from trainer.run.directory import RunDir
from trainer.utils.errors import InputError

# Stands as `_target_` in the stored config for a component that no config can rebuild.
FROM_PYTHON = "<python>"
# What belongs to one run alone, and so does not pass to its fork.
_NOT_INHERITED = ("run.dir", "checkpoint.dir", "train.init_from", "train.stop_at", "wandb.name")
_DATA_KEYS = ("path", "_target_", "sources")


def compose_or_reuse(
    overrides: Sequence[str],
    config_dir: str | None = None,
    config_name: str | None = None,
    frozen: Sequence[str] = (),
    launch: Launch | None = None,
) -> Config:
    """The config to train with: that of an existing run, if a command names it and no data.

    A command that names its data is complete, and the stored config plays no part in it.
    """
    tree = compose.merge_config(overrides, config_dir, config_name, frozen, launch=launch)
    data = tree.get("data")
    if isinstance(data, dict) and not any(map(data.get, _DATA_KEYS)):
        tree = _reuse(tree, overrides, config_dir, launch)
    return compose.training_config(tree)


def _reuse(
    tree: Tree, overrides: Sequence[str], config_dir: str | None, launch: Launch | None
) -> Tree:
    """The stored config of the run that `tree` names, with the overrides, or else `tree`."""
    run = _stored_run(tree, "run", "dir")
    parent = None if run else _stored_run(tree, "train", "fork_from")
    if not (run := run or parent):
        return tree
    given = {parse(text).key for text in overrides if not is_hydra_override(text)}
    if config_dir or "experiment" in given:
        raise InputError(
            f"these config files name no data. Add data.path=PATH, or go on from the config in "
            f"{run.path} with KEY=VALUE changes alone"
        )
    stored = run.config()
    train = stored.get("train") or {}
    if (train.get("stop_at") or 0) <= run.last_saved():
        train["stop_at"] = None  # The run has already stopped there.
    if parent:
        for key in _NOT_INHERITED:
            Override(key, None).apply(stored)
    tree = compose.merge_config(overrides, base=escaped_tree(stored), launch=launch)
    checkpoint_dir = (stored.get("checkpoint") or {}).get("dir")
    moved = Path(str((stored.get("run") or {}).get("dir"))).resolve() != run.path.resolve()
    if checkpoint_dir and moved and "checkpoint.dir" not in given:
        raise InputError(
            f"{run.path} has been moved or copied, and going on would prune the checkpoints in "
            f"{checkpoint_dir}; if they are this run's alone, add checkpoint.dir={checkpoint_dir}"
        )
    require_trusted({name: values for name, values in tree.items() if name not in given}, given)
    return tree


def _stored_run(tree: Tree, section: str, key: str) -> RunDir | None:
    """The run that a key of `tree` names, itself or by one of its checkpoints."""
    values = tree.get(section)
    if not isinstance(values, dict) or not values.get(key):
        return None
    run = RunDir(str(values[key]))
    if key == "fork_from" and not run.exists():
        run = RunDir.of_checkpoint(run.path)
    return run if run.has_config() else None


def require_trusted(tree: Tree, confirmed: Collection[str]) -> None:
    """Refuses values that were not stored, and `_target_`s that may be anyone's code.

    Keys that the user has `confirmed`, by giving them again, are exempt.
    """
    for key, value in _leaves(tree).items():
        if not any(f"{key}.".startswith(f"{prefix}.") for prefix in confirmed):
            _check_stored(key, value)


def _leaves(tree: Tree) -> Tree:
    leaves: Tree = {}
    for key, value in flatten(tree).items():
        if isinstance(value, list) and value:
            leaves |= _leaves({f"{key}.{i}": item for i, item in enumerate(value)})
        else:
            leaves[key] = value
    return leaves


def _check_stored(key: str, value: Any) -> None:
    """Refuses one stored value if it is redacted or is an untrusted `_target_`.

    A run directory may come from anyone, so it must not make us call just any function.
    """
    if isinstance(value, str) and REDACTED in value:
        raise InputError(f"{key} held a secret, which was not stored; add {key}=VALUE")
    if not key.endswith("._target_"):
        return
    if value == FROM_PYTHON:
        raise InputError(f"this run got its {key.partition('.')[0]} from Python; add {key}=NAME")
    if not _is_harmless(key.removesuffix("._target_"), str(value)):
        raise InputError(
            f"this run would call {value}, which is not code from the working folder; "
            f"if you trust it, add {key}={value}"
        )


def _is_harmless(section: str, target: str) -> bool:
    """Whether `target` is a torch module, optimizer or transform, or is in the working folder."""
    package = target.partition(".")[0]
    if target == MUON or re.fullmatch(
        r"(torchvision\.transforms(\.v2)?|torch\.optim)\.[A-Z]\w+", target
    ):
        return True
    local = Path(package).is_dir() or Path(f"{package}.py").is_file()
    if not local and not target.startswith("torch.nn."):
        return False

    found = locate(section, target)
    nn = sys.modules.get("torch.nn")  # Locating a module class has imported it.
    if nn and inspect.isclass(found) and issubclass(found, nn.Module):
        return True
    # By its own file, because `my_module.os.system` starts in the working folder too.
    file = getattr(inspect.getmodule(found), "__file__", None)
    path = Path(file).resolve() if file else Path("/")
    return path.is_relative_to(Path.cwd()) and "site-packages" not in path.parts
