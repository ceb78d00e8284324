"""Tokenises documents, as a rule into one part of the cache."""

import contextlib
import functools
import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from trainer.data.text.documents import Document
from trainer.data.text.tokenizers import Tokenizer, vocabulary

# A part's files: the tokens, the offsets between documents, and a 1 for each token to learn.
TOKENS = "tokens"
EDGES = "edges"
MASK = "mask"
_BATCH = 1 << 20

# The characters before, the text or tokens, whether to learn it, and whether it ends a document.
_Segment = tuple[str, Any, bool, bool]
_Encoded = tuple[list[_Segment], list[np.ndarray]]


def write(folder: Path, documents: Iterable[Document], tokenizer: Tokenizer, kind: str) -> str:
    """Writes the documents' tokens into `folder`, and returns a digest of what a model sees."""
    digest = hashlib.sha256(repr(vocabulary(tokenizer.state())).encode())
    has_mask = kind != "text"
    names = [TOKENS, EDGES, MASK] if has_mask else [TOKENS, EDGES]
    count = 0
    mask_digest = hashlib.sha256()
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        files[EDGES].write(bytes(8))  # The first edge is 0.
        for tokens, edges, mask in tokenised(documents, tokenizer, kind):
            files[TOKENS].write(tokens.data)
            files[EDGES].write((count + edges).astype("<i8").data)
            digest.update(tokens.data)
            if mask is not None:
                files[MASK].write(mask.data)
                mask_digest.update(mask.data)
            count += len(tokens)
    return digest.hexdigest() + (mask_digest.hexdigest() if has_mask else "")


def tokenised(
    documents: Iterable[Document], tokenizer: Tokenizer, kind: str
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
    """Yields runs of tokens, each with its documents' ends and a mask, unless all are learnt."""
    # A prompt and its answer get the tokens that the model will meet when they stand together.
    joined = kind in ("pairs", "chat")
    for batch, arrays in _encoded(_segments(documents, tokenizer, kind), tokenizer, joined):
        lengths = np.fromiter(map(len, arrays), np.int64)
        _, _, learn, ends = zip(*batch, strict=True)
        mask = None if kind == "text" else np.repeat(np.array(learn, np.uint8), lengths)
        yield np.concatenate(arrays), lengths.cumsum()[list(ends)], mask


def _segments(documents: Iterable[Document], tokenizer: Tokenizer, kind: str) -> Iterator[_Segment]:
    """Yields the segments of all documents, with the tokens that open and close each one."""
    # A chat's template, and whoever made the tokens, have marked the ends already.
    add_ends = kind in ("text", "pairs")
    opening = np.array(tokenizer.opening if add_ends else (), tokenizer.dtype)
    closing = np.array(tokenizer.closing if add_ends else (), tokenizer.dtype)
    for document in documents:
        before = ""
        last = None
        for content, learn in document:
            # The text may already have those tokens in it.
            if last is None and len(opening) and not tokenizer.is_opened(str(content)):
                yield "", opening, kind == "text", False
            yield before, content, learn, False
            before = content[-2:] if isinstance(content, str) else ""
            last = content
        if last is not None:
            needs_newline = add_ends and not len(closing) and not before.endswith("\n")
            end = closing[:0] if add_ends and tokenizer.is_closed(str(last)) else closing
            yield before, "\n" if needs_newline else end, True, True


def _encode_apart(batch: list[_Segment], tokenizer: Tokenizer) -> _Encoded:
    """Encodes each segment of text by itself."""
    texts = [(before, content) for before, content, _, _ in batch if isinstance(content, str)]
    encoded = iter(tokenizer.encode_all(texts))
    arrays = [next(encoded) if isinstance(content, str) else content for _, content, _, _ in batch]
    return batch, arrays


def _encode_joined(batch: list[_Segment], tokenizer: Tokenizer) -> _Encoded:
    """Encodes each run of text segments within a document as one text."""
    # Each with whether it is text, and whether it ends its document.
    runs: list[tuple[list[tuple[Any, bool]], bool, bool]] = []
    for _, content, learn, ends_document in batch:
        is_text = isinstance(content, str)
        can_extend = is_text and runs and runs[-1][1:] == (True, False)
        run = runs.pop()[0] if can_extend else []
        run.append((content, learn))
        runs.append((run, is_text, ends_document))
    encoded = iter(tokenizer.encode_joined([run for run, is_text, _ in runs if is_text]))
    segments: list[_Segment] = []
    for run, is_text, ends_document in runs:
        parts = next(encoded) if is_text else run
        for number, (tokens, learn) in enumerate(parts, start=1):
            segments.append(("", tokens, learn, ends_document and number == len(parts)))
    return segments, [tokens for _, tokens, _, _ in segments]


def _encoded(
    segments: Iterator[_Segment], tokenizer: Tokenizer, joined: bool
) -> Iterator[_Encoded]:
    """Encodes the segments in batches, and yields those in order.

    Two batches run at a time, so that the tokenizer's threads never wait for Python.
    """
    encode = functools.partial(_encode_joined if joined else _encode_apart, tokenizer=tokenizer)
    with ThreadPoolExecutor(2) as pool:
        running: deque[Future[Any]] = deque()
        batch = []
        size = 0
        for segment in segments:
            batch.append(segment)
            _, content, _, ends_document = segment
            size += len(content)
            if size >= _BATCH and (ends_document or not joined):
                running.append(pool.submit(encode, batch))
                batch = []
                size = 0
                if len(running) > 2:
                    yield running.popleft().result()
        if batch:
            running.append(pool.submit(encode, batch))
        yield from (future.result() for future in running)
