"""Snapshots take the memory that the job can spare, and a save needs none beside them."""

import contextlib
import os
from dataclasses import replace

import psutil
import pytest
import torch
from testbed.helpers import on_ranks
from testbed.user_code import REGRESSION

from launch.supervisor.fork_server import InheritedFd
from launch.supervisor.memory_server import MemoryServer
from trainer.checkpoint.format import Age, Progress
from trainer.checkpoint.snapshots import taking
from trainer.checkpoint.snapshots.finding import SnapshotFinder
from trainer.checkpoint.snapshots.freeing import make_room_for_larger_shards
from trainer.checkpoint.snapshots.memory import NodeMemory
from trainer.checkpoint.snapshots.slots import SnapshotInfo
from trainer.checkpoint.staging import FlatState
from trainer.distributed import host_memory
from trainer.distributed.shards import TensorShard
from trainer.distributed.world import init_world

SECRET = "not-a-real-secret"
MIB = 1 << 20
SHARD = 4 * MIB


@pytest.fixture
def nodes():
    """Two nodes' memory, for a rank each. A rank also gets all slots, to see what they hold."""
    with contextlib.closing(MemoryServer(1)) as a, contextlib.closing(MemoryServer(1)) as b:
        servers = [["127.0.0.1", node.serve("127.0.0.1", SECRET, 10)] for node in (a, b)]
        a.admit("round")
        b.admit("round")
        slots = [[InheritedFd(slot) for slot in node.descriptors] for node in (a, b)]
        yield [(NodeMemory(its[:3], servers, "round"), its) for its in slots]


def as_a_node(nodes):
    world = replace(init_world("cpu"), local_rank=0, local_size=1, secret=SECRET)
    memory, slots = nodes[world.rank]
    return world, memory, lambda: sum(512 * os.fstat(slot).st_blocks for slot in slots)


def take_with_room_for(nodes, rooms):
    """The copies that a node holds after each snapshot, if the second has room for so many."""
    world, memory, held = as_a_node(nodes)
    taking._MEASURING_SECONDS = 0
    host_memory.ProcessMemory.below_peak = lambda _: 0
    snapshots = taking.Snapshots(memory, world, None, None)
    shard = TensorShard.whole((2, SHARD // 4)).chunk(0, world.rank, 2)
    flat = FlatState({"w": shard.holding(torch.zeros(shard.size))})
    copies = []
    for step, room in enumerate(rooms, start=1):
        host_memory.free = lambda room=room: (room if world.rank else 99) * SHARD - held()
        if snapshots.prepare(flat):
            snapshots.fill(flat, SnapshotInfo(Progress(step), 0, "", 0, ranks=2))
            snapshots.publish()
            snapshots.wait()
        world.barrier()
        copies.append(round(held() / SHARD))
        world.barrier()
    return copies


def shrink(nodes):
    world, memory, held = as_a_node(nodes)
    memory = replace(memory, servers=memory.servers[:1])
    kept = SnapshotFinder(memory, world).newest(Age()).identity
    make_room_for_larger_shards(memory, world, kept)
    return round(held() / SHARD), SnapshotFinder(memory, world).newest(Age()).progress.step


def test_snapshots_give_way_to_the_job_and_come_back(nodes):
    # A quarter stays free, so four copies need room for 5.33, and to come back for a tenth more.
    rooms = [5.4, 5.4, 5.3, 5.3, 5.4, 2.6, 3, 6, 6]
    assert on_ranks(2, take_with_room_for, nodes, rooms) == [[2, 4, 3, 2, 2, 0, 1, 3, 4]] * 2
    # After a restart, what the slots hold is no reason to keep less.
    assert on_ranks(2, take_with_room_for, nodes, [5.4, 5.4]) == [[4, 4]] * 2
    # Before one rank takes on all shards, its node keeps only the snapshot to resume from.
    assert on_ranks(1, shrink, nodes) == [(2, 2)]


def test_the_tightest_cgroup_counts_and_its_page_cache_is_free(tmp_path, monkeypatch):
    """The testbed's hosts have cgroup v1, so these files stand in for v2."""
    (tmp_path / "job" / "step").mkdir(parents=True)
    files = {
        "cgroup": "0::/job/step",
        "job/memory.max": 100 * MIB,
        "job/memory.high": "max",
        "job/memory.current": 90 * MIB,
        "job/memory.stat": f"shmem {9 * MIB}\nactive_file {10 * MIB}\ninactive_file {20 * MIB}",
        "job/step/memory.max": "max",
        "job/step/memory.high": 80 * MIB,
        "job/step/memory.current": 30 * MIB,
        "job/step/memory.stat": "inactive_file 0",
    }
    for name, content in files.items():
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    assert (host_memory.total(), host_memory.free()) == (80 * MIB, 40 * MIB)


def peak_of_a_passing_tensor():
    process = host_memory.ProcessMemory()
    before = process.below_peak()
    torch.ones(100 * MIB, dtype=torch.uint8)
    return process.below_peak() - before


def test_memory_that_a_rank_needs_only_at_times_is_not_spare():
    assert on_ranks(1, peak_of_a_passing_tensor) == [pytest.approx(100 * MIB, rel=0.1)]


def test_slurms_allocation_counts_although_nothing_enforces_it(new_run, monkeypatch):
    monkeypatch.setenv("SLURM_MEM_PER_CPU", "10")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "2")
    run = new_run().train(*REGRESSION, "train.steps=3", "checkpoint.every=1")
    assert [event["budget_gib"] for event in run.events("snapshots_off")] == [0]
    assert "snapshots are off, so a failure will go back to a checkpoint: they need" in run.log()
    assert len(run.events("checkpoint")) == 3


class Ballast:
    """A callback with a large state. It logs how much private memory the rank has gained."""

    def __init__(self):
        self.tensor = torch.ones(100 * MIB, dtype=torch.uint8)

    def on_step(self, run):
        info = psutil.Process().memory_info()
        run.log(private=info.rss - info.shared)

    def state_dict(self):
        return {"tensor": self.tensor}

    def load_state_dict(self, state):
        self.tensor = state["tensor"]


@pytest.mark.parametrize(("gib", "copies"), [("null", 0), (0, 1)])
def test_a_save_makes_a_copy_of_its_own_only_without_snapshots(new_run, gib, copies):
    ballast = (f"callbacks.ballast._target_={__name__}.Ballast", f"launch.snapshot_gib={gib}")
    run = new_run().train(*REGRESSION, *ballast, "train.steps=3", "checkpoint.every=2")
    first, _, last = run.column("private")
    assert round((last - first) / (100 * MIB)) == copies
    assert run.state()["callbacks.ballast.tensor"].all()
