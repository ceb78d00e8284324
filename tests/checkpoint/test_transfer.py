"""How a snapshot gets to its holder and back: several at once, and over links that fail."""

import contextlib
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from testbed.helpers import PITSTOP, assert_identical, until

from launch.supervisor.memory_server import MemoryServer
from trainer.checkpoint.snapshots.memory import NodeMemory
from trainer.checkpoint.snapshots.slots import LocalSlot

SECRET = "not-a-real-secret"
WORLD = SimpleNamespace(secret=SECRET)
HEADER = 40
DATA = os.urandom(3_000_001)
# The two slots of a node with one rank that take copies.
FIRST, SECOND = 3, 4


class Holder(MemoryServer):
    """It is advertised at 127.0.0.1, where it is slow to answer, and also has `others`."""

    def __init__(self, *others):
        super().__init__(1)
        servers = [["127.0.0.1", self.serve("127.0.0.1", SECRET, 60, others)]]
        self.memory = NodeMemory([], servers, "round", 60)
        self.admit("round")

    def _answer(self, channel):
        time.sleep(0.5 * (len(self._listeners) > 1 and link_of(channel) == "127.0.0.1"))
        super()._answer(channel)

    def held(self, slot):
        return os.pread(self.descriptors[slot], 2 * len(DATA), 0)


def link_of(channel):
    return channel.socket.getsockname()[0]


@pytest.fixture
def holder():
    with contextlib.ExitStack() as stack:
        yield lambda *others: stack.enter_context(contextlib.closing(Holder(*others)))


@pytest.fixture
def send(tmp_path):
    """Sends DATA to a slot, and gives the address at which it arrived."""
    (tmp_path / "slot").write_bytes(DATA)

    def send(node, slot):
        with (tmp_path / "slot").open("rb") as file, node.memory.connect(0, WORLD) as client:
            client.write(slot, file.fileno(), HEADER)
            return client.channel.socket.getpeername()[0]

    return send


@contextlib.contextmanager
def half_sent(node, slot):
    """A write that has stalled half way. It gives a function that tries to finish it."""
    half = len(DATA) // 2
    with node.memory.connect(0, WORLD) as client:
        channel = client.channel
        channel.send(client._write_request(slot, b"h" * HEADER, len(DATA)))
        channel.socket.sendall(b"x" * half)
        until(lambda: node.held(slot).count(b"x") == half)
        yield lambda: (
            channel.socket.sendall(b"x" * (len(DATA) - HEADER - half)),
            channel.receive(),
        )


def test_a_copy_does_not_wait_for_the_memory_of_another(holder, send, monkeypatch):
    node = holder()
    waiting, go_on = threading.Event(), threading.Event()
    resize = os.ftruncate

    def slow_resize(descriptor, size):
        if descriptor == node.descriptors[FIRST]:
            waiting.set()
            go_on.wait(30)
        resize(descriptor, size)

    monkeypatch.setattr(os, "ftruncate", slow_resize)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(send, node, FIRST)
        assert waiting.wait(30)
        send(node, SECOND)
        assert (len(node.held(FIRST)), node.held(SECOND)) == (HEADER, DATA)
        go_on.set()
        first.result()
    assert node.held(FIRST) == DATA


def test_a_new_round_cuts_off_a_copy_that_is_under_way(holder):
    node = holder()
    with half_sent(node, FIRST) as finish:
        node.admit("the next round")
        before = node.held(FIRST)
        with pytest.raises(ConnectionError):
            finish()
    assert node.held(FIRST) == before
    assert before.startswith(bytes(HEADER))


def test_a_copy_takes_the_slot_from_one_that_is_stuck(holder, send):
    node = holder()
    with half_sent(node, FIRST) as finish:
        send(node, FIRST)
        with pytest.raises(ConnectionError):
            finish()
    assert node.held(FIRST) == DATA


def test_a_link_that_breaks_in_mid_transfer_loses_neither_a_copy_nor_a_read(
    holder, send, monkeypatch
):
    node = holder("127.0.0.2")
    assert send(node, SECOND) == "127.0.0.2"
    sendfile = socket.socket.sendfile

    def breaking(connection, file, offset, count):
        if "127.0.0.2" not in (connection.getsockname()[0], connection.getpeername()[0]):
            return sendfile(connection, file, offset, count)
        sendfile(connection, file, offset, count // 2)
        breaks.append(count)
        raise ConnectionResetError

    breaks = []
    monkeypatch.setattr(socket.socket, "sendfile", breaking)
    assert send(node, FIRST) == "127.0.0.1"
    assert node.held(FIRST) == DATA
    fetched = bytearray(len(DATA) + 9)
    with NodeMemory([], node.memory.servers).connect(0, WORLD) as client:
        assert client.read_at(FIRST, memoryview(fetched), 0) == len(DATA)
    assert fetched == DATA + bytes(9)
    assert len(breaks) == 2


def test_a_copy_never_goes_to_another_node_that_answers_at_the_holders_address(holder, send):
    node, other = holder(), holder()
    node._listeners += other._listeners
    send(node, FIRST)
    assert (node.held(FIRST), other.held(FIRST)) == (DATA, b"")


@pytest.mark.parametrize(("damaged", "source"), [(1, "snapshot"), (2, "checkpoint")])
def test_damage_that_shows_while_reading_gives_way_to_an_older_state(
    damaged, source, text, new_run, tmp_path
):
    recipe = (*text, "strategy=fsdp", "train.steps=40", "eval.every=0", "launch.max_restarts=1")
    fault = ("task._target_=testbed.slots.Damaging", f"task.newest={damaged}")
    run = new_run().train(*recipe, "train.stop_at=1", ranks=2)
    run.train(*recipe, *fault, f"task.marker={tmp_path}/struck", ranks=2)
    older, newer = map(int, (tmp_path / "struck").read_text().split())
    resume = run.events("resume")[-1]
    assert (resume["source"], resume["step"]) == (source, older if damaged == 1 else 1)
    assert resume["step"] < newer
    assert len(run.events("snapshot_rejected")) == damaged
    assert_identical(run, new_run().train(*recipe, ranks=2))


@pytest.mark.cluster
def test_copies_take_the_fast_network_while_it_works(cluster):
    """The host names are on a slow network. The second is dead, and the third is fast."""
    nodes = cluster(0, "launch.nodes=2", "launch.min_nodes=1", "strategy=fsdp")
    network = nodes.network
    for _ in range(2):
        host = network.add()
        host.throttle("eth0", "100mbit")
        network.plug(host, 1)
        network.cut_off(host, 1)
        network.plug(host, 2)
        nodes.hosts[host.name] = host
        arguments = nodes.run.arguments(*nodes.overrides, *nodes.settings)
        nodes.supervisors[host.name] = host.start(PITSTOP, *arguments)
    nodes.training_on(2)
    holder = nodes.coordinator()
    (sender,) = (host for host in nodes.hosts.values() if host is not holder)

    def wait_for_a_new_copy():
        """Gives its step and its size."""
        seen = nodes.run.step

        def found():
            for path in nodes.slots(holder)[FIRST:]:
                with path.open("rb") as file:
                    if (name := LocalSlot(file.fileno()).name()) and name.step > seen + 1:
                        return name.step, path.stat().st_size
            return None

        return until(found, 60)

    wait_for_a_new_copy()
    before = sender.sent("eth2")
    _, size = wait_for_a_new_copy()
    assert sender.sent("eth2") - before >= size
    network.cut_off(sender, 2)
    step, _ = wait_for_a_new_copy()
    nodes.run.advance(2)
    nodes.power_off(sender)
    nodes.training_on(1)
    nodes.stop()
    (resume,) = nodes.run.events("resume")
    assert resume["source"] == "snapshot"
    assert resume["step"] >= step
    nodes.assert_same_losses()
