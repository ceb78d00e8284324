"""Finds the checkpoint to resume from, and refuses to resume it with another model or data."""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from trainer.checkpoint.format import BASE, Damaged, Manifest, Progress
from trainer.checkpoint.reading import Checkpoint
from trainer.checkpoint.saved import SavedState
from trainer.checkpoint.store import CheckpointStore, folder_name
from trainer.config import upgrade
from trainer.config.schema import Config
from trainer.config.schema.data import MixtureConfig
from trainer.config.schema.model import HFModelConfig, ModelConfig
from trainer.config.schema.training import MUON
from trainer.config.secrets import public_tree, redact_config
from trainer.config.tree import Tree, flatten, with_defaults
from trainer.data import DataInfo
from trainer.data.text.tokenizers import vocabulary
from trainer.distributed.world import World
from trainer.models.hf.weights import weights_folder
from trainer.utils.errors import InputError, Unavailable, using_storage

_FIXED_SECTIONS = ("model.", "data.")
_FIXED_KEYS = ("train.seed", "train.global_batch", "optimizer._target_")
# These say where and how built-in data is read. Its fingerprint says whether it is the same.
_LOCATION_KEYS = re.compile(
    r"data\.(sources\.[^.]+\.)?"
    r"(path|val_path|media_root|pattern|encoding|download|cache|skip_broken"
    r"|retry_seconds|node_cache|node_cache_gib)"
)
_BASE_KEYS = re.compile(r"model\.(path|revision)|data\.tokenizer")
_PAST_STAGES = "the part of train.stages that has begun"
_ADVICE = "or choose a new run.dir"


class CheckpointFinder:
    """Finds the newest checkpoint that no rank finds damaged. All ranks use it together."""

    def __init__(self, store: CheckpointStore, world: World) -> None:
        self.store = store
        self.world = world
        with using_storage(store.url):
            found = (store.steps(), store.has_damaged()) if world.rank == 0 else ([], False)
        self.steps, self._has_damaged = world.broadcast_object(found)
        # What is wrong with each damaged checkpoint, by step.
        self.rejected: dict[int, str] = {}
        self._open: Checkpoint | None = None

    def newest(self) -> Checkpoint | None:
        """Opens the newest checkpoint with a sound manifest and index; None means a new run.

        Damage to its tensors shows only once they are read.
        """
        while self.steps and not self._open:
            try:
                with using_storage(self.store.url):
                    name = folder_name(self.steps[-1])
                    self._open = Checkpoint(self.store.storage, name, self.world)
            except Damaged as damage:
                self.rejected[self.steps.pop()] = str(damage)
        if not self._open and (self.rejected or self._has_damaged):
            reason = next(iter(self.rejected.values()), "all have been set aside as damaged")
            raise InputError(
                f"no checkpoint in {self.store.url} is sound: {reason}. "
                "Restore one, or choose a new run.dir to start again"
            )
        return self._open

    def load(self, load: Callable[[Checkpoint], None]) -> None:
        """Calls `load` with the newest checkpoint, and with older ones while it finds damage."""
        while checkpoint := self.newest():
            try:
                with using_storage(self.store.url):
                    return load(checkpoint)
            except Damaged as damage:
                self.rejected[self.steps.pop()] = str(damage)
                self._open = None


def with_choices(config: Config, progress: Progress) -> Config:
    """The config with the keys that this run, or an upgrade of it, has chosen."""
    for name, choices in progress.choices.items():
        section = getattr(config, name)
        changes: Tree = {}
        if choices.get("_target_", "") == getattr(section, "target", None):
            keys = {key: value for key, value in choices.items() if key != "_target_"}
            changes["arguments"] = section.arguments | upgrade.with_choices(section.arguments, keys)
        elif choices.keys() <= vars(section).keys():  # `check_config` refuses another kind.
            changes = upgrade.with_choices(vars(section), choices)
        config = replace(config, **{name: replace(section, **changes)})
    return config


def check_config(manifest: Manifest, config: Config, fork: bool = False) -> None:
    """Refuses a config that changes the model, the data order or an optimizer's class.

    A `fork` may change the batch size and the mixture.
    """
    if "train" not in manifest.config:
        raise InputError(
            f"the run in {manifest.run_dir} is a script's, which only pitstop exec can go on with"
        )
    # The defaults stand in for keys that a later release has added.
    # It is redacted again because a later release may take more keys for secrets.
    trees = (redact_config(with_defaults(manifest.config)), public_tree(config))
    before, now = (_identity(tree, manifest.progress.step) for tree in trees)
    if fork:
        before, now = _without_mixture_changes(before, now)
    # A key of the user's own data set may mean anything. But a stream may need `skip_broken`.
    may_change = {
        key
        for key in now
        if _LOCATION_KEYS.fullmatch(key) and f"{key.rpartition('.')[0]}._target_" not in now
    } | {key for key in before | now if key.startswith("data.") and key.endswith(".skip_broken")}
    if BASE in manifest.values:  # Its digest, and the data's, say whether the model is the same.
        may_change |= {key for key in now if _BASE_KEYS.fullmatch(key)}
    changes = [
        f"{key} was {before.get(key, 'unset')} and is now {now.get(key, 'unset')}"
        for key in before | now
        if before.get(key) != now.get(key) and key not in may_change
    ]
    if changes:
        raise InputError(
            f"cannot {'fork' if fork else 'resume'} from step {manifest.progress.step} with "
            f"another model or data order: {'; '.join(changes)}. Undo that, "
            f"{'or take only the weights with train.init_from' if fork else _ADVICE}"
        )


def require_base_files(saved: SavedState, model: ModelConfig) -> None:
    """Refuses a state that holds only LoRA adapters, if the model under them is not to be had."""
    if BASE in saved.values and isinstance(model, HFModelConfig):
        with looking_for_base(saved):
            weights_folder(model)


@contextlib.contextmanager
def looking_for_base(saved: SavedState | None) -> Iterator[None]:
    """Adds to an error about the model's files that `saved` cannot do without them, if so."""
    try:
        yield
    except Unavailable as error:
        if not saved or BASE not in saved.values:
            raise
        raise Unavailable(
            f"{saved.name} holds only LoRA adapters, and needs the model that they were trained "
            f"on: {error}. Put it back, or give its new place in model.path"
        ) from None


def check_vocabulary(manifest: Manifest, info: DataInfo) -> None:
    """Refuses data whose vocabulary is not the one that the checkpoint was trained on."""
    before = vocabulary(manifest.data.tokenizer)
    now = vocabulary(info.tokenizer)
    # Token files need not name their tokenizer.
    if before != now and ((before and now) or manifest.data.vocab_size != info.vocab_size):
        raise InputError("this data gives another vocabulary than the one that the model learnt")


def check_samples(
    step: int, fingerprint: str, info: DataInfo, files: dict[str, str] | None = None
) -> None:
    """Refuses data whose fingerprint is not the saved one, and names the files that differ."""
    if fingerprint == info.fingerprint:
        return
    raise InputError(
        f"cannot resume from step {step}: the data ({changed_files(files, info.files)}) no longer "
        f"gives the same samples. Restore it, {_ADVICE}"
    )


def check_saved_samples(manifest: Manifest, info: DataInfo) -> list[str]:
    """Refuses data that is not the checkpoint's, as far as that can be told, or returns notes."""
    data = manifest.data
    if manifest.samples_may_differ and data.fingerprint != info.fingerprint:
        check_vocabulary(manifest, info)
        return [
            "this run's files now give other samples than an earlier Pitstop made of them; it "
            "goes on at the same position in the new ones, so it may repeat or skip some"
        ]
    check_samples(manifest.progress.step, data.fingerprint, info, data.files)
    return _touched_files(data, info)


def changed_files(old: dict[str, str] | None, new: dict[str, str]) -> str:
    """Names the first few files that differ between two sets of digests, as far as those tell."""
    before = _without_times(old)
    now = _without_times(new)
    changes = []
    if before and now:
        for name in before | now:
            if name not in now:
                changes.append(f"{name} is gone")
            elif name not in before:
                changes.append(f"{name} is new")
            elif before[name] != now[name]:
                changes.append(f"{name} has changed")
    return ", ".join(changes[:3]) or "data.path, or your data set"


def _without_times(files: dict[str, str] | None) -> dict[str, str]:
    """Strips the modification time, which follows an `@`, from each file's digest."""
    return {name: digest.partition("@")[0] for name, digest in (files or {}).items()}


def _touched_files(before: DataInfo, now: DataInfo) -> list[str]:
    """Returns a note about large files whose modification time has changed, if there are any.

    A copy has a new time too, so this is no reason to refuse.
    """
    names = [
        name
        for name, digest in now.files.items()
        if "@" in digest and digest != before.files.get(name, digest)
    ]
    if not names:
        return []
    more = f" and {len(names) - 1} more" if len(names) > 1 else ""
    return [
        f"{names[0]}{more}: copied or changed since the checkpoint. Sizes and what was sampled are "
        "the same; the rest is too large to compare"
    ]


def repeated_batches(parent: Manifest, config: Config, info: DataInfo) -> list[str]:
    """Returns a note if a run that starts from `parent`'s weights will repeat its batches."""
    same_seed = parent.config["train"]["seed"] == config.train.seed
    if not same_seed or parent.data.fingerprint != info.fingerprint:
        return []
    return [
        "train.init_from's run had this data and this train.seed, so its batches come again in "
        "the same order; another train.seed gives a new order"
    ]


def check_fork_samples(parent: Manifest, config: Config, info: DataInfo) -> list[str]:
    """Refuses data that is not the parent's. A mixture may have gained or lost sources."""
    before = {str(label) for label in parent.config["data"].get("sources") or ()}
    now = set(config.data.weights) if isinstance(config.data, MixtureConfig) else before
    if before == now or parent.samples_may_differ:
        return check_saved_samples(parent, info)
    check_vocabulary(parent, info)
    for label in before & now:
        old, new = (
            {k: v.partition("@")[0] for k, v in files.items() if k.startswith(f"{label}: ")}
            for files in (parent.data.files, info.files)
        )
        if old and new and sorted(old.values()) != sorted(new.values()):
            raise InputError(
                f"cannot fork from step {parent.progress.step}: data.sources.{label} no longer "
                "gives the same samples. Restore it, or give it a new label"
            )
    return []


def _identity(tree: Tree, step: int) -> Tree:
    """Returns the config keys, with their values, that a run at `step` may not change."""
    flat = flatten(tree).items()
    fixed = {key: value for key, value in flat if key.startswith(_FIXED_SECTIONS + _FIXED_KEYS)}
    fixed[_PAST_STAGES] = [stage for stage in tree["train"]["stages"] if stage["step"] <= step]
    if tree["optimizer"].get("_target_") == MUON:  # They decide which state a parameter has.
        fixed["train.blocks"] = tree["train"]["blocks"]
    for name, group in tree["param_groups"].items():
        if group.get("optimizer"):  # The checkpoint has that optimizer's state.
            fixed[f"param_groups.{name}.match"] = group["match"]
            fixed[f"param_groups.{name}.optimizer._target_"] = group["optimizer"].get("_target_")
    return fixed


def _without_mixture_changes(before: Tree, now: Tree) -> tuple[Tree, Tree]:
    """Both identities without the batch size, the weights, and sources that only one has."""

    def label(key: str) -> str | None:
        return key.split(".")[2] if key.startswith("data.sources.") else None

    shared = set(map(label, before)) & set(map(label, now))
    free = {"train.global_batch", _PAST_STAGES, *(f"data.sources.{one}.weight" for one in shared)}
    before, now = (
        {key: value for key, value in tree.items() if label(key) in shared and key not in free}
        for tree in (before, now)
    )
    return before, now
