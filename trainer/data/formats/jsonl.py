"""JSON Lines, or one JSON array of records: plain, gzip or zstd."""

import codecs
import functools
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from trainer.config.schema.data import JsonlConfig
from trainer.data import Data, LoadContext, files, tables
from trainer.data.broken import BrokenRecord
from trainer.data.files import File
from trainer.data.streaming import Reading, head
from trainer.data.streaming.file_splits import FileSplits
from trainer.data.text.fields import LIMIT, TOO_LONG
from trainer.data.waiting import still_waiting
from trainer.utils.errors import InputError, brief

_PATTERNS = ("**/*.jsonl", "**/*.ndjson", "**/*.*json*.gz", "**/*.*json*.zst", "**/*.*json*.zstd")
_PACKED = (".gz", ".zst", ".zstd")
# What is read beyond a split at first, for the end of its last line.
_SLACK = 4096
_LONGEST_ARRAY = 1 << 30
_NOT_SPACE = re.compile(r"\S")


def load(config: JsonlConfig, load_context: LoadContext) -> Data:
    """Loads the records of the JSON Lines or JSON files that the config names."""
    # Beside JSON Lines, a .json file is more often a description of them.
    train, val = files.splits(config, load_context, _PATTERNS, otherwise=("**/*.json",))
    as_tables = functools.partial(tables.of_files, unit="line", rows=_rows)
    if not config.streaming:
        return tables.load(config, load_context, as_tables(train), as_tables(val))
    size = max(1, (config.shuffle_kib << 10) // config.lanes)

    def counts(sizes: list[int]) -> list[int]:
        pairs = zip(train, sizes, strict=True)
        return [1 if file.suffix.lower() in _PACKED else -(-its // size) for file, its in pairs]

    stream = FileSplits(train, counts, _split_rows, load_context)
    return head.load(config, load_context, stream, as_tables(val))


def _split_rows(file: File, split: int, count: int, reading: Reading) -> Iterator[tuple[str, Any]]:
    """A split has the lines that begin in its range of bytes. Any other file is its first split."""
    rows: Iterator[tuple[int, Any]] = iter(())
    unit = "line"
    if count > 1 and _is_plain(file, files.version(file)):
        start, stop = (files.size(file) * n // count for n in (split, split + 1))
        rows = _lines(file, start, stop, reading.buffer)
        unit = "byte"
    elif not split:
        rows = _rows(file, None, lambda _: still_waiting(), str, reading.buffer)
    for number, row in itertools.islice(rows, reading.skip, None):
        yield f"{file}, {unit} {number}", _parsed(row) if isinstance(row, str) else row


@functools.lru_cache(1 << 16)
def _is_plain(file: File, _version: str) -> bool:
    """Whether the file is JSON Lines in UTF-8, and so can be read from anywhere."""
    with files.open_binary(file, buffer=1) as raw:
        start = raw.read(64)
    return start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{") and b"\0" not in start


def _lines(file: File, start: int, stop: int, buffer: int) -> Iterator[tuple[int, Any]]:
    """The lines that begin at `start` to `stop`, each with its offset."""
    with files.open_binary(file, buffer=1) as raw:
        offset = raw.seek(max(0, start - 1))
        pending = b""
        # Whether what is pending is the end of a line that is not ours.
        is_tail = start > 0
        while offset + is_tail * len(pending) < stop:
            wanted = max(stop - offset - len(pending) + _SLACK, len(pending))
            block = raw.read(min(buffer, wanted))
            *lines, pending = (pending + (block or b"\n")).split(b"\n")
            for line in lines:
                for piece in line.splitlines() if offset < stop and not is_tail else ():
                    if text := piece.decode(errors="surrogateescape").lstrip("\ufeff").strip():
                        yield offset, BrokenRecord(TOO_LONG) if len(text) > LIMIT else text
                offset += len(line) + 1
                is_tail = False
            if len(pending) > 4 * LIMIT:
                if not is_tail:
                    yield offset, BrokenRecord(TOO_LONG)
                offset, pending, is_tail = offset + len(pending), b"", True


def _rows(
    file: File,
    _: object,
    on_progress: Callable[[int], None],
    parse: Callable[[str], Any] | None = None,
    buffer: int = files.BUFFER,
) -> Iterator[tuple[int, Any]]:
    number = 0
    first = True
    with files.open_text(file, buffer=buffer) as (text, raw):
        while line := text.readline(LIMIT + 1):
            number += 1
            if first and line.strip():
                if line.lstrip().startswith("[") and _is_array(file):
                    yield from _array(file, line, text, number)
                    return
                first = False
            if len(line) > LIMIT and not line.endswith("\n"):
                yield number, BrokenRecord(TOO_LONG)
                while line and not line.endswith("\n"):
                    line = text.readline(LIMIT)
                    on_progress(raw.tell())
            # Files that were joined keep their byte-order marks.
            elif line := line.lstrip("\ufeff").strip():
                yield number, (parse or _parsed)(line)
            if number % 64 == 0:
                on_progress(raw.tell())


def _is_array(file: File) -> bool:
    return ".json" in map(str.lower, file.suffixes)


def _array(file: File, start: str, rest: TextIO, line: int) -> Iterator[tuple[int, Any]]:
    """The records of an array that begins with `start`, each with the line that it begins on."""
    text = start + rest.read(_LONGEST_ARRAY + 1 - len(start))
    if len(text) > _LONGEST_ARRAY:
        raise InputError(f"{file} is a JSON array of over 1 Gi characters; save it as JSON Lines")
    decoder = json.JSONDecoder()
    done = 0
    position = text.index("[") + 1
    try:
        while (begin := _skip_space(text, position)) < len(text) and text[begin] != "]":
            record, position = decoder.raw_decode(text, begin)
            line = line + text.count("\n", done, begin)
            done = begin
            yield line, record if isinstance(record, dict) else BrokenRecord("it is no JSON object")
            position = _skip_space(text, position)
            if text.startswith(",", position):
                position += 1
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file} is not valid JSON: {brief(error)}") from None
    if text[begin:].strip() != "]":
        raise InputError(f"{file} is cut short, or holds more than one JSON array")


def _skip_space(text: str, position: int) -> int:
    found = _NOT_SPACE.search(text, position)
    return found.start() if found else len(text)


def _parsed(line: str) -> Any:
    if not line.startswith("{"):
        return BrokenRecord("it is no JSON object; JSON Lines has one on each line")
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        return BrokenRecord(f"it is not valid JSON ({error.msg}, column {error.colno})")
    except (ValueError, RecursionError):
        return BrokenRecord("it is nested too deeply, or a number in it is too long")
