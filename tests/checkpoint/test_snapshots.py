"""Snapshots outlive a node. Here each rank passes for a node, whose memory this process serves."""

import contextlib
import os
import signal
from dataclasses import replace

import pytest
import torch
from testbed.faults import send_half
from testbed.helpers import on_ranks

from launch.supervisor.fork_server import InheritedFd
from launch.supervisor.memory_server import MemoryServer
from launch.supervisor.ranks import run_ranks
from trainer.checkpoint.format import Age, Progress
from trainer.checkpoint.snapshots.finding import SnapshotFinder
from trainer.checkpoint.snapshots.links import Links
from trainer.checkpoint.snapshots.memory import MemoryClient, NodeMemory
from trainer.checkpoint.snapshots.slots import SnapshotInfo
from trainer.checkpoint.snapshots.taking import Snapshots
from trainer.checkpoint.staging import FlatState
from trainer.distributed.shards import TensorShard
from trainer.distributed.world import init_world

SECRET = "not-a-real-secret"
# Three chunks for each of three ranks.
ROWS = 9 * 1024
WHOLE = TensorShard.whole((ROWS, 1024))
MIB = 1 << 20


def weights_at(step, shard):
    rows = torch.arange(shard.offset[0], shard.offset[0] + shard.size[0])
    return (rows[:, None] * 1024 + torch.arange(1024) + step).float()


class Nodes:
    def __init__(self, stack):
        self.stack = stack

    def add(self):
        node = self.stack.enter_context(contextlib.closing(MemoryServer(1)))
        node.port = node.serve("127.0.0.1", SECRET, 10)
        node.admit("round")
        return node

    def memories(self, nodes):
        servers = [["127.0.0.1", node.port] for node in nodes]
        slots = ([InheritedFd(slot) for slot in node.descriptors[:3]] for node in nodes)
        return [NodeMemory(descriptors, servers, "round") for descriptors in slots]

    def after_three_snapshots(self, count, **options):
        nodes = [self.add() for _ in range(count)]
        members = options.pop("members", count)
        self.outcome = run_ranks(members, take_three, self.memories(nodes), options)
        return nodes

    def restored(self, members, idle=(), device="cpu"):
        """For each rank: the step that it has read, and the MiB that it has fetched for that."""
        return on_ranks(len(members), restore, self.memories([*members, *idle]), device)


@pytest.fixture
def nodes():
    with contextlib.ExitStack() as stack:
        yield Nodes(stack)


def as_a_node(device):
    return replace(init_world(device), local_rank=0, local_size=1, secret=SECRET)


def take_three(memories, options):
    world = as_a_node(options.get("device", "cpu"))
    snapshots = Snapshots(memories[world.rank], world, options.get("gib", 1), None)
    shard = WHOLE if options.get("replicated") else WHOLE.chunk(0, world.rank, world.size)
    for step in (1, 2, 3):
        held = shard.holding(weights_at(step, shard).to(world.device))
        flat = FlatState({"w": held, f"value{shard.offset[0]}": step})
        assert snapshots.prepare(flat)
        fault = options.get("fault") if (step, world.rank) == (3, 1) else None
        if fault == "killed while it writes":
            snapshots._slot.buffer.tensors[0].fill_(0)
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "lost while it sends":
            send_half(then=lambda: os.kill(os.getpid(), signal.SIGKILL))
        snapshots.fill(flat, SnapshotInfo(Progress(step), 0, "", 0))
        snapshots.publish()
        snapshots.wait()
        assert not snapshots.copy_error
        assert not snapshots.pinning_failed
        world.barrier()
    return snapshots.lacks_room_for_copies


def restore(memories, device):
    world = as_a_node(device)
    finder = SnapshotFinder(memories[world.rank], world)
    if not (snapshot := finder.newest(after=Age())):
        return None
    fetched = []
    read_at = MemoryClient.read_at
    MemoryClient.read_at = lambda *given: fetched.append(read_at(*given)) or fetched[-1]
    shard = WHOLE.chunk(0, world.rank, world.size)
    values = torch.empty(shard.size, device=world.device)
    snapshot.read({"w": shard.holding(values)})
    step = snapshot.progress.step
    assert torch.equal(values.cpu(), weights_at(step, shard))
    assert snapshot.values["value0"] == step
    return step, round(sum(fetched) / MIB)


def steps(restored):
    return {found and found[0] for found in restored}


def held_mib(node):
    return round(sum(os.fstat(slot).st_blocks for slot in node.descriptors) * 512 / MIB)


def flip(node, slot, offset):
    (byte,) = os.pread(node.descriptors[slot], 1, offset)
    os.pwrite(node.descriptors[slot], bytes([byte ^ 1]), offset)


def test_any_one_node_may_be_lost_and_each_rank_fetches_only_its_part(nodes):
    a, b, c = nodes.after_three_snapshots(3)
    assert [held_mib(node) for node in (a, b, c)] == [4 * 12] * 3
    assert nodes.restored([a, nodes.add(), c]) == [(3, 0), (3, 12), (3, 0)]
    # Each needs a half, which is its own third and two chunks of another.
    assert nodes.restored([a, c]) == [(3, 8), (3, 8)]
    # A layout may leave a survivor idle, and then its memory serves all the same.
    assert steps(nodes.restored([b], idle=[c])) == {3}
    # The copy of a's shard was on b.
    assert steps(nodes.restored([c])) == {None}


@pytest.mark.gpu(count=2)
def test_shards_on_gpus_come_back_from_another_node(nodes):
    a, _ = nodes.after_three_snapshots(2, device="cuda")
    assert nodes.restored([a, nodes.add()], device="cuda") == [(3, 0), (3, 18)]


@pytest.mark.parametrize("fault", ["killed while it writes", "lost while it sends"])
def test_a_fault_in_mid_copy_leaves_the_snapshot_before_whole(nodes, fault):
    a, _ = nodes.after_three_snapshots(2, fault=fault)
    assert nodes.outcome.reason == "killed by SIGKILL"
    assert steps(nodes.restored([a])) == {2}


@pytest.mark.parametrize("offset", [3, 5 * MIB, 18 * MIB + 70])
def test_a_damaged_slot_gives_way_to_its_copy_and_then_to_the_snapshot_before(nodes, offset):
    """The offsets are in the header, the values and the table. Step 3 is in each first slot."""
    a, b = nodes.after_three_snapshots(2)
    flip(a, 0, offset)
    assert steps(nodes.restored([a], idle=[b])) == {3}
    flip(b, 3, offset)
    assert steps(nodes.restored([a], idle=[b])) == {2}


def test_a_lone_member_sends_its_copy_to_a_spare_and_replicas_send_none(nodes):
    _, spare = nodes.after_three_snapshots(2, members=1)
    assert steps(nodes.restored([spare])) == {3}
    _, b = nodes.after_three_snapshots(2, replicated=True)
    assert held_mib(b) == 2 * 36
    assert nodes.restored([b]) == [(3, 0)]


def test_copies_stay_inside_the_budget(nodes):
    a, b = nodes.after_three_snapshots(2, gib=3.9 * 18 / 1024)
    assert nodes.outcome == [True, True]
    assert held_mib(a) == held_mib(b) == 2 * 18


def test_a_rank_of_an_earlier_round_cannot_overwrite_a_copy(nodes):
    node = nodes.add()
    os.pwrite(node.descriptors[3], b"kept", 0)
    node.admit("the next round")
    client = MemoryClient(Links(("127.0.0.1", node.port), SECRET, 10), "round")
    with contextlib.closing(client.channel), pytest.raises(ConnectionError):
        client.empty(3)
    assert os.pread(node.descriptors[3], 9, 0) == b"kept"
