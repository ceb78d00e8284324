"""Many agents meeting, with no ranks under them."""

import contextlib
import json
import os
import signal
import socket
import time
from multiprocessing import get_context

import pytest
from testbed.helpers import until

from launch.supervisor import job_spec
from launch.supervisor.rendezvous import address
from launch.supervisor.rendezvous.coordinator import Coordinator
from launch.supervisor.rendezvous.messages import JobSpec, Plan, Report
from launch.supervisor.rendezvous.participant import Participant
from launch.supervisor.rendezvous.restarts import Restarts
from launch.supervisor.rendezvous.standing import Standing
from trainer.config.compose import compose
from trainer.config.schema.placement import LaunchConfig
from trainer.health.failures import Failure
from trainer.run.directory import RunDir
from trainer.run.lease import Lease, LeaseWatcher, current_holder
from trainer.utils.errors import InputError

SECRET = "not-a-real-secret"
ONE, NINE = (LaunchConfig(max_restarts=limit) for limit in (1, 9))


def agent(folder, name):
    """A supervisor's side of the rendezvous. It writes down each round that it is seated in."""
    spec = JobSpec(LaunchConfig(nodes=64, min_nodes=62, node_timeout=3), [62, 63, 64], 1, {})
    participant = Participant(
        spec,
        Standing(RunDir(folder / "run")),
        Report(name, name, name, "127.0.0.1", spec.digest),
        SECRET,
    )
    while True:
        plan = participant.plan(1)
        if plan.has_member(name) and plan.round != participant.report.round:
            participant.update(round=plan.round, state="running")
            (folder / f"{name}.new").write_text(json.dumps(vars(plan)))
            (folder / f"{name}.new").rename(folder / name)
        elif plan.action != "run" and participant.report.state == "running":
            participant.update(state="interrupted")


@pytest.mark.slow
def test_64_agents_meet_and_meet_again_with_state_that_does_not_grow(tmp_path):
    processes = {
        f"n{n:02}": get_context("forkserver").Process(target=agent, args=(tmp_path, f"n{n:02}"))
        for n in range(64)
    }

    def agreed():
        with contextlib.suppress(FileNotFoundError):
            plans = [json.loads((tmp_path / name).read_text()) for name in processes]
            one_round = len({plan["round"] for plan in plans}) == 1
            return one_round and sorted(plans[0]["members"]) == list(processes) and plans[0]

    def state():
        files = sum(file.stat().st_size for file in (tmp_path / "run").iterdir())
        return files, len(os.listdir(f"/proc/{current_holder(tmp_path / 'run').pid}/fd"))  # noqa: PTH208

    everyone = list(processes.values())
    try:
        for process in everyone:
            process.start()
        first = until(agreed)
        before = state()
        time.sleep(5)
        assert state() == before
        # Frozen, so that not even a closed connection tells.
        os.kill(processes.pop(first["nodes"][-1]).pid, signal.SIGSTOP)
        until(agreed)
        os.kill(processes.pop(first["nodes"][0]).pid, signal.SIGSTOP)  # The coordinator.
        last = until(agreed)
        assert len(json.dumps(last)) < len(json.dumps(first)) + 600
        assert [file.name for file in (tmp_path / "run").iterdir()] == ["lease.2"]
    finally:
        for process in everyone:
            process.kill()


@pytest.mark.parametrize(
    ("last_to_report", "seconds", "members"), [("c", 1, "xbc"), ("b", 4, "xby")]
)
def test_a_new_coordinator_waits_a_while_for_survivors_before_it_seats_spares(
    tmp_path, last_to_report, seconds, members
):
    spec = JobSpec(LaunchConfig(nodes=3, node_timeout=3), [3], 1, {})
    last = Plan("run", "round", members=list("abc"), nodes=list("abcxy"))
    now = 0
    lease = Lease.claim(LeaseWatcher(tmp_path, 3))
    coordinator = Coordinator(spec, Standing(RunDir(tmp_path)), lease.fence, lambda: now, last)

    def report(node):
        return coordinator.handle_report(Report(node, node, node, "127.0.0.1", spec.digest))

    assert [report(node).action for node in "xyb"] == ["wait"] * 3
    now = seconds
    assert report(last_to_report).members == list(members)
    lease.release()


def test_only_node_counts_that_fit_the_layout_are_used(text):
    layout = ("strategy=fsdp", "strategy.pp=2", "train.device=cpu", "run.dir=x")
    spec = job_spec.training_spec(compose([*text, *layout, "launch.nodes=6", "launch.min_nodes=1"]))
    assert [spec.largest_node_count(nodes) for nodes in range(1, 9)] == [0, 2, 2, 4, 4, 6, 6, 6]
    with pytest.raises(InputError, match="multiple of 2"):
        job_spec.training_spec(compose([*text, *layout, "launch.nodes=3", "launch.min_nodes=2"]))


def test_an_error_that_repeats_on_one_node_is_tried_without_it_once():
    restarts = Restarts()
    verdicts = [
        restarts.judge(Failure(0, "crash", "", 7, node=node, error="RuntimeError"), NINE, True)
        for node in "aab"
    ]
    assert [bool(verdict) for verdict in verdicts] == [False, False, True]
    assert restarts.unreliable(LaunchConfig()) == {"a"}


def test_failed_saves_and_starts_with_checkpoints_between_them_do_not_add_up():
    restarts = Restarts()
    for saved in range(100, 1000, 100):
        assert not restarts.judge(Failure(0, "save", "", saved + 50), ONE, False, saved)
    for saved in range(1000, 1500, 100):
        assert not restarts.judge(Failure(0, "crash", "", error="RuntimeError"), ONE, False, saved)
    assert restarts.judge(Failure(0, "crash", "", error="RuntimeError"), NINE, False, 1400)


def test_a_node_whose_supervisor_is_stuck_leaves_so_that_the_others_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr("launch.supervisor.rendezvous.participant._STUCK_SECONDS", 1.0)
    spec = JobSpec(LaunchConfig(nodes=2, min_nodes=1, node_timeout=1), [1, 2], 1, {})
    with contextlib.ExitStack() as stack:
        links = {}
        for name in ("stuck", "sound"):
            report = Report(name, name, name, "127.0.0.1", spec.digest)
            links[name] = Participant(spec, Standing(RunDir(tmp_path)), report, SECRET)
            stack.callback(links[name].close)
            until(lambda name=name: name in links[name].plan().nodes)
        until(lambda: links["sound"].plan().members == ["sound"], 30)
        assert links["sound"].plan().nodes == ["sound"]


def test_the_failure_that_shuts_a_node_out_does_not_end_the_run():
    restarts = Restarts()
    verdicts = [
        restarts.judge(Failure(0, "hang", "", node=node), LaunchConfig(), True) for node in "baaab"
    ]
    assert [bool(verdict) for verdict in verdicts] == [False] * 4 + [True]


def test_an_address_must_be_this_nodes_own():
    assert address.advertised("localhost") == "127.0.0.1"
    socket.create_server((address.advertised("127.0.0.2"), 0)).close()
    with pytest.raises(InputError, match="is not this node's"):
        address.advertised("203.0.113.7")
