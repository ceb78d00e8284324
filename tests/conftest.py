"""Fixtures for all tests: tiny data, new runs and one fork server."""

import fcntl
import gzip
import itertools
import os
import random
import struct
from pathlib import Path

import testbed.site.sitecustomize  # isort: skip  It has to come before torch.
import hypothesis
import numpy as np
import pytest
import torch
from testbed import emulated_gpu

from launch.supervisor import fork_server
from trainer.distributed import cpu

# Tests run side by side, and idle OpenMP threads would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
cpu.set_threads(1)
_PATHS = (os.environ.get("PYTHONPATH"), str(Path(testbed.site.sitecustomize.__file__).parent))
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))

pytest.register_assert_rewrite(
    "testbed.helpers", "testbed.nodes", "testbed.plain_loop", "testbed.documents"
)
from testbed.helpers import ROOT, TINY, Run  # noqa: E402
from testbed.hosts import Network  # noqa: E402
from testbed.nodes import QUICK, RECIPE, Cluster  # noqa: E402

hypothesis.settings.register_profile(
    "pitstop", derandomize=True, deadline=None, max_examples=60, database=None
)
hypothesis.settings.load_profile("pitstop")
_LONGEST = (
    "test_recipes",
    "test_heartbeat",
    "test_drill",
    "test_slurm",
    "test_two_gpus",
    "test_examples",
    "test_broken_nodes",
    "test_lost_shards",
    "test_nodes",
    "test_attached_nodes",
)


@pytest.fixture(scope="session", autouse=True)
def shared_fork_server(tmp_path_factory):
    """One server starts every rank of all tests, so it imports every engine."""
    os.environ["PITSTOP_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    fork_server.start(
        "fsdp", "deepspeed", "hf", "images", "compile", *["gpu"] * emulated_gpu.is_active()
    )


def pytest_collection_modifyitems(items):
    """The longest first, so that all workers end together."""
    items.sort(key=lambda item: ("alone" in item.keywords, item.path.stem not in _LONGEST))


@pytest.fixture(autouse=True)
def cores(request, tmp_path_factory):
    """A test that is marked `alone` waits until the other workers run none."""
    with (tmp_path_factory.getbasetemp().parent / "cores").open("a+") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX if "alone" in request.keywords else fcntl.LOCK_SH)
        yield


def pytest_runtest_setup(item):
    if gpu := item.get_closest_marker("gpu"):
        count = gpu.kwargs.get("count", 1)
        # The emulator is there so that these do not skip, so a broken one has to fail them.
        if int(os.environ.get("EMULATED_GPUS") or torch.cuda.device_count()) < count:
            pytest.skip(f"needs {count} GPU(s)")
    if (real := item.get_closest_marker("real_gpu")) and emulated_gpu.is_active():
        pytest.skip(f"needs a real GPU: {real.kwargs['reason']}")


@pytest.fixture
def new_run(tmp_path):
    numbers = itertools.count()
    return lambda: Run(tmp_path / f"run{next(numbers)}")


@pytest.fixture
def cluster(text, new_run, tmp_path):
    """Makes a run on so many hosts, with these overrides."""
    with Network(tmp_path) as network:

        def make(nodes, *settings):
            made = Cluster(network, new_run(), (*text, *RECIPE), (*QUICK, *settings))
            for _ in range(nodes):
                made.join()
            return made

        yield make


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    words = ["box", "this", "lap", "tyres", "fuel", "café", "green", "flag"]
    draw = random.Random(0)
    path = tmp_path_factory.mktemp("data") / "corpus.txt"
    lines = [" ".join(draw.choices(words, k=draw.randint(3, 9))) + "\n" for _ in range(120)]
    path.write_text("".join(lines), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def prose():
    """Tiny Shakespeare where it is at hand. Otherwise the licence is the recipe's text."""
    default = ROOT.parent / "shared" / "data" / "tinyshakespeare.txt"
    path = Path(os.environ.get("TINY_SHAKESPEARE", default))
    return path if path.exists() else ROOT / "LICENSE"


@pytest.fixture(scope="session")
def text(corpus):
    """Overrides for a tiny decoder on a tiny corpus."""
    return (*TINY, f"data.path={corpus}", "data.tokenizer=char", "train.global_batch=7")


@pytest.fixture(scope="session")
def idx_folder(tmp_path_factory):
    """12x12 images as Debian lays them out. Each class lights its own rows."""
    folder = tmp_path_factory.mktemp("idx")
    draw = np.random.default_rng(0)
    for prefix, count in (("train", 96), ("t10k", 23)):
        labels = (np.arange(count) % 4).astype(np.uint8)
        images = draw.integers(0, 100, (count, 12, 12), dtype=np.uint8)
        for image, label in zip(images, labels, strict=True):
            image[3 * label : 3 * label + 3] += 150
        for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
            header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
            file = folder / f"{prefix}-{kind}-ubyte.gz"
            file.write_bytes(gzip.compress(header + array.tobytes()))
    return folder


@pytest.fixture(scope="session")
def images(idx_folder):
    """Overrides for tiny images; the test picks the model."""
    return ("data=torchvision", f"data.path={idx_folder}", "train.global_batch=8")


@pytest.fixture(scope="session")
def tiny_llama(corpus, tmp_path_factory):
    """A model of SmolLM2's family in several shards, with a tokenizer and a chat template."""
    from testbed.hf_models import make_llama

    return make_llama(tmp_path_factory.mktemp("llama"), corpus)
