"""Finds out whether tables have media at all, and what state the files that they name are in."""

import json
from pathlib import Path
from typing import Any

import xxhash

from trainer.config.schema.data import RecordsConfig
from trainer.data import LoadContext, auto_classes, cache, files, hub
from trainer.data.media import forms, items
from trainer.data.media.processor import FILES
from trainer.data.progress import ProgressBar
from trainer.data.text.documents import Table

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


def folders(config: RecordsConfig, table: Table) -> list[Path]:
    """Where a table's relative paths may begin."""
    places = [Path(config.media_root)] if config.media_root else [table.folder, Path()]
    return [place.expanduser().absolute() for place in places]


def stamps(config: RecordsConfig, load_context: LoadContext, tables: list[Table]) -> list[str]:
    """For each table, a digest that changes with any file that it names."""
    found = []
    for table, (part, _) in zip(tables, _surveyed(config, load_context, tables), strict=True):
        digest = xxhash.xxh3_128()
        places = folders(config, table)
        for name in json.loads((part / _PATHS).read_bytes()):
            load_context.beat()
            status = (file := items.locate(name, places)) and files.stat(file)
            digest.update(ascii([file, status and (status.st_size, status.st_mtime_ns)]).encode())
        found.append(digest.hexdigest())
    return found


def _surveyed(
    config: RecordsConfig, load_context: LoadContext, tables: list[Table]
) -> list[cache.Part]:
    """Reads all records, since the first with an image may come late."""

    def write(number: int, folder: Path, progress: ProgressBar) -> dict[str, Any]:
        start = progress.done
        paths: set[str | None] = set()
        for _, record in tables[number].rows(
            None, lambda done: progress.advance(start + done - progress.done)
        ):
            for given in forms.media_in(record).values() if isinstance(record, dict) else ():
                paths.update(map(items.path_in, given))
        (folder / _PATHS).write_text(json.dumps(sorted(filter(None, paths))))
        return {"has_media": bool(paths)}

    entries = [
        cache.entry(config.cache, "survey", [one.place, one.name, one.stamp]) for one in tables
    ]
    sizes = [table.size for table in tables]
    return cache.build(entries, sizes, write, "looking for media", load_context.beat)
