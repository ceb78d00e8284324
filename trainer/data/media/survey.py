"""Finds out whether tables have media at all, and what state the files that they name are in."""

import json
from pathlib import Path
from typing import Any

import xxhash

from trainer.config.schema.data import RecordsConfig
from trainer.data import LoadContext, auto_classes, cache, files, hub
from trainer.data.files import File
from trainer.data.media import forms, items
from trainer.data.media.processor import FILES
from trainer.data.progress import ProgressBar
from trainer.data.remote import RemoteFile, listing
from trainer.data.text.documents import Table
from trainer.utils import urls

_PATHS = "paths.json"


def has_media(config: RecordsConfig, load_context: LoadContext, tables: list[Table]) -> bool:
    """Whether the records are for the model's processor, and not only for its tokenizer."""
    if head := load_context.head:
        return head.auto_class == auto_classes.SPEECH
    if not (model := load_context.tokenizer) or config.records in ("text", "tokens"):
        return False
    folder = hub.folder("model.path", model, load_context.revision, hub.DESCRIPTIONS)
    if not any((folder / name).is_file() for name in FILES):
        return False
    return any(summary["has_media"] for _, summary in _surveyed(config, load_context, tables))


def located(
    config: RecordsConfig, load_context: LoadContext, tables: list[Table]
) -> list[tuple[items.Places, str]]:
    """For each table, where its media lie, and a digest that changes with any of them."""
    found = []
    for table, (part, _) in zip(tables, _surveyed(config, load_context, tables), strict=True):
        digest = xxhash.xxh3_128()
        names = json.loads((part / _PATHS).read_bytes())
        places = _places(config, table, names)
        for name in names:
            load_context.beat()
            file = places.locate(name)
            digest.update(ascii([file, file and (files.size(file), files.version(file))]).encode())
        found.append((places, digest.hexdigest()))
    return found


def _places(config: RecordsConfig, table: Table, names: list[str]) -> items.Places:
    folders: list[File] = [table.folder, Path()]
    if root := config.media_root:
        is_url = urls.protocol_of(root)
        folders = [
            listing.at("data.media_root", root, config) if is_url else Path(urls.as_path(root))
        ]
    folders = [one.expanduser().absolute() if isinstance(one, Path) else one for one in folders]
    if not isinstance(first := folders[0], RemoteFile):
        return items.Places(folders, {})
    relative = [name for name in names if not name.startswith(("/", "~")) and "://" not in name]
    objects = listing.described([first / name for name in relative], listing.lookup)
    return items.Places(folders, {n: one for n, one in zip(relative, objects, strict=True) if one})


def _surveyed(
    config: RecordsConfig, load_context: LoadContext, tables: list[Table]
) -> list[cache.Part]:
    """Reads all records, since the first with an image may come late."""

    def write(number: int, folder: Path, progress: ProgressBar) -> dict[str, Any]:
        paths: set[str | None] = set()
        for _, record in tables[number].rows(None, progress.section()):
            for given in forms.media_in(record).values() if isinstance(record, dict) else ():
                paths.update(map(items.path_in, given))
        (folder / _PATHS).write_text(json.dumps(sorted(filter(None, paths))))
        return {"has_media": bool(paths)}

    entries = [
        cache.entry(config.cache, "survey", [one.place, one.name, one.stamp]) for one in tables
    ]
    sizes = [table.size for table in tables]
    return cache.build(entries, sizes, write, "looking for media", load_context.beat)
