"""Several nodes, as hosts in network namespaces."""

import signal
import sys

import pytest
from testbed.helpers import assert_identical, family, until
from testbed.hosts import Network
from testbed.nodes import RECIPE

pytestmark = pytest.mark.cluster


def test_the_coordinator_is_powered_off_and_replaced(cluster):
    nodes = cluster(2, "launch.nodes=2", "launch.min_nodes=1")
    nodes.training_on(2)
    lost = nodes.coordinator()
    nodes.power_off(lost)
    nodes.after(1)
    assert lost not in nodes.training_on(1)
    assert nodes.join() in nodes.training_on(2)
    nodes.stop()
    assert (nodes.lost(), len(nodes.run.failures())) == ([lost.name], 1)
    assert nodes.sources()[-2:] == ["replica", "checkpoint"]
    nodes.assert_same_losses()


def test_a_node_that_wakes_after_a_stop_and_a_later_launch_changes_nothing(cluster):
    nodes = cluster(2, "launch.nodes=2", "launch.min_nodes=1")
    sleeper = next(host for host in nodes.training_on(2) if host is not nodes.coordinator())
    frozen = family(nodes.supervisor(sleeper))
    for process in frozen:
        process.suspend()
    supervisor = nodes.supervisors.pop(sleeper.name)
    nodes.stop()
    run = nodes.run
    assert int(run.checkpoints()[-1].name[5:]) == run.step
    run.train(*nodes.overrides, "optimizer.lr=1e-4", f"train.stop_at={run.step + 2}")
    before = run.fingerprint()
    for process in (*frozen, supervisor):  # nsenter stops when its child does.
        process.resume()
    assert supervisor.wait(60) == 0
    assert {name for name, _ in before.items() ^ run.fingerprint().items()} <= {
        str(log) for log in run.path.glob("logs/*")
    }


def test_a_spare_takes_over_and_the_weights_are_bit_identical(cluster):
    nodes = cluster(3, "launch.nodes=2", "launch.max_node_failures=2")
    flaky = nodes.training_on(2)[1]
    until(nodes.spares_are_idle)
    for count in (1, 2):
        assert nodes.training_on(2)[1] is flaky
        (rank,) = nodes.ranks(flaky)
        rank.send_signal(signal.SIGKILL if count == 1 else signal.SIGSTOP)
        nodes.after(count)
    sound = nodes.training_on(2)
    assert flaky not in sound
    assert nodes.run.events("nodes")[-1]["shut_out"] == [flaky.name]
    # Rather than nobody, it is used after all.
    nodes.power_off(sound[0])
    nodes.after(3)
    assert flaky in nodes.training_on(2)
    nodes.stop()
    assert nodes.run.failures() == [("crash", 1), ("hang", 1), ("node_lost", None)]
    assert {event["source"] for event in nodes.run.events("resume")} == {"replica"}
    assert_identical(nodes.run, nodes.unbroken(ranks=2))


def test_a_partition_with_the_coordinator_on_the_smaller_side_heals(cluster):
    nodes = cluster(
        3, "launch.nodes=3", "launch.min_nodes=2", "strategy=fsdp", "checkpoint.every=4"
    )
    nodes.training_on(3)
    host = nodes.coordinator()
    nodes.network.cut_off(host)
    assert host not in nodes.training_on(2)
    nodes.network.reconnect(host)
    nodes.training_on(3)
    nodes.stop()
    nodes.assert_same_losses()


def test_nodes_meet_at_an_endpoint_and_below_the_minimum_give_up(cluster):
    nodes = cluster(
        2, "launch.nodes=2", "launch.endpoint=10.77.0.2:29400", "launch.join_timeout=25"
    )
    nodes.training_on(2)
    assert nodes.coordinator().address == "10.77.0.2"
    stranger = nodes.join("optimizer.lr=0.5")
    assert nodes.supervisors[stranger.name].wait(60) == 2
    assert "optimizer.lr is 0.0002 there and 0.5 here" in stranger.output()
    # One node is evicted. All save, it leaves, and the other waits for its replacement.
    (evicted,) = nodes.supervisors["n2"].children()
    evicted.terminate()
    assert nodes.supervisors["n2"].wait(60) == 75
    assert int(nodes.run.checkpoints()[-1].name[5:]) == nodes.run.step
    assert nodes.supervisors["n1"].wait(60) == 1
    assert "1 of the 2 nodes needed are here" in nodes.hosts["n1"].output().splitlines()[-1]
    assert not nodes.run.failures()


def test_torchrun_on_two_hosts_restarts_and_resumes(text, new_run, tmp_path):
    run = new_run()
    overrides = (*text, *RECIPE, "train.stop_at=12", "checkpoint.every=4")
    fault = ("task.how=kill", "task.at=10", f"task.marker={tmp_path}/struck")
    with Network(tmp_path) as network:
        hosts = [network.add() for _ in range(2)]
        launchers = [
            host.start(
                *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=2"),
                *("--rdzv-backend=c10d", "--rdzv-endpoint=10.77.0.1:29400"),
                *(f"--rdzv-conf=is_host={host is hosts[0]}", f"--local-addr={host.address}"),
                *("-m", "trainer", *run.arguments(*overrides, *fault, "launch.node_timeout=3")[1:]),
                env={"GLOO_SOCKET_IFNAME": "eth0"},
            )
            for host in hosts
        ]
        assert [launcher.wait(240) for launcher in launchers] == [0, 0]
    assert (tmp_path / "struck").exists()
    assert_identical(run, new_run().train(*overrides, ranks=2))
