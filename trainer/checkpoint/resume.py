"""Refuses to continue a checkpoint as a different run."""

from trainer.checkpoint.format import Manifest
from trainer.config import Config, Custom
from trainer.data import DataInfo
from trainer.errors import InputError
from trainer.settings.secrets import public_tree
from trainer.settings.tree import Tree, flatten, with_defaults

_FIXED_SECTIONS = ("model.", "data.")
_FIXED_KEYS = ("train.seed", "train.global_batch", "optimizer._target_")
# These say where built-in data lies. Its fingerprint says whether it is the same.
_LOCATION_KEYS = ("data.path", "data.pattern", "data.encoding", "data.download")
_ADVICE = "or choose a new run.dir"


def check_config(manifest: Manifest, config: Config) -> None:
    # The defaults stand in for keys that a later release has added.
    before, now = _identity(with_defaults(manifest.config)), _identity(public_tree(config))
    free = () if isinstance(config.data, Custom) else _LOCATION_KEYS
    changes = [
        f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in before | now
        if before.get(key) != now.get(key) and key not in free
    ]
    if changes:
        raise InputError(
            f"cannot resume from step {manifest.progress.step} with another model or data order: "
            f"{'; '.join(changes)}. Undo that, {_ADVICE}"
        )


def check_data(manifest: Manifest, info: DataInfo, same_samples: bool) -> None:
    if not same_samples and manifest.data.tokenizer != info.tokenizer:
        raise InputError("this data gives another vocabulary than the one that the model learnt")
    if same_samples and manifest.data.fingerprint != info.fingerprint:
        was = manifest.config["data"].get("path")
        source = f"data.path (then {was})" if was else "the data set"
        raise InputError(
            f"cannot resume from step {manifest.progress.step}: {source} no longer gives "
            f"the same samples. Restore the data, {_ADVICE}"
        )


def _identity(tree: Tree) -> Tree:
    flat = flatten(tree).items()
    return {key: value for key, value in flat if key.startswith(_FIXED_SECTIONS + _FIXED_KEYS)}
