"""The order of samples, tokenizers, and the readers of text and torchvision data."""

import codecs
import gzip
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from testbed.helpers import TINY, the_error

from trainer.config.schema.data import TextConfig, TorchvisionDataConfig
from trainer.data import LoadContext, files
from trainer.data.batching.loader import BatchSplit
from trainer.data.batching.order import SampleOrder
from trainer.data.formats import text as text_format
from trainer.data.formats import torchvision as image_format
from trainer.data.text import tokenizers
from trainer.utils.errors import InputError


@given(st.integers(1, 10_000), st.integers(0, 2**40), st.integers(0, 3), st.floats(0, 1))
def test_each_epoch_has_each_sample_once_wherever_reading_starts(size, seed, epoch, share):
    order = SampleOrder(size, seed)
    start = epoch * size
    two = order.indices(start, start + 2 * size)
    assert sorted(two[:size]) == sorted(two[size:]) == list(range(size))
    offset = int(share * size)
    assert (order.indices(start + offset, start + offset + size) == two[offset:][:size]).all()


def test_the_order_is_shuffled_anew_each_epoch_and_seeks_in_a_huge_corpus():
    first, second = SampleOrder(5000, 0).indices(0, 10_000).reshape(2, -1)
    assert abs(np.corrcoef([np.arange(5000), first, second])[np.triu_indices(3, 1)]).max() < 0.05
    far = SampleOrder(10**12, 0).indices(10**13, 10**13 + 100)
    assert len(set(far)) == 100
    assert 10**11 < far.max() < 10**12


@given(st.integers(1, 100), st.integers(1, 12), st.integers(1, 20))
def test_ranks_cover_a_batch_exactly_in_equally_many_passes(samples, ranks, micro):
    parts = [BatchSplit(rank, ranks, micro).ranges(samples) for rank in range(ranks)]
    assert [i for ranges in parts for part in ranges for i in part] == list(range(samples))
    assert len({len(ranges) for ranges in parts}) == 1
    assert max(len(part) for ranges in parts for part in ranges) <= micro


@given(st.sampled_from(["byte", "char"]), st.text(), st.booleans())
def test_tokenizers_round_trip(name, text, large):
    text += "".join(map(chr, range(0x400, 0x600))) * large
    tokenizer = tokenizers.restore({"name": name, "characters": "".join(sorted(set(text)))})
    assert tokenizer.decode(tokenizer.encode(text).tolist()) == text


def test_every_validation_token_but_the_first_is_a_target_once(corpus):
    data = text_format.load(TextConfig(path=str(corpus)), LoadContext(12))
    _, targets = data.val.batch(np.arange(len(data.val)), 0, 0)
    raw = corpus.read_bytes()
    assert bytes(targets[targets >= 0].tolist()) == raw[int(len(raw) * 0.9) + 1 :]


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.rstrip("\n").encode(),
    ],
    ids=["bom", "utf16_crlf", "cr", "no_final_newline"],
)
def test_text_reads_the_same_however_it_was_saved(corpus, tmp_path, save, tokenizer):
    (tmp_path / "NOTES.TXT").write_bytes(save(corpus.read_text(encoding="utf-8")))
    (tmp_path / "._NOTES.txt").write_bytes(b"\0\5\26\7")
    saved, clean = (TextConfig(path=str(p), tokenizer=tokenizer) for p in (tmp_path, corpus))
    assert (
        text_format.load(saved, LoadContext(12)).info
        == text_format.load(clean, LoadContext(12)).info
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (codecs.BOM_UTF8 + b"\r\n", "is empty"),
        (b"too short", "one sample needs 13"),
        (b"fine\ncaf\xe9\n" * 20, "line 2: not valid utf-8 text"),
        (b"\0\1\2" * 50, "binary"),
        (1 << 36, "binary"),
    ],
    ids=["missing", "empty", "blank", "short", "latin1", "binary", "huge"],
)
def test_bad_text_gets_one_message_from_three_ranks(new_run, tmp_path, capsys, content, message):
    file = tmp_path / "input.txt"
    if content is not None:
        with file.open("wb") as stream:
            stream.truncate(content) if isinstance(content, int) else stream.write(content)
    run = new_run().train(*TINY, f"data.path={file}", ranks=3, code=2)
    line = the_error(capsys)
    assert message in line
    assert "input.txt" in line
    assert not run.path.exists()


def load_images(path, **options):
    return image_format.load(TorchvisionDataConfig(path=str(path), **options), LoadContext())


def test_idx_files_read_alike_as_debian_and_torchvision_lay_them_out(idx_folder, tmp_path):
    from torchvision.datasets import FashionMNIST

    raw = tmp_path / "FashionMNIST" / "raw"
    raw.mkdir(parents=True)
    for file in idx_folder.iterdir():
        (raw / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    debian = load_images(idx_folder, mean=0.0, std=1.0)
    assert debian.info == load_images(tmp_path).info == load_images(raw).info
    images, labels = debian.val.batch(np.arange(23), 0, 0)
    theirs = FashionMNIST(tmp_path, train=False)
    assert torch.equal(images[:, 0], theirs.data / 255)
    assert torch.equal(labels, theirs.targets)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:-20], "damaged"),
        (lambda raw: gzip.decompress(raw)[:-1], "length does not fit"),
        (lambda raw: b"<html>404 Not Found</html>", "not an IDX file"),
        (lambda raw: b"", "damaged"),
    ],
)
def test_a_damaged_idx_file_is_named(idx_folder, tmp_path, damage, message):
    file = shutil.copytree(idx_folder, tmp_path / "idx") / "t10k-images-idx3-ubyte.gz"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(InputError, match=f"t10k-images.*{message}"):
        load_images(file.parent)


def test_torchvision_data_sets_of_mixed_images(tmp_path):
    for split in ("train", "test"):
        for label, (mode, size) in enumerate([("L", (9, 14)), ("RGBA", (20, 11))]):
            (tmp_path / split / str(label)).mkdir(parents=True)
            Image.new(mode, size).save(tmp_path / split / str(label) / "image.PNG")
    data = load_images(tmp_path, dataset="ImageFolder", image_size=8, augment=True)
    for source in (data.train, data.val):
        images, labels = source.batch(np.arange(2), 0, 0)
        assert (images.shape, labels.tolist()) == ((2, 3, 8, 8), [0, 1])
    assert data.info.classes == 2
    (tmp_path / "test" / "1").rename(tmp_path / "test" / "2")
    with pytest.raises(InputError, match="differ in their classes"):
        load_images(tmp_path, dataset="ImageFolder", image_size=8)


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        ("cifar10", "did you mean CIFAR10"),
        ("CIFAR10", "data.download=true"),
        ("MNIST", "has no train-"),
    ],
)
def test_a_missing_torchvision_data_set_is_named(tmp_path, dataset, message):
    with pytest.raises(InputError, match=message):
        load_images(tmp_path, dataset=dataset)


@pytest.mark.parametrize(
    ("pattern", "chosen"),
    [
        ("**/*.txt", "B.txt a.TXT sub/c.txt z.txt"),
        ("[a-m]*.txt", "a.TXT"),
        ("SUB/*.txt", "sub/c.txt"),
    ],
)
def test_a_pattern_ignores_letter_case_outside_brackets(pattern, chosen, tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.TXT", "B.txt", "z.txt", "sub/c.txt", "d.md"):
        (tmp_path / name).touch()
    found = files.find("data.path", str(tmp_path), (pattern,), LoadContext())
    assert found == [tmp_path / name for name in chosen.split()]
