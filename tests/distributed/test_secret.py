"""Ranks that a launcher has given no secret still sign their messages with a real one."""

import os
import pickle
import stat
import tempfile

import pytest
from testbed.helpers import on_ranks
from testbed.user_code import REGRESSION

import trainer
from trainer.distributed import messages
from trainer.distributed.world import init_world
from trainer.utils.errors import InputError


def keys_used(run_dir, ranks_per_node, temporary):
    """Trains as under torchrun, and returns the secrets with which messages were checked."""
    assert "PITSTOP_SECRET" not in os.environ
    os.environ["LOCAL_WORLD_SIZE"] = str(ranks_per_node)
    tempfile.tempdir = temporary
    used = set()
    unpack = messages.unpack
    messages.unpack = lambda message, secret: used.add(secret) or unpack(message, secret)
    settings = ("train.steps=1", "train.device=cpu", "wandb.mode=disabled", f"run.dir={run_dir}")
    assert trainer.train(*REGRESSION, *settings).step == 1
    return used


@pytest.mark.parametrize("ranks_per_node", [2, 1])
def test_ranks_agree_on_a_random_secret(tmp_path, ranks_per_node):
    (first,), (second,) = on_ranks(2, keys_used, tmp_path / "run", ranks_per_node, str(tmp_path))
    assert first == second
    assert len(bytes.fromhex(first)) == 32
    files = [f for f in tmp_path.rglob("*") if f.is_file() and first.encode() in f.read_bytes()]
    kept = {file.name: stat.S_IMODE(file.stat().st_mode) for file in files}
    assert kept == ({"secret": 0o600} if ranks_per_node == 1 else {})


def exchange_between_nodes():
    os.environ["LOCAL_WORLD_SIZE"] = "1"
    world = init_world("cpu")
    assert world.all_reduce_max([world.rank]) == [1]
    with pytest.raises(InputError, match="share no secret"):
        messages.unpack(bytes(32) + pickle.dumps(1), world.secret)


def test_without_a_secret_nothing_is_unpickled():
    on_ranks(2, exchange_between_nodes)
