"""Composes overrides and config files into one validated `Config`."""

import sysconfig
from collections.abc import Container, Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config import hydra_section
from trainer.config.frozen import thaw
from trainer.config.hydra_section import Launch, is_hydra_override
from trainer.config.limits import require_few_interpolations
from trainer.config.overrides import Override, parse
from trainer.config.schema import Config
from trainer.config.schema.custom import Custom
from trainer.config.secrets import remember_secrets
from trainer.config.sources import ConfigSources
from trainer.config.support import require_layout
from trainer.config.tree import (
    SECTIONS,
    C,
    Tree,
    from_tree,
    kind_name,
    part_from_tree,
    schema_of,
    with_defaults,
)
from trainer.utils.errors import InputError

OmegaConf.register_new_resolver("python_stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)


def compose(
    overrides: Sequence[str],
    config_dir: str | None = None,
    config_name: str | None = None,
    frozen: Sequence[str] = (),
) -> Config:
    """Builds the validated training config from the config files and the overrides."""
    return training_config(merge_config(overrides, config_dir, config_name, frozen))


def merge_config(
    overrides: Sequence[str],
    config_dir: str | None = None,
    config_name: str | None = None,
    frozen: Sequence[str] = (),
    strategy: str = "ddp",
    base: Tree | None = None,
    launch: Launch | None = None,
) -> Tree:
    """Merges the config files and the overrides into a tree that is not yet resolved.

    A `frozen` section replaces what the files say. So does a section of `base`, unless an override
    picks its group anew.
    """
    sources, parsed, picks = _open(overrides, config_dir, config_name, strategy)
    if frozen and picks:
        raise InputError(f"{picks[0].key} cannot be chosen anew in a frozen config; submit again")
    tree = sources.merge({o.key: o.value for o in picks}) | thaw(frozen)
    hydra = tree.pop("hydra")
    tree |= {k: v for k, v in (base or {}).items() if k not in [pick.key for pick in picks]}
    values = [o for o in parsed if o not in picks]
    for section, schemas in SECTIONS.items():
        if Custom in schemas:
            _drop_built_in_keys(section, tree, values)
    for override in values:
        override.apply(tree)
    _choose_steps_or_epochs(tree, values, resolved=bool(frozen or base))
    own = [text for text in overrides if not is_hydra_override(text)]
    return hydra_section.apply(tree, hydra, own, launch or Launch())


def _open(
    overrides: Sequence[str], config_dir: str | None, config_name: str | None, strategy: str = "ddp"
) -> tuple[ConfigSources, list[Override], list[Override]]:
    """The config files, the overrides that are not Hydra's, and those of them that pick a file."""
    for_hydra = [text for text in overrides if is_hydra_override(text)]
    sources = ConfigSources(config_dir, config_name, strategy, for_hydra)
    parsed = [parse(text) for text in overrides if text not in for_hydra]
    picks = [o for o in parsed if sources.is_group(o.key) and not isinstance(o.value, dict)]
    return sources, parsed, picks


def hydra_config(
    overrides: Sequence[str], config_dir: str | None, config_name: str | None
) -> DictConfig:
    """The config files as Hydra composes them, which is what its plugins take."""
    sources, _, picks = _open(overrides, config_dir, config_name)
    sources.merge({o.key: o.value for o in picks})
    return sources.composed


def sweep_folder(
    overrides: Sequence[str], config_dir: str | None, config_name: str | None, launch: Launch
) -> str | None:
    """The folder of a whole sweep: `hydra.sweep.dir`, or else `run.dir`, if either is set."""
    if hydra_config(overrides, config_dir, config_name).hydra.sweep._get_node("dir")._value():
        overrides = [*overrides, "run.dir=${hydra:sweep.dir}"]
    tree = with_defaults(merge_config(overrides, config_dir, config_name, launch=launch))
    return OmegaConf.select(OmegaConf.create(tree), "run.dir", throw_on_resolution_failure=False)


def _choose_steps_or_epochs(tree: Tree, overrides: list[Override], resolved: bool) -> None:
    """An override of one replaces the other. A `resolved` config has both, and epochs count."""
    train = tree.get("train")
    if not isinstance(train, dict) or not train.get("epochs") or "steps" not in train:
        return
    given = {override.key for override in overrides} & {"train.steps", "train.epochs"}
    if given == {"train.steps"}:
        train["epochs"] = None
    elif len(given) == 2 or not (given or resolved):
        raise InputError(
            f"train.steps={train['steps']} and train.epochs={train['epochs']} are both set; "
            "give one of them, or remove the other with '~train.steps' or '~train.epochs'"
        )


def training_config(tree: Tree) -> Config:
    """Resolves and validates `tree` as a training config, and registers its secrets."""
    resolved = _resolved(tree)
    remember_secrets(resolved)
    config = from_tree(resolved)
    require_layout(config)
    return config


def partial_config(tree: Tree, kind: type[C]) -> C:
    """Resolves and validates only the sections that `kind` has.

    The others are ignored, so that one folder of config files serves every command.
    """
    return part_from_tree(_resolved(tree, SECTIONS.keys() - kind.__dataclass_fields__), kind)


def _resolved(tree: Tree, ignored: Container[str] = ()) -> Any:
    require_few_interpolations(tree)
    try:
        whole = OmegaConf.create(with_defaults(tree))
        return {
            name: OmegaConf.to_container(section, resolve=True, throw_on_missing=True)
            if OmegaConf.is_config(section := whole[name])
            else section
            for name in whole
            if name not in ignored
        }
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot resolve {error.full_key}: {reason}") from None


def _drop_built_in_keys(section: str, tree: Tree, overrides: list[Override]) -> None:
    """Keeps a built-in component's keys from becoming arguments of the user's `_target_`."""
    values = tree.get(section)
    kinds = [kind_name(schema) for schema in SECTIONS[section]]
    if not isinstance(values, dict):
        return
    # The built-in schedule has no name.
    is_schedule = section == "schedule" and "_target_" not in values
    if not is_schedule and values.get("name", "") not in kinds:
        return
    if "_target_" in values:
        del values["name"]
    elif any(override.key == f"{section}._target_" for override in overrides):
        tree[section] = {}
        replaces_data = any(override.key == "data._target_" for override in overrides)
        if section == "model" and not replaces_data and "context" in values:
            data = tree["data"]
            if hasattr(schema_of("data", data), "context"):
                data.setdefault("context", values["context"])
