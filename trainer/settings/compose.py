"""From overrides and config files to one checked `Config`."""

import sysconfig
from collections.abc import Sequence
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config import Config, Custom
from trainer.errors import InputError
from trainer.layout import check_model
from trainer.settings.overrides import Override, parse
from trainer.settings.sources import Sources
from trainer.settings.tree import SECTIONS, Tree, from_tree, kind_name, schema_of, with_defaults

OmegaConf.register_new_resolver("python_stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)


def compose(
    overrides: Sequence[str], config_dir: str | None = None, config_name: str | None = None
) -> Config:
    sources = Sources(config_dir, config_name)
    parsed = [parse(text) for text in overrides]
    picks = [o for o in parsed if sources.is_group(o.key) and not isinstance(o.value, dict)]
    tree = sources.merge({o.key: o.value for o in picks})
    values = [o for o in parsed if o not in picks]
    for section, schemas in SECTIONS.items():
        if Custom in schemas:
            _make_room_for_target(section, tree, values)
    for override in values:
        override.apply(tree)
    try:
        resolved: Any = OmegaConf.to_container(
            OmegaConf.create(with_defaults(tree)), resolve=True, throw_on_missing=True
        )
    except OmegaConfBaseException as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"cannot resolve {error.full_key}: {reason}") from None
    config = from_tree(resolved)
    check_model(config)
    return config


def _make_room_for_target(section: str, tree: Tree, overrides: list[Override]) -> None:
    """Keeps the keys of a built-in part from becoming arguments of the user's replacement."""
    values = tree.get(section)
    kinds = [kind_name(schema) for schema in SECTIONS[section]]
    if not isinstance(values, dict) or values.get("name", "") not in kinds:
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
