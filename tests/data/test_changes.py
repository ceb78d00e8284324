"""Data that is damaged or changes is never given out, and a cache is made again."""

import errno
import io
import os
import tarfile

import numpy as np
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from testbed.corpora import everything, headerless, jsonl, load
from testbed.vandals import flip

from trainer.config.compose import compose
from trainer.data import cache, files
from trainer.data.formats import parquet, registry
from trainer.data.text.stream import FileArray
from trainer.utils.errors import Stale, Unavailable


@pytest.fixture
def pairs(tmp_path):
    """Loads records whose cache has tokens, masks, documents' edges and rows."""
    records = [{"prompt": f"lap {n}?", "response": "box" * (n % 3 + 1)} for n in range(600)]
    path = f"data.path={jsonl(tmp_path / 'a.jsonl', records)}"
    packed = ("data.packing=whole", "data.mask_documents=true", "data.val_fraction=0")
    packed += ("model.context=64",)
    config = compose(["data=jsonl", path, f"data.cache={tmp_path}/cache", *packed])
    return lambda: registry.load(config)


def cached_files(tmp_path):
    return sorted(tmp_path.glob("cache/*-*/*"))


def test_damage_to_any_file_of_a_small_cache_is_mended_at_the_start(pairs, tmp_path, capsys):
    expected = everything(pairs().train)
    found = cached_files(tmp_path)
    assert {file.name for file in found} == {"tokens", "mask", "edges", "part.sums", "part.json"}
    for file in found:
        sound = file.read_bytes()
        for harm in (
            lambda f: flip(f, f.stat().st_size // 2),
            lambda f: os.truncate(f, 3),
            os.remove,
        ):
            harm(file)
            data = pairs()
            assert file.read_bytes() == sound
            assert f"the cache is damaged in {file.parent}" in capsys.readouterr().err
        assert torch.equal(everything(data.train), expected)


def test_a_large_cache_is_checked_as_it_is_read_and_then_mended(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_VERIFIED_AT_ONCE", 0)
    expected = everything(pairs().train)
    for file in [file for file in cached_files(tmp_path) if file.name != "part.json"]:
        os.utime(file.with_name("part.json"), (0, 0))
        for other in file.parent.iterdir():  # Or the mark of damage might fall in the same tick.
            os.utime(other, (0, 0))
        flip(file, file.stat().st_size - 1)
        with pytest.raises(Stale, match=f"damaged in {file.parent}"):
            everything(pairs().train)
        assert torch.equal(everything(pairs().train), expected)


def test_a_large_cache_that_was_only_touched_is_verified_and_kept(pairs, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_VERIFIED_AT_ONCE", 0)
    tokens = pairs().train.tokens.shards[0]
    summary = tokens.path.with_name("part.json")
    os.utime(summary, (0, 0))
    assert pairs().train.tokens.shards[0] == tokens
    assert summary.stat().st_mtime_ns >= tokens.modified


def test_a_part_that_was_made_again_with_other_content_is_not_read(tmp_path):
    def build(values):
        def write(number, folder, progress):
            values.tofile(folder / "values")
            return {}

        (part,) = cache.build([tmp_path / "part"], [1], write, "", lambda: None)
        return FileArray.cached(part, "values", values.dtype)

    first = build(np.arange(9))
    (tmp_path / "part" / "part.json").unlink()
    assert build(-np.arange(9)).read(1, 3).tolist() == [-1, -2]
    with pytest.raises(Stale):
        first.read(1, 3)


def test_a_search_in_a_file_finds_what_numpy_does(tmp_path):
    draw = np.random.default_rng(0)
    values = draw.integers(0, 3, 5000).cumsum()
    values.tofile(tmp_path / "edges")
    array = FileArray.of(tmp_path / "edges", values.dtype)
    for low in (-1, *values[::512], *draw.integers(0, 5100, 50)):
        for high in (low, low + 1, low + 2500):
            assert np.array_equal(
                array.between(low, high), values[(low <= values) & (values < high)]
            )


@pytest.mark.parametrize("harm", [flip, lambda file: os.truncate(file, 2)], ids=["flip", "cut"])
def test_a_token_file_that_changes_after_it_was_opened_is_refused(tmp_path, harm):
    file = tmp_path / "a.bin"
    headerless(file, [4, 6] * 3000)
    data = load("data=tokens", f"data.path={file}", "data.vocab_size=9")
    everything(data.train)
    harm(file)
    with pytest.raises(Stale, match=r"a\.bin has changed since this launch began"):
        everything(data.train)


@pytest.mark.parametrize("kind", ["images", "webdataset"])
def test_an_image_that_is_rewritten_at_the_same_size_is_refused(tmp_path, kind):
    def write(level):
        image = tmp_path / "images" / "a" / "0.bmp"
        image.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (4, 4), (level, 0, 0)).save(image)
        (tmp_path / "0.cls").write_text("0")
        with tarfile.open(tmp_path / "a.tar", "w") as archive:
            archive.add(image, "0.bmp")
            archive.add(tmp_path / "0.cls", "0.cls")
        for file in (image, tmp_path / "a.tar"):
            os.utime(file, (level, level))

    write(1)
    path = tmp_path / ("images" if kind == "images" else "a.tar")
    overrides = ("model=cnn", f"data={kind}", f"data.path={path}", "data.val_fraction=0")
    data = load(*overrides)
    write(2)
    with pytest.raises(Stale, match="has changed since this launch began"):
        data.train.batch(np.arange(1), 0, 0)
    assert load(*overrides).versions != data.versions


def test_text_that_changes_while_it_is_read_is_not_cached(tmp_path):
    file = tmp_path / "a.txt"
    file.write_text("box")
    os.utime(file, (0, 0))
    with pytest.raises(Stale, match="has changed while it was read"), files.open_text(file):
        file.write_text("lap")


def test_a_disk_that_fails_under_a_parquet_file_is_an_outage_and_no_damage(tmp_path):
    class Failing(io.BufferedReader):
        def read(self, *_):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    class OnAFailingDisk(type(tmp_path)):
        def open(self, *_):
            return Failing(io.FileIO(self))

    file = OnAFailingDisk(tmp_path, "a.parquet")
    pyarrow.parquet.write_table(pyarrow.table({"text": ["box"]}), str(file))
    with pytest.raises(Unavailable, match="Input/output error"):
        list(parquet._rows(file, None, lambda _: None))
