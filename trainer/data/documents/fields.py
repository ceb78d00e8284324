"""Reads the fields of one record, and makes pieces of a document of them."""

from typing import Any

from trainer.data.broken import Broken
from trainer.data.documents.chunks import SIZE, chunks

# In characters.
LIMIT = 1 << 24
TOO_LONG = "the record is longer than 16 Mi characters, the limit"

Record = dict[str, Any]


def field(record: Record, name: str, kind: type) -> Any:
    """The value of a field that has to be there, as text or as a list."""
    value = record.get(name)
    if not isinstance(value, kind):
        noun = "text" if kind is str else "a list"
        raise Broken(f"the field {name} is {'missing' if value is None else f'not {noun}'}")
    return value


def pieces(text: str, learn: bool) -> list[tuple[str, bool]]:
    """`text` in pieces that a tokenizer can work on side by side."""
    if len(text) > LIMIT:
        raise Broken(TOO_LONG)
    try:
        text.isascii() or text.encode()
    except UnicodeError:
        raise Broken("it is not valid UTF-8 text") from None
    return [(chunk, learn) for chunk in (chunks([text]) if len(text) > SIZE else [text]) if chunk]


def is_empty(value: Any) -> bool:
    """Tables fill a field that only some records have with one of these."""
    return value is None or (isinstance(value, str | list | dict) and not value)
