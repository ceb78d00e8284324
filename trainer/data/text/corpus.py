"""Tokenises documents into the cache, and makes samples of the cached tokens."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainer.config.schema.data import DocumentsConfig
from trainer.data import Data, DataInfo, LoadContext, cache
from trainer.data.broken import SkipReport, with_skip_reports
from trainer.data.cache import Part
from trainer.data.holdout import Subset
from trainer.data.progress import ProgressBar
from trainer.data.text import sequences, tokenizers, writer
from trainer.data.text.documents import Document, DocumentSource, ReadContext
from trainer.data.text.sequences import PaddedRows, Sequences
from trainer.data.text.stream import FileArray, Stream
from trainer.data.text.tokenizers import ByteTokenizer, CharTokenizer, HFTokenizer, Tokenizer
from trainer.utils import urls
from trainer.utils.errors import InputError


def load(
    config: DocumentsConfig,
    load_context: LoadContext,
    train: list[DocumentSource],
    val: list[DocumentSource],
    kind: str = "text",
    skip_broken: bool = False,
    tokenizer: Tokenizer | None = None,
) -> Data:
    """Tokenises the documents, unless the cache has them, and packs them into samples."""
    if not load_context.context:
        raise InputError("data.context is not set; give the number of tokens in a sample")
    corpus = _Corpus(config, load_context, kind, skip_broken, train + val, tokenizer)
    parts = corpus.tokenise(train)
    val_parts = corpus.tokenise(val) if val else []
    digests = [summary["digest"] for _, summary in parts]
    if corpus.packing != "concat" or config.mask_documents:
        digests += [summary["edges"] for _, summary in parts]
    if len(digests) > 1:
        fingerprint = hashlib.sha256("".join(digests).encode()).hexdigest()
    else:
        fingerprint = digests[0]
    info = DataInfo(
        fingerprint,
        corpus.tokenizer.limit,
        shape=[load_context.context],
        tokenizer=corpus.tokenizer.state(),
        files={name: digest for _, summary in parts for name, digest in summary["files"].items()},
        has_chats=kind == "chat",
    )
    samples = corpus.samples("data.path", parts)
    val_samples = corpus.samples("data.val_path", val_parts) if val_parts else None
    data = sequences.split(config, samples, val_samples, info)
    data.notes += corpus.notes
    return with_skip_reports(data, [summary for _, summary in parts + val_parts])


def tokenizer_name(config: DocumentsConfig, load_context: LoadContext) -> str:
    """The tokenizer to use: the configured one, else the model's, else `byte`."""
    return config.tokenizer or load_context.tokenizer or "byte"


def packing_of(config: DocumentsConfig, kind: str) -> str:
    """`data.packing`, with `auto` decided by the kind of document."""
    default = "concat" if kind == "text" else "none"
    return default if config.packing == "auto" else config.packing


class _Corpus:
    """The tokenizer and the settings that both splits of one data set share."""

    def __init__(
        self,
        config: DocumentsConfig,
        load_context: LoadContext,
        kind: str,
        skip: bool,
        all_sources: list[DocumentSource],
        tokenizer: Tokenizer | None,
    ) -> None:
        self.config = config
        self.load_context = load_context
        self.kind = kind
        self.skip = skip
        self.packing = packing_of(config, kind)
        self.notes: list[str] = []
        name = tokenizer_name(config, load_context)
        if name == "char":
            self.tokenizer = self._char_tokenizer(all_sources)
        else:
            self.tokenizer = tokenizer or tokenizers.named(name, load_context)

    def _entry(self, what: str, sources: list[DocumentSource], *more: Any) -> Path:
        stamps = [[source.name, source.stamp] for source in sources]
        return cache.entry(self.config.cache, what, [stamps, self.kind, self.skip, *more])

    def _char_tokenizer(self, sources: list[DocumentSource]) -> Tokenizer:
        """Builds a tokenizer of all the characters in the documents."""
        if self.kind == "tokens":
            raise InputError("data.tokenizer=char needs text, and these records hold tokens")

        def write(_: int, __: Path, progress: ProgressBar) -> dict[str, Any]:
            found = {"\n"}
            for source in sources:
                context = ReadContext(ByteTokenizer(), SkipReport(self.skip), progress.section())
                for document in source.read(context):
                    for text, _learn in document:
                        found.update(text)
            return {"characters": "".join(sorted(found))}

        size = sum(source.size for source in sources)
        entry = self._entry("characters", sources)
        ((_, summary),) = cache.build([entry], [size], write, "reading", self.load_context.beat)
        return CharTokenizer(summary["characters"])

    def tokenise(self, sources: list[DocumentSource]) -> list[Part]:
        """Tokenises the sources into the cache, in groups, and returns one part for each group."""
        # A part is what one process does at a time, and what a kill loses.
        groups = _grouped(sources, 1 << 26 if isinstance(self.tokenizer, HFTokenizer) else 1 << 30)

        def write(number: int, folder: Path, progress: ProgressBar) -> dict[str, Any]:
            report = SkipReport(self.skip)
            digests = {source.name: xxhash.xxh3_64() for source in groups[number]}
            documents = (
                _digested(document, digests[source.name])
                for source in groups[number]
                for document in source.read(ReadContext(self.tokenizer, report, progress.section()))
            )
            return {
                "digest": writer.write(folder, documents, self.tokenizer, self.kind),
                "edges": xxhash.xxh3_64_hexdigest((folder / writer.EDGES).read_bytes()),
                "files": {name: digest.hexdigest() for name, digest in digests.items()},
            } | vars(report)

        sizes = [sum(source.size for source in group) for group in groups]
        identity = self.tokenizer.identity()
        entries = [self._entry("tokens", group, identity) for group in groups]
        return cache.build(entries, sizes, write, "tokenising", self.load_context.beat)

    def samples(self, key: str, parts: list[Part]) -> Sequences:
        """Packs the parts' tokens into samples. `key` names the split in messages."""
        filled = [(folder, summary) for folder, summary in parts if summary["bytes"][writer.TOKENS]]
        if not filled:
            first = next((summary["first"] for _, summary in parts if summary["first"]), None)
            path = urls.public(self.config.path)
            what = f"{key}={path}" if key == "data.path" else "the validation data"
            problem = f"has only broken records: {first}" if first else "is empty"
            raise InputError(f"{what} {problem}")

        def stream(name: str, dtype: str, limit: int) -> Stream:
            return Stream([FileArray.cached(part, name, dtype) for part in filled], limit)

        tokens = stream(writer.TOKENS, self.tokenizer.dtype, self.tokenizer.limit)
        mask = None if self.kind == "text" else stream(writer.MASK, "u1", 2)
        context = self.load_context.context
        documents: tuple[FileArray, ...] = ()
        if self.config.mask_documents and self.packing != "none":
            documents = tuple(FileArray.cached(part, writer.EDGES, "<i8") for part in filled)
        if self.packing == "concat":
            return Sequences(tokens, mask, context, 0, len(tokens), document_edges=documents)
        edges, cut, without_targets = self._rows(filled)
        count = sum(shard.length - 1 for shard in edges)
        if without_targets == count:
            raise InputError(
                f"nothing in {key} is left to learn within the context of {context}; "
                "raise model.context"
            )
        if cut and key == "data.path":
            also = ""
            if without_targets:
                also = f"; {without_targets:,} sample(s) then have nothing to learn"
            self.notes.append(
                f"{cut:,} record(s) exceed the context of {context} and are cut{also}"
            )
        rows = Subset.whole(count)
        return PaddedRows(
            tokens, mask, context, 0, count, document_edges=documents, edges=edges, rows=rows
        )

    def _rows(self, tokenised: list[Part]) -> tuple[tuple[FileArray, ...], int, int]:
        """Packs documents into rows, through the cache.

        It returns the rows' edges, how many records are cut, and how many rows have no target.
        """
        row_length = self.load_context.context + 1

        def write(number: int, folder: Path, progress: ProgressBar) -> dict[str, Any]:
            edges = FileArray.cached(tokenised[number], writer.EDGES, "<i8").read()
            rows = pack_whole_documents(edges, row_length) if self.packing == "whole" else edges
            rows.tofile(folder / writer.EDGES)
            starts = rows[:-1] + 1
            stops = np.minimum(rows[1:], rows[:-1] + row_length)
            if self.kind != "text":
                mask = FileArray.cached(tokenised[number], writer.MASK, bool).read()
                # Moves each start on to the first token from there that is learnt.
                answer_starts = np.flatnonzero(mask[1:] & ~mask[:-1]) + 1
                following = np.append(answer_starts, len(mask))[answer_starts.searchsorted(starts)]
                starts = np.where(mask.take(starts, mode="clip"), starts, following)
            return {
                "cut": int((np.diff(edges) > row_length).sum()),
                "idle": int((starts >= stops).sum()),
            }

        keys = ([folder.name, row_length, self.packing] for folder, _ in tokenised)
        entries = [cache.entry(self.config.cache, "rows", key) for key in keys]
        parts = cache.build(entries, [1] * len(entries), write, "packing", self.load_context.beat)
        cut = sum(summary["cut"] for _, summary in parts)
        without_targets = sum(summary["idle"] for _, summary in parts)
        row_edges = tuple(FileArray.cached(part, writer.EDGES, "<i8") for part in parts)
        return row_edges, cut, without_targets


def pack_whole_documents(edges: np.ndarray, row_length: int) -> np.ndarray:
    """The edges of rows that each take the next documents while they fit, and at least one."""
    reach = edges.searchsorted(edges + row_length, "right") - 1
    rows = [0]
    while rows[-1] < len(edges) - 1:
        rows.append(max(int(reach[rows[-1]]), rows[-1] + 1))
    return edges[rows]


def _grouped(sources: list[DocumentSource], max_size: int) -> list[list[DocumentSource]]:
    groups: list[list[DocumentSource]] = []
    size = 0
    for source in sources:
        if not groups or size + source.size > max_size:
            groups.append([])
            size = 0
        groups[-1].append(source)
        size += source.size
    return groups


def _digested(document: Document, digest: Any) -> Document:
    for content, learn in document:
        digest.update(content.encode() if isinstance(content, str) else content.data)
        yield content, learn
