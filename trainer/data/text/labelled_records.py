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
from trainer.data import (
    IGNORE,
    Data,
    DataInfo,
    HeadFacts,
    LoadContext,
    auto_classes,
    cache,
    classes,
    holdout,
)
from trainer.data.broken import BrokenRecord, SkipReport, with_skip_reports
from trainer.data.progress import ProgressBar
from trainer.data.text import corpus, examples, tokenizers
from trainer.data.text.documents import Table
from trainer.data.text.examples import ExampleBuilder, Fields
from trainer.data.text.labelled import Example, LabelledSource, Masker, pad_token
from trainer.data.text.stream import FileArray
from trainer.utils import urls
from trainer.utils.errors import InputError

# A part's files, with their types. `edges` has two numbers for each example and for the end:
# where its tokens begin, and where its labels do.
_FILES = {"tokens": "<i4", "token_types": "u1", "labels": "<f4", "edges": "<i8"}


@dataclass(frozen=True)
class _Cached:
    """Some of the examples in some parts of the cache."""

    parts: list[dict[str, FileArray]]
    # For each part, the class of each of its own numbers, unless they are the same.
    renumbering: list[np.ndarray | None]
    has_values: bool
    # Where each part's examples begin.
    firsts: np.ndarray
    rows: holdout.Subset

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        number, (begin, first_label, end, last_label) = self._locate(index)
        part = self.parts[number]
        labels: Any = np.zeros(0)
        if last_label > first_label:
            labels = self._labels(number, first_label, last_label)
        tokens, types = (part[name].read(begin, end) for name in ("tokens", "token_types"))
        return Example(tokens, types, labels if self.has_values else labels.astype(np.int64))

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.array([edges[2] - edges[0] for _, edges in map(self._locate, indices.tolist())])

    def _locate(self, index: int) -> tuple[int, np.ndarray]:
        row = self.rows[index]
        number = int(self.firsts.searchsorted(row, "right")) - 1
        row = row - self.firsts[number]
        return number, self.parts[number]["edges"].read(2 * row, 2 * row + 4)

    def _labels(self, number: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        labels = self.parts[number]["labels"].read(start, stop).copy()
        if (renumbering := self.renumbering[number]) is not None:
            labels[labels >= 0] = renumbering[labels[labels >= 0].astype(np.int64)]
        return labels

    def targets(self) -> tuple[np.ndarray, np.ndarray]:
        """The class of each target in all examples of the parts, and the number of its example."""
        filled = [number for number, part in enumerate(self.parts) if part["labels"].length]
        labels = np.concatenate([self._labels(number) for number in filled])
        sizes = np.concatenate([np.diff(self.parts[n]["edges"].read()[1::2]) for n in filled])
        owners = np.repeat(np.arange(len(sizes)), sizes)
        if self.has_values:  # Independent labels, of which a record has those that are 1.
            labels = np.where(labels == 1, np.arange(len(labels)) % sizes[0], IGNORE)
        return labels[labels >= 0].astype(np.int64), owners[labels >= 0]


def load(
    config: RecordsConfig, load_context: LoadContext, train: list[Table], val: list[Table]
) -> Data:
    """Loads the tables' records."""
    head = load_context.head
    assert head
    fields = _detect_fields(config, head, train)
    tokenizer = _tokenizer(config, load_context, fields)
    parts = _tokenise(config, load_context, fields, tokenizer, train + val)
    summaries = [summary for _, summary in parts]
    if _are_scores(head, fields, summaries):
        as_scores = replace(load_context, head=replace(head, takes_scores=True))
        return load(config, as_scores, train, val)
    ignored = getattr(config, "ignore_class_names", False)
    declared = [[] if ignored else t.class_names.get(fields.label or "", []) for t in train + val]
    style, labels, renumbering = _labels(load_context, fields, summaries, declared)
    cut = len(train)
    own = summaries[:cut]
    digests = [summary["digest"] for summary in own] + [labels]
    for names, numbers in zip(declared, renumbering[:cut], strict=False):
        if names and numbers is not None:  # A table's digest has only the names in its records.
            digests.append(numbers.tolist())
    fingerprint = hashlib.sha256(repr(digests).encode()).hexdigest()
    train_set = _examples(
        parts[:cut], style, renumbering[:cut], f"data.path={urls.public(config.path)}"
    )
    has_classes = bool(labels) and style != "1 value(s)"
    targets, owners = train_set.targets() if has_classes else (np.zeros(0, np.int64),) * 2
    if val:
        val_set = _examples(parts[cut:], style, renumbering[cut:], "the validation data")
        val_targets = val_set.targets()[0] if has_classes else targets
        fingerprint += " whole"
    else:
        trained, held = holdout.divide(
            len(train_set),
            config.val_fraction,
            config.val_from,
            targets if np.array_equal(owners, np.arange(len(train_set))) else None,
            owners[np.unique(targets, return_index=True)[1]] if has_classes else None,
        )
        train_set, val_set = replace(train_set, rows=trained), replace(train_set, rows=held)
        is_held = np.isin(owners, held.numbers())
        targets, val_targets = targets[~is_held], targets[is_held]
        fingerprint += held.mark()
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
    if labels and len(targets):
        data.class_counts = classes.count(targets, val_targets, len(labels))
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
) -> list[cache.Part]:
    """Writes one part of the cache for each table."""
    head = load_context.head
    assert head

    def write(number: int, folder: Path, progress: ProgressBar) -> dict[str, Any]:
        report = SkipReport(config.skip_broken)
        build = ExampleBuilder(fields, head, tokenizer, load_context.context, report)
        digest = xxhash.xxh3_128()
        edges = np.zeros(2, np.int64)
        summary: dict[str, Any] = {"has_types": False, "largest": 0}
        with contextlib.ExitStack() as stack:
            files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
            files["edges"].write(edges.data)
            for _, example in tables[number].convert(build, report, progress.section()):
                edges += (len(example.tokens), len(example.labels))
                for name, values in (example._asdict() | {"edges": edges}).items():
                    files[name].write(content := values.astype(_FILES[name]).tobytes())
                    digest.update(content)
                summary["has_types"] |= bool(example.token_types.any())
                summary["largest"] = max(summary["largest"], int(example.labels.max(initial=0)))
        digest.update(repr(list(build.names)).encode())
        found = {"names": list(build.names), "style": build.style, "cut": build.cut}
        found["from_cells"] = build.from_cells
        return summary | found | {"digest": digest.hexdigest()} | vars(report)

    shared = [
        fields,
        head.auto_class,
        head.vocab_size,
        tokenizer and tokenizer.identity(),
        load_context.context,
        head.takes_scores,
        [name for name in head.labels if not name.strip()],
    ]
    keys = ([table.name, table.stamp, config.skip_broken, shared] for table in tables)
    entries = [cache.entry(config.cache, "examples", key) for key in keys]
    sizes = [table.size for table in tables]
    return cache.build(entries, sizes, write, "tokenising", load_context.beat)


def _are_scores(head: HeadFacts, fields: Fields, summaries: list[dict[str, Any]]) -> bool:
    """Whether labels that were read from cells as names are fractions, and meant as numbers."""
    names = {name.strip() for one in summaries if one["from_cells"] for name in one["names"]}
    if names <= set(head.labels) or not all(map(examples.NUMBER.fullmatch, names)):
        return False
    fractions = sorted(name for name in names if not float(name).is_integer())
    if head.takes_scores is None or not fractions:
        return bool(fractions)
    if len(set(map(float, names))) < len(names):  # Such as 1.1 and 1.10.
        return False
    raise InputError(
        f"the field {fields.label} has numbers such as {fractions[0]}, which may be scores or the "
        "names of classes; set task._target_=torch.nn.MSELoss for scores, or list the classes in "
        "model.options.id2label"
    )


def _labels(
    load_context: LoadContext,
    fields: Fields,
    summaries: list[dict[str, Any]],
    declared: list[list[str]],
) -> tuple[str, list[str] | None, list[np.ndarray | None]]:
    """The labels' style, the names of the classes in their order, and each part's renumbering.

    `declared` has each table's names for its numbers, if it has any.
    """
    known = load_context.known_classes
    theirs = known.labels or []
    styles = {summary["style"] for summary in summaries} - {None}
    # A table of bare numbers takes the names that another declares.
    declared = [names or next(filter(None, declared), []) for names in declared]
    spelt = [
        summary["names"] or (names if summary["largest"] < len(names) else None)
        for summary, names in zip(summaries, declared, strict=True)
    ]
    if styles == {"names"} or (styles and styles <= {"names", "numbers"} and all(spelt)):
        typed = {name for summary in summaries for name in summary["names"]}
        groups = list(map(list, dict.fromkeys(map(tuple, filter(None, declared)))))
        found = (
            classes.resolve(known, groups, typed)
            if typed
            else classes.resolve_numbered(known, groups)
        )
        numbers = [[found.numbers[name] for name in names or ()] for names in spelt]
        moved = [None if one == list(range(len(one))) else np.array(one) for one in numbers]
        if len(found.labels) == 1 and found.labels != theirs:
            raise InputError(
                f"the field {fields.label} is {found.labels[0]} in every record, so there is "
                "nothing to tell apart; add the other classes, or name the field in data.label"
            )
        return "names", found.labels, moved
    if styles == examples.SCORES:
        styles.remove("numbers")
    if len(styles) > 1:
        raise InputError(f"the field {fields.label} holds {' and '.join(sorted(styles))}")
    unchanged: list[np.ndarray | None] = [None] * len(summaries)
    if not (style := next(iter(styles), "")):
        return style, None, unchanged
    if style == "numbers":
        count = max(2, 1 + max(summary["largest"] for summary in summaries))
        fits = count <= len(theirs)
    else:
        count = int(style.split()[0])
        fits = count == len(theirs)
    return style, theirs if fits else [f"LABEL_{number}" for number in range(count)], unchanged


def _examples(
    parts: list[cache.Part], style: str, renumbering: list[np.ndarray | None], what: str
) -> _Cached:
    arrays = [
        {name: FileArray.cached(part, name, dtype) for name, dtype in _FILES.items()}
        for part in parts
    ]
    firsts = np.cumsum([0, *(part["edges"].length // 2 - 1 for part in arrays)])
    if not firsts[-1]:
        first = next((summary["first"] for _, summary in parts if summary["first"]), None)
        raise InputError(f"{what} {f'has only broken records: {first}' if first else 'is empty'}")
    rows = holdout.Subset.whole(int(firsts[-1]))
    return _Cached(arrays, renumbering, "value" in style, firsts, rows)
