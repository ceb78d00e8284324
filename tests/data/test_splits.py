"""Names mean the same splits in every format, and what is held out stands for all the data."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from testbed import corpora
from testbed.corpora import everything, jsonl, load, named_targets, write_csv

from trainer.data import holdout
from trainer.utils.errors import InputError


def parquet(path, records):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)


WRITERS = {
    "text": ("txt", lambda path, text: path.write_text(text)),
    "jsonl": ("jsonl", lambda path, text: jsonl(path, [{"text": text}])),
    "csv": ("csv", lambda path, text: write_csv(path, [{"text": text}])),
    "parquet": ("parquet", lambda path, text: parquet(path, [{"text": text}])),
    "tokens": ("bin", lambda path, text: corpora.llmc(path, list(text.encode()))),
}


def letters(source):
    return "".join(sorted(set(filter(str.isalpha, map(chr, everything(source)[0].unique())))))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize(
    ("names", "more", "expected"),
    [
        (["wiki.train", "wiki.valid", "wiki.test"], [], ("a", "b")),
        (["wiki", "wiki.valid", "wiki.test"], [], ("a", "b")),
        (["TrainingData", "testset"], [], ("a", "b")),
        (["train/1", "val/train-2", "test/3"], [], ("a", "b")),
        (["a_test_drive", "dev_notes"], [], ("ab", "b")),
        (["night_train", "test_pilot"], ["data.split_names.train=."], ("ab", "b")),
        (["2019", "2020"], ["data.split_names.val='2019'"], ("b", "a")),
    ],
)
def test_files_are_split_by_their_names(tmp_path, kind, names, more, expected):
    suffix, write = WRITERS[kind]
    for name, letter in zip(names, "abc", strict=False):
        (file := tmp_path / f"{name}.{suffix}").parent.mkdir(exist_ok=True)
        write(file, letter * 99)
    data = load(f"data={kind}", f"data.path={tmp_path}", "data.tokenizer=byte", *more)
    assert (letters(data.train), letters(data.val)) == expected


def pictures(root, *folders):
    for folder in folders:
        (root / folder).mkdir(parents=True)
        for number in range(2):
            Image.new("L", (4, 4)).save(root / folder / f"{number}.png")
    return ("model=cnn", "data=images", f"data.path={root}")


@pytest.mark.parametrize(("train", "val"), [("Training", "Testing"), ("seg_train", "seg_val")])
def test_folders_of_images_are_split_by_the_same_names(tmp_path, train, val):
    data = load(*pictures(tmp_path, f"{train}/cat", f"{train}/dog", f"{val}/Dog"))
    assert named_targets(data, data.train) == ["cat", "cat", "dog", "dog"]
    assert named_targets(data, data.val) == ["dog", "dog"]


def test_a_class_may_be_named_like_a_split_and_a_split_is_no_class(tmp_path):
    names = ["bullet train", "test", "train"]
    assert load(*pictures(tmp_path / "a", *names)).info.labels == names
    with pytest.raises(InputError, match="val is named like a split"):
        load(*pictures(tmp_path / "b", "cat", "dog", "val/cat"))


@pytest.mark.parametrize("name", ["json", "csv", "text", "imagefolder"])
def test_a_folder_is_not_taken_for_a_reader_of_datasets(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "older").mkdir()
    jsonl(tmp_path / "older/train.jsonl", [{"prompt": "b", "response": "b"}] * 50)
    with pytest.raises(InputError, match="is a reader of datasets"):
        load("data=hf", f"data.path={name}")
    (tmp_path / name).mkdir()
    jsonl(tmp_path / name / "train.jsonl", [{"prompt": "a", "response": "a"}] * 10)
    data = load("data=hf", f"data.path=./{name}")
    assert (len(data.train), len(data.val), letters(data.train)) == (9, 1, "a")


@given(st.lists(st.integers(0, 6), min_size=1, max_size=200), st.floats(0, 0.9))
def test_each_sample_is_in_one_split_and_each_class_is_trained_on(labels, fraction):
    labels = np.array(labels)
    train, val = (one.numbers() for one in holdout.divide(len(labels), fraction, None, labels))
    assert sorted([*train, *val]) == list(range(len(labels)))
    assert set(labels[train]) == set(labels)


@pytest.mark.parametrize("order", [sorted, list], ids=["sorted", "cyclic"])
def test_held_out_records_have_the_classes_in_their_shares(tmp_path, order):
    names = order(list("aaaaabbbcd") * 10)
    path = jsonl(tmp_path / "a.jsonl", [{"text": "1", "label": name} for name in names])
    data = load(*corpora.classifier(tmp_path / "model"), "data=jsonl", f"data.path={path}")
    assert Counter(named_targets(data, data.val)) == {"a": 5, "b": 3, "c": 1, "d": 1}


@pytest.mark.parametrize("order", [sorted, list], ids=["sorted", "cyclic"])
def test_held_out_pairs_come_from_all_over_the_file(tmp_path, order):
    records = [{"prompt": letter, "response": letter} for letter in order(list("abcdefghij") * 20)]
    base = ("data=jsonl", f"data.path={jsonl(tmp_path / 'a.jsonl', records)}")
    data = load(*base)
    assert (len(data.val), letters(data.train), letters(data.val)) == (20, *["abcdefghij"] * 2)
    assert load(*base, "data.val_from=end").info != data.info
