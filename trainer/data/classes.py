"""Gives each class its number by its name, so that the model and all splits mean the same."""

import json
import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from trainer.data import Data, History
from trainer.data.broken import first_few
from trainer.utils.errors import InputError, suggest

_SHOWN = 20
_WHOLE = re.compile(r"0|[1-9][0-9]{0,17}")


class Classes(NamedTuple):
    """The classes in the model's order, and the number of each spelling that the data uses."""

    labels: list[str]
    numbers: dict[str, int]


class _Lookup:
    """Finds a name as it is spelt, else without spaces around it, else in any letter case."""

    def __init__(self, labels: list[str]) -> None:
        self._exact = {_tidy(name): number for number, name in enumerate(labels)}
        self._exact |= {name: number for number, name in enumerate(labels)}
        self._folded: dict[str, int | None] = {}
        for number, name in enumerate(map(_folded, labels)):
            self._folded[name] = None if name in self._folded else number

    def __call__(self, names: Iterable[str]) -> dict[str, int]:
        """The numbers of those `names` that are found."""
        exact = self._exact
        found = {
            name: exact.get(name, exact.get(_tidy(name), self._folded.get(_folded(name))))
            for name in names
        }
        return {name: number for name, number in found.items() if number is not None}


def resolve(known: History, declared: list[list[str]], typed: Collection[str] = ()) -> Classes:
    """Numbers the data's classes as the model does if it knows them all, and else in their order.

    Each list in `declared` names different classes, as a split's folders or a `ClassLabel` do.
    The `typed` names are those met in records, where one class may be spelt in several ways.
    """
    theirs = known.labels or []
    names = {*chain(*declared), *typed}
    found = _Lookup(theirs)(names)
    if not declared and _are_indices(names, theirs):
        return Classes(theirs, {name: int(name) for name in names})
    lacking = names - found.keys() or _merged(declared, found)
    if not lacking:
        return Classes(theirs, found)
    if known.labels_are_fixed and theirs:
        raise InputError(
            f"the data has the class {min(lacking)}, which the model lacks; "
            f"{suggest(min(lacking), theirs)}"
        )
    labels: list[str] = []
    for group in (*declared, _sorted(typed)):
        earlier = _Lookup(labels)(group)
        labels += dict.fromkeys(_tidy(name) for name in group if name not in earlier)
    if not declared:
        _require_one_spelling(labels)
    labels = _in_their_places(labels, theirs)
    return Classes(labels, _Lookup(labels)(names))


def resolve_numbered(known: History, declared: list[list[str]]) -> Classes:
    """As `resolve`, for data that holds numbers and declares their names.

    If the model's classes are fixed and share no name with those, it has other names for the same.
    """
    theirs = known.labels or []
    if known.labels_are_fixed and not _Lookup(theirs)(chain(*declared)):
        own = resolve(History(), declared)
        if len(own.labels) <= len(theirs):
            return own._replace(labels=theirs)
    return resolve(known, declared)


def are_distinct(names: object) -> bool:
    """Whether `names` is a list of texts that tell their classes apart."""
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        return False
    return len(set(map(_tidy, names))) == len(names) > 0


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip()  # macOS stores accents apart.


def _folded(name: str) -> str:
    return _tidy(name).casefold()


def _sorted(names: Collection[str]) -> list[str]:
    are_numbers = all(_WHOLE.fullmatch(name.strip()) for name in names)
    return sorted(names, key=int) if are_numbers else sorted(names, key=_tidy)


def _are_indices(names: set[str], theirs: list[str]) -> bool:
    """Whether the names are the numbers of the model's classes, written as text."""
    if not theirs or any(map(_WHOLE.fullmatch, theirs)):
        return False
    return all(_WHOLE.fullmatch(name.strip()) and int(name) < len(theirs) for name in names)


def _merged(declared: list[list[str]], found: dict[str, int]) -> set[str]:
    """Names that are declared to be different classes, and would be one of the model's."""
    for group in declared:
        first: dict[int, str] = {}
        for name in group:
            if _tidy(other := first.setdefault(found[name], name)) != _tidy(name):
                return {name, other}
    return set()


def _require_one_spelling(labels: list[str]) -> None:
    last = {_folded(name): name for name in labels}
    if odd := next((name for name in labels if last[_folded(name)] != name), None):
        listed = ", ".join(
            f"{number}: {json.dumps(name, ensure_ascii=False)}"
            for number, name in enumerate(list(last.values())[:_SHOWN])
        )
        raise InputError(
            f"the labels {odd} and {last[_folded(odd)]} differ only in letter case, and may be one "
            f"class or two; list the classes, as in 'model.options.id2label={{{listed}"
            f"{', ...' * (len(last) > _SHOWN)}}}'. Other spellings then join those"
        )


def _in_their_places(labels: list[str], theirs: list[str]) -> list[str]:
    """A head with as many classes keeps its weights, so shared names have to keep their rows."""
    if len(labels) != len(theirs):
        return labels
    placed = {number: name for name, number in _Lookup(theirs)(labels).items()}
    taken = set(placed.values())
    others = (name for name in labels if name not in taken)
    return [placed[number] if number in placed else next(others) for number in range(len(labels))]


def count(train: np.ndarray, val: np.ndarray, classes: int) -> np.ndarray:
    """`Data.class_counts`, from the classes of the targets of each split."""
    splits = [
        np.bincount(one[one >= 0].astype(np.int64), minlength=classes) for one in (train, val)
    ]
    return np.stack([counts[:classes] for counts in splits], axis=1)


def listing(data: Data) -> list[dict[str, Any]]:
    """Each class that occurs, with its numbers of training and validation targets."""
    if (counts := data.class_counts) is None:
        return []
    labels = data.info.labels
    return [
        {"name": labels[n] if labels else str(n), "train": train, "val": val}
        for n in np.flatnonzero(counts.any(axis=1)).tolist()
        for train, val in [counts[n].tolist()]
    ]


def describe(data: Data) -> list[str]:
    """Lines for the console: the classes with their counts, and those that are never learnt."""
    if not (rows := listing(data)):
        return []
    total = data.info.classes or len(rows)
    shown = [f"{row['name']} ({row['train']:,} + {row['val']:,})" for row in rows[:_SHOWN]]
    if rest := [row["train"] for row in rows[_SHOWN:]]:
        shown.append(f"{len(rest):,} more with {min(rest):,} to {max(rest):,} for training")
    if total > len(rows):
        shown.append(f"{total - len(rows):,} that the data lacks")
    lines = [f"{total:,} classes (training + validation): {', '.join(shown)}"]
    if untrained := [row["name"] for row in rows if not row["train"]]:
        lines.append(f"only the validation data has the class {first_few(untrained)}")
    return lines
