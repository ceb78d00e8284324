"""The index grows with the tensors plus the ranks, and a rank reads only its share of it."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from testbed.helpers import Run, on_ranks

from launch import cli
from trainer.checkpoint import saver
from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.format import Manifest, Progress
from trainer.checkpoint.planner import SavePlanner
from trainer.checkpoint.staging import FlatState
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema.training import CheckpointConfig
from trainer.data import DataInfo
from trainer.distributed.shards import TensorShard
from trainer.distributed.world import World, init_world
from trainer.run.lease import Lease

WHOLE = TensorShard.whole((6, 4))
LAYERS = 50


def weights():
    return {f"model.{n}": torch.arange(24.0).view(6, 4) + n for n in range(LAYERS)}


def rows_of(rank, ranks, whole):
    shard = WHOLE.chunk(0, rank, ranks)
    return {key: shard.holding(value[shard.slices()]) for key, value in whole.items()}


def save_as_if_large(path):
    world = init_world("cpu")
    saver.MOST_SHARDS_FOR_DCP = 3 * LAYERS - 1
    store = CheckpointStore(f"{path}/checkpoints")
    if world.rank == 0:
        store.storage.take_over(Lease.take(path, 30).fence)
    writer = saver.AsyncSaver(store, CheckpointConfig(), world)
    writer.save(rows_of(world.rank, 3, weights()), Manifest(Progress(1), {}, DataInfo(""), ""))
    writer.wait()


def test_a_large_checkpoint_is_read_by_shares_and_by_stock_dcp_after_one_command(tmp_path):
    on_ranks(3, save_as_if_large, tmp_path)
    (folder,) = Run(tmp_path).checkpoints()
    ((keys, _, _, shards),) = json.loads((folder / "index.json").read_text())["tensors"]
    assert (len(keys), len(shards)) == (LAYERS, 3)
    assert not (folder / ".metadata").exists()
    assert cli.main(["export", str(folder), "--dcp"]) == 0
    torch.testing.assert_close(Run(tmp_path).state(), weights(), rtol=0, atol=0)
    assert cli.main(["verify", str(folder)]) == 0
    for file in folder.glob("rank[02]*"):
        file.unlink()
    read = {key: torch.zeros(6, 4) for key in weights()}
    CheckpointStore(str(folder.parent)).open().read(rows_of(1, 3, read))
    assert all(torch.equal(read[key][2:4], value[2:4]) for key, value in weights().items())


@given(st.data(), st.integers(1, 6), st.sampled_from([1, 2, 6]))
def test_each_scope_stores_each_shard_that_it_holds_exactly_once(data, tensors, per_scope):
    """Each tensor is cut in its own way, and any ranks may hold each of its shards."""
    held = {rank: {} for rank in range(6)}
    for key in map(str, range(tensors)):
        parts = data.draw(st.integers(1, 3))
        for part in range(parts):
            shard = TensorShard.whole((6, 2**18)).chunk(0, part, parts)
            for rank in data.draw(st.sets(st.integers(0, 5), min_size=1)):
                view = torch.empty(shard.size, device="meta")
                held[rank].setdefault(key, type(shard.holding(view))())[shard] = view
    catalog = Catalog.of(h for rank in held for h in FlatState(held[rank]).holdings(rank))
    planner = SavePlanner(World(0, 6, 0, per_scope, torch.device("cpu")), per_scope)
    encoded, misfit, _ = planner._decide(catalog)
    stored = Catalog(json.loads(encoded))
    assert not misfit
    for first in range(0, 6, per_scope):
        scope = range(first, first + per_scope)
        has = {rank: {(k, s) for k in held[rank] for s in held[rank][k]} for rank in scope}
        assert all(set(stored.held_by(rank)) <= has[rank] for rank in scope)
        written = [entry for rank in scope for entry in stored.held_by(rank)]
        assert sorted(written) == sorted(set().union(*has.values()))


@pytest.mark.parametrize("parts", [[0], [0, 1, 2]])
def test_shards_that_leave_a_gap_or_overlap_are_found(parts):
    shards = [WHOLE.chunk(0, 0, 2), WHOLE.chunk(0, 1, 2), WHOLE.chunk(0, 0, 3)]
    assert Catalog.of((("w",), "float32", shards[n], n) for n in parts).misfit() == "w"
