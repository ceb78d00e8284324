"""JSON Lines, or one JSON array of records: plain, gzip or zstd."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from trainer.config.schema.data import JsonlConfig
from trainer.data import Data, LoadContext, files, tables
from trainer.data.broken import BrokenRecord
from trainer.data.files import File
from trainer.data.text.fields import LIMIT, TOO_LONG
from trainer.utils.errors import InputError, brief

_PATTERNS = ("**/*.jsonl", "**/*.ndjson", "**/*.*json*.gz", "**/*.*json*.zst", "**/*.*json*.zstd")
_LONGEST_ARRAY = 1 << 30
_NOT_SPACE = re.compile(r"\S")


def load(config: JsonlConfig, load_context: LoadContext) -> Data:
    """Loads the records of the JSON Lines or JSON files that the config names."""
    # Beside JSON Lines, a .json file is more often a description of them.
    splits = files.splits(config, load_context, _PATTERNS, otherwise=("**/*.json",))
    return tables.load_files(config, load_context, splits, "line", _rows)


def _rows(file: File, _: object, on_progress: Callable[[int], None]) -> Iterator[tuple[int, Any]]:
    number = 0
    first = True
    with files.open_text(file) as (text, raw):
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
                yield number, _parsed(line)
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
