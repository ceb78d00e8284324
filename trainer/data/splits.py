"""Tells from their names which files or folders are for training, validation and testing."""

import re
from collections.abc import Iterable

# In the order in which they are preferred.
WORDS = {
    "train": ("train", "training"),
    "val": ("validation", "val", "valid", "eval", "dev", "evaluation"),
    "test": ("test", "testing"),
}
_SPLITS = {word: split for split, words in WORDS.items() for word in words}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def by_name(names: list[str], patterns: dict[str, str]) -> dict[str, list[str]]:
    """The relative paths that are named for each split. `patterns` is `data.split_names`.

    `val` falls back on the test split. A word such as "test" in a name means nothing by itself: it
    counts beside a name for training, or if it stands alone as in `wiki.test.txt`.
    """
    found = [_matching(name, patterns) for name in names] if patterns else _by_words(names)
    if "train" not in found:
        if not patterns:
            found = [None if "/" in name else _first(name.lower().split(".")) for name in names]
        if "train" in patterns or None not in found:
            found = [None] * len(names)
    named = {
        split: [name for name, its in zip(names, found, strict=True) if its == split]
        for split in WORDS
    }
    return named | {"val": named["val"] or named["test"]}


def _matching(name: str, patterns: dict[str, str]) -> str | None:
    given = (split for split in WORDS if split in patterns)
    return next((split for split in given if re.search(patterns[split], name, re.I)), None)


def _by_words(names: list[str]) -> list[str | None]:
    tops = [_SPLITS.get(name.partition("/")[0].lower()) for name in names]
    # Beside a folder train/, the file val/train-007.parquet is for validation.
    by_folder = "train" in tops
    return [
        top if top and by_folder else _first(map(_bare, _WORD.findall(name)))
        for name, top in zip(names, tops, strict=True)
    ]


def _bare(word: str) -> str:
    return word.lower().removesuffix("set").removesuffix("data")


def _first(words: Iterable[str]) -> str | None:
    named = set(map(_SPLITS.get, words))
    return next((split for split in WORDS if split in named), None)
