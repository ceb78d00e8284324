"""Text files. Each is one document, of any length."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

from trainer.config.schema.data import TextConfig
from trainer.data import Data, LoadContext, files
from trainer.data.broken import BrokenRecord
from trainer.data.files import File
from trainer.data.text import corpus
from trainer.data.text.chunks import chunks
from trainer.data.text.documents import Document, DocumentSource, ReadContext
from trainer.utils.errors import InputError

_NO_TEXT = re.compile("[\0\ud800-\udfff]")


def load(config: TextConfig, load_context: LoadContext) -> Data:
    """Loads the text files that the config names."""

    def sources(paths: list[File]) -> list[DocumentSource]:
        return [
            DocumentSource(
                name,
                [files.stamp(file), config.encoding],
                files.size(file),
                functools.partial(_read, file, config.encoding),
            )
            for name, file in zip(files.names(paths), paths, strict=True)
        ]

    pattern = Path(config.pattern)
    is_valid = pattern.parts and all(part == "**" or "**" not in part for part in pattern.parts)
    if pattern.is_absolute() or not is_valid:
        raise InputError(f"data.pattern={config.pattern} is not a relative file pattern")
    train, val = files.splits(config, load_context, (str(pattern),))
    return corpus.load(config, load_context, sources(train), sources(val))


def _read(file: File, encoding: str, read_context: ReadContext) -> Iterator[Document]:
    yield ((chunk, True) for chunk in chunks(_blocks(file, encoding, read_context)))


def _blocks(file: File, encoding: str, read_context: ReadContext) -> Iterator[str]:
    line = 0
    last = ""
    with files.open_text(file, encoding) as (text, raw):
        while block := text.read(1 << 20):
            if ("\0" in block or not block.isascii()) and (invalid := _NO_TEXT.search(block)):
                line += 1 + block.count("\n", 0, invalid.start())
                what = (
                    f"not valid {encoding} text"
                    if invalid[0] != "\0"
                    else "a NUL byte, as if binary"
                )
                raise InputError(
                    f"{file}, line {line}: {what}; save it as UTF-8, or set data.encoding"
                )
            try:
                read_context.tokenizer.require_embeddings(block)
            except BrokenRecord as error:
                raise InputError(f"{file}: {error}") from None
            read_context.on_progress(raw.tell())
            if not last and block.isspace() and len(block) < 1 << 20:
                return
            line = line + block.count("\n")
            last = block[-1]
            yield block
    # A final newline keeps files apart, and makes a file saved without one read the same.
    if last not in ("", "\n"):
        yield "\n"
