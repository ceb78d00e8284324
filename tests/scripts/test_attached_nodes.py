"""Scripts that attach, on hosts in network namespaces."""

import pytest
from testbed.helpers import PITSTOP, until
from testbed.hosts import Network
from testbed.scripted import ScriptRun

pytestmark = pytest.mark.cluster
QUICK = ("launch.nodes=2", "launch.node_timeout=3", "checkpoint.every=0")


class Nodes:
    def __init__(self, network, run, *settings):
        self.network = network
        self.run = run
        self.settings = (*QUICK, *settings)
        self.hosts = {}

    def join(self):
        host = self.network.add()
        line = self.run.arguments(*self.settings)
        self.hosts[host.name] = (host, host.start(PITSTOP, *line, env=self.run.env))

    def lose(self, rank):
        host, _ = self.hosts.pop(self.run.workers()[rank]["host"])
        self.network.power_off(host)

    def assert_all_end_well(self):
        assert [process.wait(180) for _, process in self.hosts.values()] == [0] * len(self.hosts)
        assert self.run.events("finish")[-1]["complete"]


@pytest.mark.parametrize(
    ("script", "lost_rank"),
    [
        ("hf_trainer.py", 1),
        ("hf_trainer.py sft", 0),
        ("lightning_fit.py", 0),
        ("loop.py ddp noisy", 0),
        ("loop.py fsdp noisy", 1),
        ("gan.py", 1),
    ],
)
def test_a_script_loses_a_rank_and_a_node_before_any_checkpoint(tmp_path, script, lost_rank):
    run = ScriptRun(tmp_path / "script", script, {7: "kill", 15: "hold"})
    with Network(tmp_path) as network:
        # Only `run.batches` may shrink, so the others have to wait for the new node.
        may_shrink = () if script.startswith("loop") else ("launch.min_nodes=1",)
        nodes = Nodes(network, run, *may_shrink, "launch.node_timeout=5")
        nodes.join()
        nodes.join()
        until(lambda: run.is_held(15), 300)
        assert not run.checkpoints()
        nodes.lose(lost_rank)
        run.release(15)
        nodes.join()
        nodes.assert_all_end_well()
    assert run.failures() == [("crash", 1), ("node_lost", None)]
    assert run.sources() == ["snapshot", "snapshot"]
    assert set(run.column("world_size")) == {2}
    run.assert_ends_as_undisturbed()


@pytest.mark.parametrize("script", ["loop.py ddp", "loop.py fsdp"])
def test_a_loop_shrinks_and_grows_on_the_same_batches(tmp_path, script):
    run = ScriptRun(tmp_path / "script", script, {9: "hold", 14: "crawl"})
    with Network(tmp_path) as network:
        nodes = Nodes(network, run, "launch.min_nodes=1", "launch.node_timeout=5", "log.every=1")
        nodes.join()
        nodes.join()
        until(lambda: run.is_held(9), 300)
        nodes.lose(1)
        run.release(9)
        until(lambda: run.is_held(14))
        nodes.join()
        until(lambda: len(run.events("interrupted")) == 1)
        run.release(14)
        nodes.assert_all_end_well()
    sizes = run.column("world_size")
    assert (sizes[0], sizes[13], sizes[-1]) == (2, 1, 2)
    assert run.sources()[-2:] == ["snapshot", "checkpoint"]
    run.assert_ends_as_undisturbed(1e-5)
