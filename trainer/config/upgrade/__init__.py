"""Knows the version of everything that Pitstop stores, and turns older forms into today's.

It works on plain JSON, so that configs and run directories are still read without torch.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from trainer.config.schema.data import MixtureConfig
from trainer.config.upgrade import data, model
from trainer.utils.errors import InputError

# Every key is written out in a frozen config, so a release that adds one raises that version.
VERSIONS = {"run directory": 1, "checkpoint": 5, "frozen config": 4}
_Json = dict[str, Any]


def stamp(kind: str) -> _Json:
    """The field that says in which format one of `VERSIONS` is written."""
    return {"format": VERSIONS[kind]}


def without_stamp(kind: str, fields: _Json) -> _Json:
    """Returns the other fields, or refuses what a newer Pitstop has written."""
    version = fields.get("format", VERSIONS[kind])
    if version not in range(VERSIONS[kind] + 1):
        raise InputError(
            f"a newer Pitstop has written this {kind}: it has format {version}, and this one "
            f"reads up to {VERSIONS[kind]}; upgrade Pitstop"
        )
    return {key: value for key, value in fields.items() if key != "format"}


def manifest(stored: _Json) -> _Json:
    """The fields of today's `Manifest`, from those of any format. New ones have defaults."""
    fields = without_stamp("checkpoint", stored)
    if stored["format"] == VERSIONS["checkpoint"]:
        return fields
    progress = fields["progress"]
    config = fields["config"]
    fields["run_dir"] = fields.get("run_dir") or config["run"]["dir"]
    if not progress.get("mixture") and config["data"].get("name") == "mixture":
        # Formats 1 and 2 have no record of a mixture, whose weights could not change.
        weights = MixtureConfig(config["data"]["sources"]).weights
        progress["mixture"] = {
            "position": 0,
            "weights": weights,
            "given": dict.fromkeys(weights, 0),
        }
    # Formats 2 to 4 say by which rules the run reads its files. Today's are the second.
    if fields["data"].pop("reader", 1 if stored["format"] == 1 else 2) == 1:
        fields["samples_may_differ"] = True
    fields["data"] |= data.facts(fields)
    progress["choices"] = {}
    for section, choices in {"model": model.choices(fields), "data": data.choices(fields)}.items():
        _choose(config, progress["choices"], section, choices)
    return fields | {"is_upgraded": True}


def complete(manifest: Any, tensors: Iterable[str]) -> None:
    """Gives an upgraded `Manifest` the choices that only the names of its tensors show."""
    if manifest.is_upgraded:
        choices = model.choices_from_tensors(manifest, tensors)
        _choose(manifest.config, manifest.progress.choices, "model", choices)


def _choose(config: _Json, recorded: _Json, section: str, choices: _Json) -> None:
    if choices:
        recorded[section] = recorded.get(section, {}) | choices
        config[section] |= with_choices(config[section], choices)


def with_choices(section: _Json, choices: _Json) -> _Json:
    """The keys of `choices`, with the values that they take in a `section`. Its own win."""
    taken = {}
    for key, value in choices.items():
        own = section.get(key)
        if key == "sources":  # Of a mixture. A fork may have dropped or added some.
            taken[key] = {
                label: source | with_choices(source, value.get(str(label), {}))
                for label, source in (own or {}).items()
            }
        elif isinstance(value, dict):
            taken[key] = value | (own or {})
        else:
            taken[key] = own or value
    return taken


def index(stored: Any) -> _Json:
    """A checkpoint's index. That of formats 1 to 3, a row for each shard, brings its `tables`."""
    if not isinstance(stored, list):
        return stored
    ranks: dict[str, int] = {}
    groups = []
    tables = defaultdict(list)
    for key, dtype, shape, offset, size, (file, *record) in stored:
        rank = ranks.setdefault(file, len(ranks))
        groups.append([[key], dtype, shape, [[offset, size, rank]]])
        tables[rank].append([key, offset, record])
    return {"tensors": groups, "files": [[n, file] for file, n in ranks.items()], "tables": tables}
