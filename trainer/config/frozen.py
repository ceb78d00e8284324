"""Writes a resolved config as one line of YAML per section, which any launcher can pass on."""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import yaml

from trainer.config import upgrade
from trainer.config.schema.placement import PlacementConfig
from trainer.config.secrets import is_secret_variable, redact, redact_config
from trainer.config.tree import Tree, flatten, to_tree
from trainer.utils.errors import InputError

C = TypeVar("C", bound=PlacementConfig)
_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*([\w.-]+)")


def freeze(tree: Tree, resolve: Callable[[Tree], C]) -> tuple[C, dict[str, str]]:
    """Resolves `tree` for a submitted job, and returns the config and its lines by section.

    Secret variables and the path of Python's library are left for the job to resolve.
    """
    deferred: set[str] = set()

    def defer(key: str, text: str) -> str:
        names = _VARIABLE.findall(text)
        secret = names and (redact("", key) or any(map(_holds_secret, names)))
        if not secret and "${python_stdlib:" not in text:
            return text
        deferred.add(text)
        return _escaped(text)

    def escape_unless_deferred(_: str, text: str) -> str:
        text = _escaped(text)
        for expression in deferred:
            text = text.replace(_escaped(expression), expression)
        return text

    config = resolve(_map_text(tree, defer))
    resolved = to_tree(config)
    public = flatten(redact_config(resolved))
    for key, value in flatten(resolved).items():
        is_deferred = any(expression in str(value) for expression in deferred)
        if is_deferred and key.startswith(("slurm.", "k8s.")):
            raise InputError(f"{key} cannot take a secret variable; use $NAME, or k8s.secrets")
        # An annotation is named for the secret that it refers to.
        if repr(value) != repr(public[key]) and not is_deferred and ".annotations." not in key:
            raise InputError(
                f"{key} holds a secret, which would be stored with the job; "
                "keep it in a variable, and write ${oc.env:NAME} or, in a shell line, $NAME"
            )
    sections = _map_text(resolved, escape_unless_deferred).items()
    lines = {name: f"{name}: {one_line(values, bare=True)}" for name, values in sections}
    stamp = {key: f"{key}: {value}" for key, value in upgrade.stamp("frozen config").items()}
    return config, stamp | lines


def _holds_secret(variable: str) -> bool:
    """By its name, or by its value here, such as a signed URL."""
    value = os.environ.get(variable, "")
    return is_secret_variable(variable) or redact_config({"": value}) != {"": value}


def thaw(lines: Sequence[str]) -> Tree:
    """Parses the lines that `freeze` wrote back into a config tree."""
    tree: Tree = {}
    for line in lines:
        try:
            tree |= dict(yaml.safe_load(line).items())
        except (yaml.YAMLError, AttributeError):
            raise InputError("--frozen takes a section as `NAME: {KEY: VALUE}`") from None
    return upgrade.without_stamp("frozen config", tree)


def one_line(value: Any, bare: bool = False) -> str:
    """Writes `value` as one line of ASCII YAML.

    Text is quoted, unless it is simple and `bare` is set.
    """

    class Dumper(yaml.SafeDumper):
        def ignore_aliases(self, data: Any) -> bool:
            return True

    def text(dumper: Dumper, data: str) -> yaml.Node:
        simple = bare and re.fullmatch(r"[A-Za-z_/][\w./-]*", data, re.ASCII)
        return dumper.represent_scalar("tag:yaml.org,2002:str", data, None if simple else '"')

    Dumper.add_representer(str, text)
    line = yaml.dump([value], Dumper=Dumper, default_flow_style=True, width=2**30, sort_keys=False)
    return line.strip()[1:-1]


def escaped_tree(tree: Tree) -> Tree:
    """Escapes a resolved config, so that nothing in it is taken for an interpolation again."""
    return _map_text(tree, lambda _, text: _escaped(text))


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)\$\{", lambda match: 2 * match[1] + "\\${", text)


def _map_text(value: Any, change: Callable[[str, str], str], key: str = "") -> Any:
    if isinstance(value, dict):
        return {k: _map_text(v, change, str(k)) for k, v in value.items()}
    if isinstance(value, list):
        return [_map_text(item, change, key) for item in value]
    return change(key, value) if isinstance(value, str) else value
