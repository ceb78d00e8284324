"""Nodes prove that they belong to the run, and a rank's messages are signed."""

import contextlib
import json
import os
import pickle
import socket
import stat
from dataclasses import replace

import psutil
import pytest
from testbed.helpers import on_ranks, until

from launch.supervisor.memory_server import MemoryServer
from launch.supervisor.rendezvous.messages import JobSpec, Report
from launch.supervisor.rendezvous.participant import Participant
from launch.supervisor.rendezvous.standing import Standing
from launch.supervisor.rendezvous.transport import serve_channels, stop_serving
from trainer.config.schema.placement import LaunchConfig
from trainer.distributed import messages
from trainer.distributed.world import init_world
from trainer.health.failures import Failure
from trainer.run.directory import RunDir
from trainer.run.lease import current_holder
from trainer.run.secret import run_secret
from trainer.utils.channel import Channel, WrongSecret
from trainer.utils.errors import InputError

SECRET = "not-a-real-secret"
SPEC = JobSpec(LaunchConfig(nodes=2, min_nodes=1, node_timeout=1), [1, 2], 1, {}, code={"a.py": ""})


@pytest.fixture
def join(tmp_path):
    with contextlib.ExitStack() as stack:

        def participant(name, secret=SECRET, spec=SPEC, **fields):
            report = Report(name, name, name, "127.0.0.1", spec.digest, **fields)
            made = Participant(spec, Standing(RunDir(tmp_path)), report, secret)
            return stack.enter_context(contextlib.closing(made))

        yield participant


@pytest.mark.parametrize(
    ("other", "complaint"),
    [
        ({"secret": "some other secret"}, "another secret"),
        ({"spec": replace(SPEC, code={"a.py": "edited"})}, r"has other code \(a.py\)"),
    ],
)
def test_a_node_with_another_secret_or_other_code_is_refused(join, other, complaint):
    first = join("first")
    until(lambda: first.plan().nodes)
    stranger = join("stranger", **other)
    with pytest.raises(InputError, match=complaint):
        until(lambda: stranger.plan().nodes, 10)
    assert first.plan().nodes == ["first"]


def test_a_newcomer_with_other_code_that_holds_the_lease_gives_way(join):
    newcomer = join("newcomer", spec=replace(SPEC, code={"a.py": "edited"}))
    until(lambda: newcomer.plan().nodes)
    veteran = join("veteran", has_trained=True)
    with pytest.raises(InputError, match="than veteran has been training with"):
        until(lambda: not newcomer.plan(), 10)
    until(lambda: veteran.plan().members == ["veteran"], 10)


def test_a_late_joiner_gets_no_old_news(join):
    first = join("first")
    round = until(lambda: first.plan().round)
    first.update(round=round, failures=[vars(Failure(0, "crash", "flat tyre"))])
    until(lambda: "flat tyre" in str(first.plan().news))
    late = join("late")
    until(lambda: late.plan().nodes)
    assert "flat tyre" not in str(late.plan().news)


def test_a_caller_without_the_secret_learns_nothing_from_either_port(join, tmp_path):
    first = join("first")
    until(lambda: first.plan().nodes)
    holder = current_holder(tmp_path)
    with contextlib.closing(MemoryServer(1)) as memory:
        for port in (memory.serve("127.0.0.1", SECRET, 5), int(holder.endpoint.split(":")[1])):
            with pytest.raises(WrongSecret):
                Channel.connect("127.0.0.1", port, "some other secret", 5)
            with socket.create_connection(("127.0.0.1", port), 5) as plain:
                plain.sendall(f'"{holder.token}"\n{json.dumps(vars(first.report))}\n'.encode())
                assert len(plain.recv(1000)) == 16  # Its random number.
                with contextlib.suppress(ConnectionResetError):
                    assert plain.recv(1000) == b""


def test_a_node_trusts_no_server_that_only_says_yes_and_no_message_twice():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        caller = socket.create_connection(listener.getsockname(), 5)
        with caller, listener.accept()[0] as impostor:
            impostor.sendall(bytes(16) + b"y" + bytes(36))
            with pytest.raises(WrongSecret):
                Channel(caller, SECRET, accepted=False)
    heard = []

    def listen(channel):
        try:
            while True:
                heard.append(channel.receive())
        except OSError as error:
            heard.append(type(error))

    listener = socket.create_server(("127.0.0.1", 0))
    serve_channels(listener, SECRET, 5, listen)
    with contextlib.closing(Channel.connect(*listener.getsockname(), SECRET, 5)) as channel:
        channel._sending_keys = iter([next(channel._sending_keys)] * 2)
        channel.send("stop")
        channel.send("stop")
        until(lambda: len(heard) == 2, 10)
    stop_serving(listener)
    assert heard == ["stop", WrongSecret]


def test_an_unsigned_pickle_is_not_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for message in (pickle.dumps(Trap()), messages.pack(Trap(), "some other secret")):
        with pytest.raises(InputError, match="not signed"):
            messages.unpack(message, SECRET)
    assert not (tmp_path / "ran").exists()


def test_the_secret_is_the_variables_or_a_file_that_only_its_owner_reads(tmp_path, monkeypatch):
    run = RunDir(tmp_path / "run")
    assert run_secret(run) == run_secret(run) != run_secret(RunDir(tmp_path / "other"))
    assert stat.S_IMODE(run.secret_file.stat().st_mode) == 0o600
    monkeypatch.setenv("PITSTOP_SECRET", SECRET)
    assert run_secret(run) == SECRET
    monkeypatch.setenv("PITSTOP_SECRET", "short")
    with pytest.raises(InputError, match="at least 16"):
        run_secret(run)


def new_connections():
    everyone = init_world("cpu")
    everyone.barrier()
    before = len(psutil.Process().net_connections())
    world = everyone.with_own_group()
    long = "x" * 1000 * world.rank
    assert world.all_gather_object(long) == ["x" * 1000 * rank for rank in range(world.size)]
    assert world.all_reduce_max([world.rank]) == [world.size - 1]
    world.barrier()
    made = len(psutil.Process().net_connections()) - before
    everyone.barrier()
    return made


def test_a_control_group_does_not_connect_all_pairs():
    """Each rank has one more socket to listen on. All pairs would be 15 connections for each."""
    first, *others = on_ranks(16, new_connections)
    assert first == 1 + 15
    assert max(others) <= 1 + 8
