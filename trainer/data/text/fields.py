"""Reads the fields of one record, and cuts their text into a document's segments."""

import ast
import contextlib
import json
import warnings
from typing import Any

from trainer.data.broken import BrokenRecord
from trainer.data.text.chunks import SIZE, chunks

# The longest record, in characters.
LIMIT = 1 << 24
TOO_LONG = "the record is longer than 16 Mi characters, the limit"

Record = dict[str, Any]


class Cells(dict[str, Any]):
    """A record from a file that has no types, such as CSV. Its fields are all text."""


def typed(record: Record, name: str) -> Any:
    """The value of a field that is not meant as text. A cell spells it in JSON or Python."""
    value = record.get(name)
    if not (isinstance(record, Cells) and isinstance(value, str)):
        return value
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value)
    errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with contextlib.suppress(*errors), warnings.catch_warnings(action="ignore"):
        # NumPy writes ['a' 'b'], which Python would read as ['ab'].
        if repr(literal := ast.literal_eval(value)).replace(" ", "") == value.replace(" ", ""):
            return literal
    return value


def field(record: Record, name: str, kind: type) -> Any:
    """The value of a field that has to be there, as text or as a list."""
    value = record.get(name) if kind is str else typed(record, name)
    if not isinstance(value, kind):
        noun = "text" if kind is str else "a list"
        problem = "missing" if value is None else f"not {noun}"
        raise BrokenRecord(f"the field {name} is {problem}")
    return value


def segments(text: str, learn: bool) -> list[tuple[str, bool]]:
    """Cuts `text` into segments that can be tokenised in parallel, each paired with `learn`."""
    if len(text) > LIMIT:
        raise BrokenRecord(TOO_LONG)
    try:
        if not text.isascii():
            text.encode()  # Raises on the surrogates that stand for invalid bytes.
    except UnicodeError:
        raise BrokenRecord("it is not valid UTF-8 text") from None
    return [(chunk, learn) for chunk in (chunks([text]) if len(text) > SIZE else [text]) if chunk]


def is_empty(value: Any) -> bool:
    """Whether `value` is null or empty, which is how tables fill a field that a record lacks."""
    return value is None or (isinstance(value, str | list | dict) and not value)
