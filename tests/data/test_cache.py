"""Work on the data is done once, whoever starts it and whoever is killed."""

import os
import signal
import time
from pathlib import Path

import pytest
from testbed.corpora import load
from testbed.helpers import on_ranks

from launch.supervisor.ranks import run_ranks
from trainer.data import cache
from trainer.utils.errors import InputError


def build(folder, die_at=None):
    def write(number, draft, meter):
        (draft / "content").write_text(f"part {number}")
        if number == die_at:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.1)
        with Path(folder, "written").open("a") as log:
            print(number, os.getpid(), file=log)
        return {}

    parts = cache.build(
        [Path(folder, f"entry{n}") for n in range(6)], [1] * 6, write, "working", lambda: None
    )
    return [(part / "content").read_text() for part, _ in parts]


def written(folder):
    return [line.split() for line in (folder / "written").read_text().splitlines()]


def test_processes_that_start_together_share_the_parts(tmp_path):
    assert on_ranks(4, build, tmp_path) == [[f"part {n}" for n in range(6)]] * 4
    numbers, writers = zip(*written(tmp_path), strict=True)
    assert sorted(numbers) == list("012345")
    assert len(set(writers)) > 1


def test_a_kill_loses_only_the_part_in_hand(tmp_path):
    assert run_ranks(1, build, tmp_path, 3).reason == "killed by SIGKILL"
    assert build(tmp_path) == [f"part {n}" for n in range(6)]
    assert [number for number, _ in written(tmp_path)] == list("012345")
    assert not list(tmp_path.rglob("draft*"))


def test_text_is_tokenised_once_and_a_cache_that_cannot_be_written_is_named(corpus, tmp_path):
    overrides = (f"data.path={corpus}", f"data.cache={tmp_path}")
    (first,), (second,) = (load(*overrides).train.tokens.shards for _ in range(2))
    assert first == second
    with pytest.raises(InputError, match="cannot write the cache"):
        load(f"data.path={corpus}", f"data.cache={corpus}/below")
