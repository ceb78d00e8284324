"""Every source gives the same samples on any number of ranks, from any point of resume."""

import io
import tarfile
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from testbed import corpora
from testbed.corpora import jsonl, load
from testbed.helpers import TINY, assert_identical, assert_same_curve, the_error
from testbed.user_code import REGRESSION

from launch import cli
from trainer.data.batching.loader import BatchSplit, Loader
from trainer.data.batching.order import SampleOrder
from trainer.utils.errors import InputError

CNN = ("model=cnn", "model.channels=[4]", "data.image_size=8")


def picture(number, mode="RGB", kind="png"):
    grey = Image.fromarray(np.random.default_rng(number).integers(0, 255, (9, 11), np.uint8))
    image = (
        Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
        if mode == "I;16"
        else grey.convert(mode)
    )
    image.save(content := io.BytesIO(), kind)
    return content.getvalue()


def write_folder(root, untidy=False):
    for number in range(20):
        mode = ["L", "RGBA", "P", "I;16"][number % 4] if untidy else "RGB"
        file = root / f"class{number // 10}" / f"{number:02}.{'PNG' if untidy else 'png'}"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(picture(number, mode))
    for name in (
        "class0/Thumbs.db",
        "class0/._00.png",
        ".ipynb_checkpoints/a.png",
        "__MACOSX/a.png",
    ) * untidy:
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_bytes(b"\0\1")
    return ("data=images", f"data.path={root}", *CNN)


def write_shards(root, more=()):
    root.mkdir()
    for shard in range(2):
        members = {"._00.jpg": b"\0"} | dict(more)
        for number in range(10 * shard, 10 * shard + 10):
            members |= {f"{number:02}.cls": b"%d\r\n" % shard, f"{number:02}.PNG": picture(number)}
        with tarfile.open(root / f"{shard}.tar", "w") as archive:
            for name, content in members.items():
                member = tarfile.TarInfo(f"./{name}")
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
    return ("data=webdataset", f"data.path={root}", *CNN)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """No two samples of one are equal."""
    folder = tmp_path_factory.mktemp("sources")
    for number in range(3):
        corpora.llmc(folder / f"{number}.bin", np.arange(101 * number, 101 * number + 101) % 251)
    pairs = jsonl(
        folder / "pairs", [{"prompt": f"{n}", "response": "a" * (n % 4 + 1)} for n in range(40)]
    )
    web = f"{{name: tokens, path: {folder}, vocab_size: 256, weight: 3}}"
    return {
        "tokens": ("data=tokens", f"data.path={folder}", "data.vocab_size=256"),
        "pairs": ("data=jsonl", f"data.path={pairs}"),
        "packed": ("data=jsonl", f"data.path={pairs}", "data.packing=whole"),
        "images": write_folder(folder / "images"),
        "tar": write_shards(folder / "tar"),
        "mixture": (
            *("data=mixture", f"data.sources.web={web}"),
            *("data.sources.chat.name=jsonl", f"data.sources.chat.path={pairs}"),
        ),
    }


@pytest.fixture(scope="module")
def loaded(sources):
    return {name: load(*overrides) for name, overrides in sources.items()}


def samples(data, start, stop, size, ranks, micro):
    order = SampleOrder(len(data.train), 1) if data.shuffle else None
    loaders = [
        Loader(data.train, order, BatchSplit(rank, ranks, micro), len, 1, torch.device("cpu"))
        for rank in range(ranks)
    ]
    steps = zip(*(loader.batches(start, stop, size) for loader in loaders), strict=True)
    micros = (m for step in steps for batch in step for m in batch.micro_batches)
    return [row.numpy().tobytes() for m in micros for row in m.inputs[: m.samples]]


layouts = st.tuples(st.integers(1, 9), st.integers(1, 5))


@given(
    st.sampled_from(["tokens", "pairs", "packed", "images", "tar"]),
    st.integers(1, 12),
    layouts,
    layouts,
    st.floats(0, 1),
)
def test_each_sample_comes_once_an_epoch(loaded, name, size, before, after, share):
    data = loaded[name]
    epoch = len(data.train)
    resume = int(share * 2 * epoch) // size * size
    seen = samples(data, 0, resume, size, *before) + samples(data, resume, 2 * epoch, size, *after)
    every = {row.numpy().tobytes() for row in data.train.batch(np.arange(epoch), 0, 0)[0]}
    assert Counter(seen[:epoch]) == Counter(seen[epoch:]) == Counter(every)
    assert seen == samples(data, 0, 2 * epoch, 2 * epoch, 1, 2 * epoch)


@given(st.integers(1, 12), layouts, layouts, st.integers(0, 12))
def test_a_mixture_keeps_its_weights_and_each_source_its_epochs(loaded, size, before, after, step):
    data = loaded["mixture"]
    seen = samples(data, 0, step * size, size, *before) + samples(
        data, step * size, 160, size, *after
    )
    assert seen == samples(data, 0, 160, 160, 1, 160)
    for name, share in (("tokens", 120), ("pairs", 40)):
        epoch = len(loaded[name].train)
        own = set(samples(loaded[name], 0, epoch, epoch, 1, epoch))
        mine = [sample for sample in seen if sample in own]
        assert len(mine) == share > epoch
        assert all(
            set(mine[start : start + epoch]) == own for start in range(0, share - epoch, epoch)
        )


def test_a_mixture_seeks_and_resumes_on_other_ranks(sources, loaded, new_run):
    assert len(samples(loaded["mixture"], 10**15, 10**15 + 8, 8, 1, 8)) == 8
    overrides = (
        *TINY,
        *sources["mixture"],
        "train.steps=6",
        "eval.every=3",
        "train.global_batch=7",
    )
    run = new_run().train(*overrides, "train.stop_at=3", ranks=3).train(*overrides)
    run.assert_resumed_at(3)
    assert_same_curve(run, new_run().train(*overrides))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.sources.web.weight=0", "in data.sources.web: weight=0"),
        ("data.sources.web.pth=a", "did you mean data.path"),
        (
            "data.sources.web.tokenizer=byte data.sources.chat.tokenizer=char",
            "differ in their tokenizer",
        ),
    ],
)
def test_a_bad_mixture_is_refused(sources, capsys, override, message):
    assert cli.main(["prepare", *TINY, *sources["mixture"], *override.split()]) == 2
    assert message in the_error(capsys)


def test_untidy_image_folders_and_tar_shards_read_like_a_clean_folder(loaded, tmp_path):
    expected = loaded["images"].train.batch(np.arange(18), 0, 0)
    for data in (load(*write_folder(tmp_path, untidy=True)), loaded["tar"]):
        torch.testing.assert_close(data.train.batch(np.arange(18), 0, 0), expected, rtol=0, atol=0)
        assert (data.info.classes, data.val.batch(np.arange(2), 0, 0)[1].tolist()) == (2, [0, 1])


def test_augmented_images_train_alike_in_and_out_of_worker_processes(sources, new_run):
    transform = "data.transforms=[{_target_: torchvision.transforms.v2.RandomCrop, size: 8}]"
    base = (transform, "train.steps=4", "train.global_batch=5")
    inline = new_run().train(*sources["images"], *base, "loader.workers=0")
    assert_same_curve(new_run().train(*sources["tar"], *base, ranks=2), inline)
    assert cli.main(["eval", str(inline.path)]) == 0


def test_a_broken_image_is_named_or_on_request_skipped(loaded, tmp_path):
    folder = write_folder(tmp_path / "folder")
    (tmp_path / "folder/class0/05a.jpg").write_bytes(picture(0, kind="jpeg")[:-40])
    shards = write_shards(
        tmp_path / "tar", {"05a.png": b"<html>", "05a.cls": b"0", "05b.cls": b"0"}
    )
    with pytest.raises(InputError, match=r"05a\.jpg: it cannot be decoded"):
        load(*folder).train.batch(np.arange(18), 0, 0)
    with pytest.raises(InputError, match=r"0\.tar, sample \./05b: it has cls"):
        load(*shards)
    for overrides, count in ((folder, 1), (shards, 4)):
        data = load(*overrides, "data.skip_broken=true")
        assert (data.skipped, data.info) == (count, loaded["images"].info)


@pytest.mark.parametrize("size", [0, 2048, 2600])
def test_a_cut_tar_shard_is_named(tmp_path, size):
    overrides = write_shards(tmp_path / "tar")
    shard = tmp_path / "tar/1.tar"
    shard.write_bytes(shard.read_bytes()[:size])
    with pytest.raises(InputError, match=r"1\.tar is cut short"):
        load(*overrides, "data.skip_broken=true")


STREAM = (
    *REGRESSION,
    "data._target_=testbed.user_code.streams",
    "train.steps=6",
    "eval.every=3",
    "train.global_batch=7",
)


def test_a_stream_that_all_ranks_see_is_dealt_out_and_resumes(new_run):
    run = new_run().train(*STREAM, "train.stop_at=3", ranks=3).train(*STREAM)
    run.assert_resumed_at(3)
    assert_same_curve(run, new_run().train(*STREAM))


def test_uneven_and_empty_shards_of_a_stream_cause_no_hang(new_run):
    overrides = (*STREAM, "data.sizes=[0,3,11]", "strategy=fsdp")
    run = new_run().train(*overrides, "train.stop_at=3", ranks=3).train(*overrides, ranks=3)
    run.assert_resumed_at(3)
    assert run.column("val_count") == [14, 14]
    assert_identical(run, new_run().train(*overrides, ranks=3))
