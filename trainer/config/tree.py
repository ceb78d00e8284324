"""Converts between the typed config and the plain nested dictionaries of YAML and JSON."""

import contextlib
import dataclasses
import difflib
import math
from collections.abc import Iterator
from typing import Any, TypeVar

from trainer.config.schema import CommandConfig, Config
from trainer.config.schema.custom import Custom
from trainer.config.schema.data import DataConfig, MixtureConfig
from trainer.config.schema.fields import alternatives, checked
from trainer.config.schema.placement import PlacementConfig
from trainer.utils.errors import InputError, either, suggest

Tree = dict[str, Any]
C = TypeVar("C", bound=PlacementConfig)

PLACEMENT_SECTIONS = list(PlacementConfig.__dataclass_fields__)
COMMAND_SECTIONS = list(CommandConfig.__dataclass_fields__)
# Each section's possible schemas. Where a schema has a class-level `name`, that key picks it.
SECTIONS: dict[str, tuple[Any, ...]] = {
    field.name: alternatives(field.type)
    for field in sorted(dataclasses.fields(Config), key=lambda f: f.name in PLACEMENT_SECTIONS)
}


def declared(schema: Any) -> dict[str, dataclasses.Field[Any]]:
    """A schema's fields, by the keys that users write for them."""
    fields = [field for field in dataclasses.fields(schema) if field.metadata]
    return {"_target_" if field.name == "target" else field.name: field for field in fields}


def kind_name(schema: Any) -> str | None:
    """The name that selects `schema` in its section, such as `llama`, or None if it has none."""
    return None if "name" in declared(schema) else getattr(schema, "name", None)


def schema_of(section: str, values: Any) -> Any:
    """The schema that a section's `values` select, through `_target_` or `name`."""
    if not isinstance(values, dict):
        raise InputError(f"{section} must be a mapping of keys to values, not {values!r}")
    schemas = SECTIONS[section]
    if Custom in schemas and "_target_" in values:
        return Custom
    kinds = {name: schema for schema in schemas if (name := kind_name(schema))}
    if not kinds or "name" not in values:
        return schemas[0]
    name = str(values["name"])
    if name not in kinds:
        raise InputError(f"{section}.name={name} is not known; {suggest(name, kinds)}")
    return kinds[name]


def with_defaults(tree: Tree) -> Tree:
    """`tree` with every declared key present, so that interpolations can refer to any."""
    full = dict(tree)
    for section in SECTIONS:
        values = {} if tree.get(section) is None else tree[section]
        schema = schema_of(section, values)
        full[section] = values if schema is Custom else _section_tree(schema()) | values
    return full


def from_tree(tree: Tree) -> Config:
    """Builds and validates the `Config` of a resolved tree."""
    config = Config(**_sections(tree, list(SECTIONS)))
    if isinstance(config.data, MixtureConfig):
        for label, (source, _) in mixture_sources(config.data).items():
            with _about_source(label):
                config.check_source(source)
    return config


def mixture_sources(mixture: MixtureConfig) -> dict[str, tuple[DataConfig, float]]:
    """The config and the weight of each source of a mixture, in the order of their labels."""
    sources = {}
    for label, values in sorted(mixture.sources.items(), key=lambda item: str(item[0])):
        with _about_source(label):
            schema = schema_of("data", values)
            weight = values.get("weight", 1)
            values = {k: v for k, v in values.items() if k != "weight"}
            if type(weight) not in (int, float) or not 0 <= weight < math.inf:
                raise InputError(f"weight={weight} must be a number above 0")
            if schema is MixtureConfig or (schema is not Custom and "context" in values):
                raise InputError("a source is no mixture itself, and has the mixture's context")
            given = {k: v for k, v in vars(mixture).items() if v is not None and v is not False}
            shared = {k: v for k, v in given.items() if k in declared(schema)}
            sources[str(label)] = (section_from("data", shared | values), weight)
    if not sources:
        raise InputError("data.sources is empty; add such as data.sources.web.path=PATH")
    return sources


@contextlib.contextmanager
def _about_source(label: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"in data.sources.{label}: {error}") from None


def part_from_tree(tree: Tree, kind: type[C]) -> C:
    """Builds and validates those sections of a resolved tree that `kind` has."""
    return kind(**_sections(tree, list(kind.__dataclass_fields__)))


def _sections(tree: Tree, names: list[str]) -> dict[str, Any]:
    for section, values in tree.items():
        if section not in SECTIONS:
            key = next(iter(flatten({section: values})))
            raise InputError(f"unknown key {key}; {_hint(key)}")
    return {name: section_from(name, tree.get(name) or {}) for name in names}


def to_tree(config: PlacementConfig) -> Tree:
    """Converts a typed config to nested dictionaries, secrets included."""
    sections = vars(config)
    return {
        section: _section_tree(sections[section]) for section in SECTIONS if section in sections
    }


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Turns nested dictionaries into one with dotted keys. An empty one stays as a value."""
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def section_from(section: str, values: Tree) -> Any:
    """Builds and validates the dataclass of one section."""
    return _build(section, schema_of(section, values), values)


def _build(section: str, schema: Any, values: Tree) -> Any:
    if hasattr(schema, "entry_schema"):
        # Null takes an entry of a config file out again.
        given = {str(name): entry for name, entry in values.items() if entry is not None}
        return schema({n: _entry(f"{section}.{n}", schema.entry_schema, given[n]) for n in given})
    if schema is Custom:
        return Custom(str(values["_target_"]), {k: v for k, v in values.items() if k != "_target_"})
    fields = declared(schema)
    known = {
        fields[key].name: checked(f"{section}.{key}", value, fields[key])
        for key, value in values.items()
        if key in fields
    }
    rest = {key: value for key, value in values.items() if key not in fields}
    if "_target_" in fields:
        return schema(**known, arguments=rest)
    if kind := kind_name(schema):
        rest.pop("name", None)
    for key in map(str, rest):
        if others := [
            f"{section}={s.name}" for s in SECTIONS.get(section, ()) if key in declared(s)
        ]:
            raise InputError(
                f"{section}.{key} does not apply to {section}={kind}; "
                f"choose {either(others)}, or remove it with '~{section}.{key}'"
            )
        raise InputError(f"unknown key {section}.{key}; {_hint(f'{section}.{key}', schema)}")
    return schema(**known)


def _entry(key: str, schema: Any, values: Any) -> Any:
    """Builds one named entry of `callbacks` or `param_groups`."""
    required = "_target_" if schema is Custom else "match"
    if not isinstance(values, dict):
        raise InputError(
            f"{key} must be a mapping with a name of your own, such as {key}.{required}"
        )
    if key.count(".") > 1:
        raise InputError(f"the name of {key} has a dot; use an underscore")
    entry = _build(key, schema, values) if values.get(required) or schema is not Custom else None
    if not entry or not getattr(entry, "match", True):
        raise InputError(f"{key}.{required} is not set")
    return entry


def optimizer_from(key: str, values: Tree) -> Any:
    """Builds and validates the optimizer section that stands at `key`."""
    return _build(key, SECTIONS["optimizer"][0], values)


def _section_tree(section: Any) -> Tree:
    if hasattr(section, "entries"):
        return {name: _section_tree(entry) for name, entry in section.entries.items()}
    values = dataclasses.asdict(section)
    head = {"_target_": values.pop("target")} if "target" in values else {}
    if name := kind_name(type(section)):
        head["name"] = name
    arguments = values.pop("arguments", {})
    return head | values | arguments


def _hint(key: str, schema: Any = None) -> str:
    """Suggests a key for an unknown one: from another section (`train.lr`), or a near spelling."""
    section, _, leaf = key.rpartition(".")
    everywhere = [
        f"{name}.{key}" for name, kinds in SECTIONS.items() for s in kinds for key in declared(s)
    ]
    if section.startswith("param_groups.") and schema:
        return suggest(leaf, declared(schema), prefix=f"{section}.")
    if moved := [other for other in everywhere if other.endswith(f".{leaf}")]:
        return f"did you mean {difflib.get_close_matches(key, moved, n=1, cutoff=0)[0]}?"
    if schema:
        return suggest(leaf, declared(schema), prefix=f"{section}.")
    return suggest(key, everywhere if section else [*SECTIONS, "experiment"])
