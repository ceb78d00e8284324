"""Once a launch has trained, whatever is wrong with one node costs only that node."""

import contextlib
import sys
from dataclasses import asdict, replace

import pytest
from testbed.helpers import assert_compiled, assert_near_curve, command, started, until
from testbed.nvml_stand_in import Card

from launch.supervisor.rendezvous.coordinator import Coordinator
from launch.supervisor.rendezvous.messages import JobSpec, Plan, Report
from launch.supervisor.rendezvous.standing import Standing
from trainer.config.schema.placement import LaunchConfig
from trainer.health import failures
from trainer.run.directory import RunDir
from trainer.run.lease import Lease
from trainer.utils.errors import InputError, NodeFault


class Nodes:
    """The real coordinator, with nodes of one rank that the test plays. Two of them train."""

    def __init__(self, folder, lease, names, launch):
        counts = [launch.nodes]
        self.spec = JobSpec(launch, counts, 1, {})
        standing = Standing(RunDir(folder))
        self.coordinator = Coordinator(self.spec, standing, lease.fence, lambda: 0, Plan())
        self.reports = {name: Report(name, name, name, name, self.spec.digest) for name in names}
        self.plans = {}
        self.exchange()

    def exchange(self):
        for name, report in [*self.reports.items()] * 2:
            if name in self.reports:
                self.plans[name] = self.coordinator.handle_report(report)
            if self.plans[name].action == "refuse":
                self.reports.pop(name, None)
        return self.coordinator.plan

    def report(self, **fields):
        plan = self.coordinator.plan
        for name in plan.members:
            self.reports[name] = replace(self.reports[name], round=plan.round, **fields)

    def train(self, step):
        self.report(state="running", step=step, failures=[], has_trained=True)
        return self.exchange()

    def fail(self, rank, step, error):
        self.report(state="ready", step=step, failures=[])
        name = self.coordinator.plan.members[rank]
        failure = asdict(failures.from_exception(rank, step, error))
        self.reports[name] = replace(self.reports[name], failures=[failure])
        return self.exchange()


@pytest.fixture
def trained(tmp_path):
    """Makes nodes that have trained to step 5, and have started again after a crash."""

    def make(names, nodes=2):
        launch = LaunchConfig(nodes=nodes, spares=len(names) - nodes)
        made = Nodes(tmp_path, lease, names, launch)
        made.train(5)
        made.fail(nodes - 1, 5, RuntimeError("CUDA error: unspecified launch failure"))
        return made

    lease = Lease.take(tmp_path, 30)
    yield make
    lease.release()


@pytest.mark.parametrize(
    ("step", "error"),
    [(0, NodeFault("no GPU")), (0, InputError("no file")), (7, InputError("cut"))],
)
def test_a_broken_node_serves_its_snapshots_until_the_spare_has_taken_over(trained, step, error):
    nodes = trained("abc")
    assert nodes.fail(1, step, error).members == ["a", "c"]
    assert [address for address, _ in nodes.plans["b"].servers] == ["a", "c", "b"]
    assert nodes.train(8).action == "run"
    assert (nodes.plans["b"].action, nodes.plans["b"].exit_code) == ("refuse", 1)


def test_a_broken_coordinator_stays_so_that_the_others_need_no_restart(trained):
    nodes = trained("abc")
    round_ = nodes.fail(0, 0, NodeFault("no GPU")).round
    assert (nodes.train(8).round, nodes.plans["a"].members) == (round_, ["c", "b"])


@pytest.mark.parametrize("error", [NodeFault("no GPU"), InputError("no file")])
def test_without_a_spare_it_leaves_at_once_and_the_others_wait(trained, error):
    nodes = trained("ab")
    nodes.fail(1, 0, error)
    assert [nodes.plans[name].action for name in "ab"] == ["wait", "refuse"]


@pytest.mark.parametrize(("job", "code"), [("", 1), ("slurm", 75), ("k8s/default/job/a", 1)])
def test_a_lone_node_exits_so_that_its_scheduler_tries_again(trained, monkeypatch, job, code):
    monkeypatch.setenv("PITSTOP_JOB", job)
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    plan = trained("a", nodes=1).fail(0, 0, NodeFault("no GPU"))
    assert plan.exit_code == code
    assert plan.message.endswith("no GPU; 5 step(s) from the start are lost")


@pytest.mark.parametrize("second", [0, 1])
def test_bad_input_that_another_node_finds_too_ends_the_run(trained, second):
    nodes = trained("abcd")
    nodes.fail(1, 7, InputError("record 9 is cut"))
    assert nodes.fail(second, 7, InputError("record 9 is cut")).exit_code == 2
    assert {plan.exit_code for plan in nodes.plans.values()} == {2}


def test_bad_input_on_several_nodes_or_in_mid_step_with_no_spare_is_never_retried(trained):
    everywhere = InputError("no file")
    everywhere.on_several_nodes = True
    assert trained("abc").fail(0, 0, everywhere).exit_code == 2
    assert trained("ab").fail(0, 7, InputError("record 9 is cut")).exit_code == 2


# `pitstop`, whose supervisor has a stand-in for NVML if the first argument names a card.
WITH_CARD = (
    "import sys, pynvml, launch.cli; from testbed.nvml_stand_in import Card, Library\n"
    "if card := sys.argv.pop(1): pynvml.nvmlLib = Library(Card(card))\n"
    "sys.exit(launch.cli.main(sys.argv[1:]))"
)


@contextlib.contextmanager
def node_and_spare(run, overrides, ranks, card=""):
    """Two supervisors on this machine. Only the first one's GPU can be lost, or has sensors."""
    gate = run.path.with_name("spare_is_here")  # Or a quick node would fail before that.
    task = ("task._target_=testbed.faults.Gated", f"task.gate={gate}")
    launch = (*task, *overrides, "launch.spares=1", "launch.check=false")

    def start(number, card, env):
        arguments = run.arguments(*launch, f"launch.address=127.0.0.{number}", ranks=ranks)
        log = run.path.with_name(f"node{number}.log")
        return started(sys.executable, "-c", WITH_CARD, card, *arguments, log=log, env=env)

    with start(1, card, {"EMULATED_GPU_LOST": str(run.path.with_name("lost"))}) as node:
        log = run.path.with_name("node1.log")
        until(lambda: "training on" in log.read_text() or node.poll() is not None)
        with start(2, "", None) as spare:
            until(lambda: any(one.status == "ESTABLISHED" for one in spare.net_connections()))
            gate.touch()
            yield node, spare


@pytest.mark.emulated
@pytest.mark.newest_torch
def test_shakespeare_on_the_tuned_path_loses_a_gpu_and_ends_on_a_spare(prose, new_run, tmp_path):
    recipe = ("experiment=shakespeare", f"data.path={prose}", "train.stop_at=20", "eval.samples=48")
    fault = ("task.how=lose_gpu", "task.at=15")
    on_gpus = ("train.device=cuda", "strategy=fsdp", *fault, f"task.marker={tmp_path}/struck")
    run = new_run()
    with node_and_spare(run, (*recipe, *on_gpus), ranks=2) as (node, spare):
        assert spare.wait(600) == 0
        assert node.wait(60) == 0  # It has stayed, as it was the coordinator.
    assert run.failures() == [("crash", 1)]
    assert "it had 2, and shows 1" in run.events("node_refused")[0]["reason"]
    assert [event["source"] for event in run.events("resume")] == ["snapshot"]
    assert "bfloat16" in run.log()
    assert "attention runs on cuDNN" in run.log()
    assert_compiled(run)
    assert_near_curve(run, new_run().train(*recipe), 2e-2)


@pytest.mark.emulated
@pytest.mark.newest_torch
def test_an_xid_reaches_the_coordinator_without_a_finished_step(text, new_run, tmp_path):
    card = Card(tmp_path / "card.json")
    stall = ("task.how=stall", "task.at=4", "task.rank=0")
    overrides = (*text, *stall, f"task.marker={tmp_path}/struck", "launch.hang_timeout=15")
    overrides += ("train.device=cuda", "train.compile=false", "train.steps=6")
    run = new_run()
    with node_and_spare(run, overrides, 1, card.file) as (_, spare):
        until((tmp_path / "struck").exists)
        card.set(xids=[79])
        assert spare.wait(300) == 0
    (benched,) = run.events("node_benched")
    assert "Xid 79" in benched["reason"]
    assert run.step == 6


@pytest.mark.emulated
def test_a_node_that_has_lost_its_only_gpu_does_not_go_on_with_its_cpu(text, new_run, tmp_path):
    fault = ("task._target_=testbed.faults.Paced", "task.how=lose_gpu", "task.at=9", "task.rank=0")
    run = new_run()
    line = run.arguments(*text, *fault, "train.device=auto", "train.compile=false")
    lossy = {"EMULATED_GPUS": "1", "EMULATED_GPU_LOST": f"{tmp_path}/lost"}
    done = command(sys.executable, "-m", "launch", *line, cwd=tmp_path, env=lossy, code=1)
    assert "it had 1, and shows 0" in done.stderr
