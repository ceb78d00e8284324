"""WebDataset tar shards. They are indexed once, so that any sample can be read at once."""

import json
import os
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from trainer.config.schema.data import WebDatasetConfig
from trainer.data import Data, LoadContext, classes, files, survey
from trainer.data.broken import BrokenRecord, SkipReport
from trainer.data.files import File
from trainer.data.images import encoded
from trainer.data.images.encoded import ROW, SUFFIXES, ImageIndex
from trainer.data.remote import RemoteFile
from trainer.utils.errors import InputError

_LONGEST_LABEL = 1 << 20
# One request takes in a small label and the headers around it, with their PAX records.
_BUFFER = 4096
_MAX_CLASSES = 1 << 24


def load(config: WebDatasetConfig, load_context: LoadContext) -> Data:
    """Indexes the tar shards that the config names, through the cache, and loads their images."""
    splits = [shards for shards in files.splits(config, load_context, ("**/*.tar",)) if shards]
    indexed = [_index(config, load_context, shards) for shards in splits]
    indices = [index for index, _ in indexed]
    skip_reports = [summary for _, summaries in indexed for summary in summaries]
    keys = [[list(map(files.stamp, shards)) for shards in splits], config.label]
    labels = _number_classes(load_context, indexed)
    count = max(int(index.rows["label"].max(initial=0)) for index in indices) + 1
    data = encoded.load(config, load_context, indices, keys, len(labels) or count, skip_reports)
    data.info.labels = labels or None
    return data


def _number_classes(
    load_context: LoadContext, indexed: list[tuple[ImageIndex, list[dict[str, Any]]]]
) -> list[str]:
    """If the labels are names, replaces each shard's own numbers for them, and returns them."""
    typed = {name for _, summaries in indexed for one in summaries for name in one.get("names", ())}
    if not typed:
        return []
    # Only a Hugging Face model can be told its classes, so any other takes the spellings as given.
    declared = [] if load_context.head else [sorted(typed)]
    found = classes.resolve(load_context.known_classes, declared, typed)
    for index, summaries in indexed:
        edges = index.rows["file"].searchsorted(np.arange(1, len(summaries)))
        shards = zip(np.split(index.rows, edges), summaries, strict=True)
        for number, (rows, summary) in enumerate(shards):
            if len(rows) and not summary.get("names"):
                raise InputError(f"{index.file(number)} numbers its classes, and others name them")
            numbers = [found.numbers[name] for name in summary.get("names", ())]
            rows["label"] = np.array(numbers, np.int32)[rows["label"]]
    return found.labels


def _index(
    config: WebDatasetConfig, load_context: LoadContext, shards: list[File]
) -> tuple[ImageIndex, list[dict[str, Any]]]:
    def look(number: int) -> survey.Finding:
        skip_report = SkipReport(config.skip_broken)
        samples = list(_samples(shards[number], config.label, skip_report))
        are_names = all(isinstance(label, str) for _, label, _, _ in samples)
        names: dict[Any, int] = {}
        rows = []
        for key, label, *place in samples:
            if are_names:
                rows.append((0, names.setdefault(label, len(names)), *place))
            elif isinstance(label, int):
                rows.append((0, label, *place))
            else:
                where = f"{shards[number]}, sample {key}"
                skip_report.add(where, f"its {config.label} is a name, and others are numbers")
        return vars(skip_report) | {"names": list(names)}, np.array(rows, ROW).tobytes()

    versions = list(map(files.version, shards))
    key = ["tar", config.label, config.skip_broken]
    findings = survey.of_each(shards, look, config.cache, key, "indexing", load_context.beat)
    tables = [np.frombuffer(content, ROW).copy() for _, content in findings]
    for number, rows in enumerate(tables):
        rows["file"] = number
    load_context.versions.update({str(s): f"@{v}" for s, v in zip(shards, versions, strict=True)})
    if remote := [shard for shard in shards if isinstance(shard, RemoteFile)]:
        index = ImageIndex.of_remote(remote, np.concatenate(tables))
    else:
        paths = np.array([os.fsencode(Path(str(shard)).absolute()) for shard in shards])
        index = ImageIndex(paths, np.array(list(map(int, versions))), np.concatenate(tables))
    return index, [summary for summary, _ in findings]


def _samples(
    shard: File, label: str, skip_report: SkipReport
) -> Iterator[tuple[str, Any, int, int]]:
    """Yields each sample's key and class, and its image's offset and size in the shard."""
    try:
        with (
            files.open_binary(shard, _BUFFER) as file,
            tarfile.open(fileobj=file, mode="r:") as archive,
        ):
            members = []
            values = {}
            suffix, _, field = label.partition(":")
            for member in (m for m in archive if m.isreg() and not _is_stray(m.name)):
                members.append(member)
                # Now, while the label lies in the buffer.
                if _key_and_suffix(member)[1] == suffix.lower():
                    file.seek(member.offset_data)
                    values[member] = _label(file.read(min(member.size, _LONGEST_LABEL)), field)
            if link := next((m for m in archive if m.islnk() or m.issym()), None):
                skip_report.ignore(f"links in a shard, such as {link.name}")
            # tarfile takes a cut or a bad header between two members for the end.
            file.seek(archive.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("it lacks the mark of its end")
            for key, group in _grouped(members):
                try:
                    yield key, *_sample(values, group, label, skip_report)
                except BrokenRecord as error:
                    skip_report.add(f"{shard}, sample {key}", error)
    except tarfile.TarError as error:
        raise InputError(
            f"{shard} is cut short, damaged or compressed ({error}); shards are plain tar files"
        ) from None


def _grouped(members: list[tarfile.TarInfo]) -> list[tuple[str, dict[str, tarfile.TarInfo]]]:
    """The samples in the order of their keys, each with its members by suffix."""
    samples: dict[tuple[str, int], dict[str, tarfile.TarInfo]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for member in members:
        key, suffix = _key_and_suffix(member)
        # A key that comes again is another sample.
        samples.setdefault((key, seen[key, suffix]), {})[suffix] = member
        seen[key, suffix] += 1
    return [(key, samples[key, number]) for key, number in sorted(samples)]


def _is_stray(name: str) -> bool:
    return any(map(files.is_stray, Path(name).parts))


def _key_and_suffix(member: tarfile.TarInfo) -> tuple[str, str]:
    folder, _, name = member.name.rpartition("/")
    stem, _, suffix = name.partition(".")
    return f"{folder}/{stem}".lstrip("/"), suffix.lower()


def _sample(
    values: dict[tarfile.TarInfo, Any],
    members: dict[str, tarfile.TarInfo],
    label: str,
    skip_report: SkipReport,
) -> tuple[int | str, int, int]:
    suffix = label.partition(":")[0]
    images = [name for name in members if name.rpartition(".")[2] in SUFFIXES]
    if not images or suffix.lower() not in members:
        raise BrokenRecord(
            f"it has {', '.join(members)}, and needs an image and data.label={label}"
        )
    # Beside x.jpg, a member such as x.seg.png or x.depth.png is an annotation, and not the image.
    if len(images) > 1:
        if len(plain := [name for name in images if name in SUFFIXES]) != 1:
            raise BrokenRecord(f"it has the images {', '.join(images)}, and a sample is one")
        images = plain
    image = members[images[0]]
    for name in members.keys() - {images[0], suffix.lower()}:
        skip_report.ignore(f"the member .{name}")
    value = values[members[suffix.lower()]]
    is_name = isinstance(value, str) and value.strip()
    if not is_name and not (type(value) is int and 0 <= value < _MAX_CLASSES):
        raise BrokenRecord(f"its {label} is not a class number or name")
    return value, image.offset_data, image.size


def _label(content: bytes, field: str) -> Any:
    """A JSON value or one of its fields, or else the member's text. None if it is neither."""
    try:
        value = json.loads(content)
        return value[field] if field else value
    except json.JSONDecodeError as error:
        return None if field else error.doc
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
