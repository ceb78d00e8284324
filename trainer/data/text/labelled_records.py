"""Reads records into the cache as examples with labels, and makes `Data` of those."""

import contextlib
import hashlib
import itertools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from trainer.config.schema.data import RecordsConfig
from trainer.data import Data, DataInfo, HeadFacts, LoadContext, auto_classes, cache
from trainer.data.broken import BrokenRecord, SkipReport, with_skip_reports
from trainer.data.progress import ProgressBar
from trainer.data.text import corpus, examples, tokenizers
from trainer.data.text.documents import Table
from trainer.data.text.examples import ExampleBuilder, Fields
from trainer.data.text.labelled import Example, LabelledSource, Masker, pad_token
from trainer.data.text.stream import FileArray, mapped
from trainer.utils.errors import InputError

# A part's files, with their types. `edges` has two numbers for each example and for the end:
# where its tokens begin, and where its labels do.
_FILES = {"tokens": "<i4", "token_types": "u1", "labels": "<f4", "edges": "<i8"}


@dataclass(frozen=True)
class _Cached:
    """The examples `start` to `stop` of some parts of the cache."""

    parts: list[dict[str, FileArray]]
    # For each part, the class of each of its own numbers for names.
    renumbering: list[dict[int, int]]
    has_values: bool
    # Where each part's examples begin.
    firsts: np.ndarray
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def __getitem__(self, index: int) -> Example:
        number, (begin, first_label, end, last_label) = self._locate(index)
        part = self.parts[number]
        labels: Any = np.zeros(0)
        if last_label > first_label:
            labels = np.array(mapped(part["labels"])[first_label:last_label])
        if renumbering := self.renumbering[number]:
            labels = np.array([renumbering.get(label, label) for label in labels.tolist()])
        tokens, types = (mapped(part[name])[begin:end] for name in ("tokens", "token_types"))
        return Example(tokens, types, labels if self.has_values else labels.astype(np.int64))

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.array([edges[2] - edges[0] for _, edges in map(self._locate, indices.tolist())])

    def _locate(self, index: int) -> tuple[int, np.ndarray]:
        number = int(self.firsts.searchsorted(self.start + index, "right")) - 1
        row = self.start + index - self.firsts[number]
        return number, mapped(self.parts[number]["edges"])[2 * row : 2 * row + 4]


def load(
    config: RecordsConfig,
    load_context: LoadContext,
    train: list[Table],
    val: list[Table],
    class_names: dict[str, list[str]],
) -> Data:
    """Loads the tables' records. `class_names` are those that a data set has for its fields."""
    head = load_context.head
    assert head
    fields = _detect_fields(config, head, train)
    tokenizer = _tokenizer(config, load_context, fields)
    parts = _tokenise(config, load_context, fields, tokenizer, train + val)
    summaries = [summary for _, summary in parts]
    styles = {summary["style"] for summary in summaries} - {None}
    if styles == examples.SCORES:
        styles.remove("numbers")
    if len(styles) > 1:
        raise InputError(f"the field {fields.label} holds {' and '.join(sorted(styles))}")
    style = next(iter(styles), "")
    labels = _labels(head, style, summaries, class_names.get(fields.label or ""))
    train_set = _examples(parts[: len(train)], style, labels, f"data.path={config.path}")
    own = summaries[: len(train)]
    fingerprint = hashlib.sha256(repr([s["digest"] for s in own] + [labels]).encode()).hexdigest()
    if val:
        val_set = _examples(parts[len(train) :], style, labels, "the validation data")
        fingerprint += " whole"
    else:
        cut = max(1, int(len(train_set) * (1 - config.val_fraction)))
        train_set, val_set = replace(train_set, stop=cut), replace(train_set, start=cut)
    source = LabelledSource(
        train_set,
        head.auto_class,
        load_context.context,
        pad_token(load_context, tokenizer),
        head.has_token_types and any(summary["has_types"] for summary in summaries),
        None if fields.label else Masker.of(tokenizer),
    )
    info = DataInfo(
        fingerprint,
        tokenizer.limit if tokenizer else head.vocab_size,
        len(labels) if labels else None,
        [load_context.context],
        tokenizer.state() if tokenizer else None,
        {table.name: summary["digest"] for table, summary in zip(train, own, strict=True)},
        labels=labels,
        pad_token=source.pad_token,
    )
    val_source = replace(source, examples=val_set) if len(val_set) else None
    data = Data(source, val_source, info, tokens_per_sample=source.mean_tokens())
    if cut := sum(summary["cut"] for summary in own):
        data.notes.append(f"{cut:,} text(s) exceed the context of {source.context} and are cut")
    return with_skip_reports(data, summaries)


def _detect_fields(config: RecordsConfig, head: HeadFacts, tables: list[Table]) -> Fields:
    """The fields of the first record that has all that are needed, among the first 100."""
    choices = examples.candidates(config, head.auto_class)
    found = ""
    rows = ((table, *row) for table in tables for row in table.rows(None, lambda _: None))
    for table, number, record in itertools.islice(rows, 100):
        if isinstance(record, BrokenRecord):
            continue
        has_class = isinstance(record.get("label", record.get("labels")), int | float | str)
        is_tagged = bool(config.label) or record.get("ner_tags") is not None
        if (
            (has_class or is_tagged)
            and not head.is_chosen
            and head.auto_class == auto_classes.MASKED
        ):
            raise InputError(
                f"{table.place} {number} has labels, and the model was saved to predict masked "
                f"tokens; set model.auto_class to {auto_classes.SEQUENCES}, "
                f"{auto_classes.TOKENS} or {auto_classes.MASKED}"
            )
        if fields := next((fields for fields in choices if fields.fits(record)), None):
            return fields
        found = found or f"{table.place} {number} has the fields {', '.join(list(record)[:20])}"
    if not found:
        return choices[0]
    is_seq2seq = head.auto_class == auto_classes.SEQ2SEQ
    keys = "data.prompt and data.response" if is_seq2seq else "data.text and data.label"
    raise InputError(f"{found}; for {head.auto_class}, name the right ones in {keys}")


def _tokenizer(config: RecordsConfig, load_context: LoadContext, fields: Fields) -> Any:
    """The model's tokenizer. Records that hold tokens can do without one."""
    name = corpus.tokenizer_name(config, load_context)
    if name in ("byte", "char"):
        raise InputError(f"data.tokenizer={name} is for causal models; use the model's own")
    try:
        return tokenizers.named(name, load_context)
    except InputError:
        if fields.inputs != [examples.TOKENISED] or name != load_context.tokenizer:
            raise
        return None


def _tokenise(
    config: RecordsConfig,
    load_context: LoadContext,
    fields: Fields,
    tokenizer: Any,
    tables: list[Table],
) -> list[corpus.Part]:
    """Writes one part of the cache for each table."""
    head = load_context.head
    assert head

    def write(number: int, folder: Path, progress: ProgressBar) -> dict[str, Any]:
        table = tables[number]
        build = ExampleBuilder(fields, head, tokenizer, load_context.context)
        report = SkipReport(config.skip_broken)
        digest = xxhash.xxh3_128()
        edges = np.zeros(2, np.int64)
        summary: dict[str, Any] = {"has_types": False, "largest": 0}
        start = progress.done
        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
            files["edges"].write(edges.data)
            for line, record in table.rows(
                None, lambda n: progress.advance(start + n - progress.done)
            ):
                try:
                    if isinstance(record, BrokenRecord):
                        raise record
                    example = build(record)
                except BrokenRecord as error:
                    report.add(f"{table.place} {line}", error)
                    continue
                for name in sorted(record.keys() - fields.used()):
                    report.ignore(f"the field {name}")
                edges += (len(example.tokens), len(example.labels))
                for name, values in (example._asdict() | {"edges": edges}).items():
                    files[name].write(content := values.astype(_FILES[name]).tobytes())
                    digest.update(content)
                summary["has_types"] |= bool(example.token_types.any())
                summary["largest"] = max(summary["largest"], int(example.labels.max(initial=0)))
        digest.update(repr(list(build.names)).encode())
        found = {"names": list(build.names), "style": build.style, "cut": build.cut}
        return summary | found | {"digest": digest.hexdigest()} | vars(report)

    shared = [
        fields,
        head.auto_class,
        head.vocab_size,
        tokenizer and tokenizer.identity(),
        load_context.context,
    ]
    keys = ([table.name, table.stamp, config.skip_broken, shared] for table in tables)
    entries = [cache.entry(config.cache, "examples", key) for key in keys]
    sizes = [table.size for table in tables]
    return cache.build(entries, sizes, write, "tokenising", load_context.beat)


def _labels(
    head: HeadFacts, style: str, summaries: list[dict[str, Any]], of_data_set: list[str] | None
) -> list[str] | None:
    """The names of the classes in their order. A trained classifier keeps its own if they fit."""
    if not style:
        return None
    if style == "names":
        return head.classes_for({name for summary in summaries for name in summary["names"]})
    if style == "numbers":
        count = max(2, 1 + max(summary["largest"] for summary in summaries))
        if of_data_set and count <= len(of_data_set) and not head.labels_are_fixed:
            return of_data_set
        fits = count <= len(head.labels)
    else:
        count = int(style.split()[0])
        fits = count == len(head.labels)
    return head.labels if fits else [f"LABEL_{number}" for number in range(count)]


def _examples(parts: list[corpus.Part], style: str, labels: list[str] | None, what: str) -> _Cached:
    arrays = [
        {name: FileArray.of(folder / name, dtype) for name, dtype in _FILES.items()}
        for folder, _ in parts
    ]
    firsts = np.cumsum([0, *(part["edges"].length // 2 - 1 for part in arrays)])
    if not firsts[-1]:
        first = next((summary["first"] for _, summary in parts if summary["first"]), None)
        raise InputError(f"{what} {f'has only broken records: {first}' if first else 'is empty'}")
    classes = {name: number for number, name in enumerate(labels or ())}
    renumbering = [dict(enumerate(classes[name] for name in s["names"])) for _, s in parts]
    return _Cached(arrays, renumbering, "value" in style, firsts, 0, int(firsts[-1]))
