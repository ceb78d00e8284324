"""Nodes that hold the only shard of their kind are powered off, as hosts in network namespaces."""

import os

import pytest
from testbed.cgroups import memory_cgroups
from testbed.helpers import assert_identical, until

pytestmark = pytest.mark.cluster


def after_a_snapshot(nodes, count):
    """The hosts that train, once a snapshot has had the time to reach its holders."""
    hosts = nodes.training_on(count)
    nodes.run.advance(6)
    return hosts


def test_each_node_in_turn_is_lost_one_in_mid_copy_and_the_weights_are_bit_identical(
    cluster, tmp_path
):
    stalling = ("task._target_=testbed.faults.HalfSent", f"task.folder={tmp_path}")
    nodes = cluster(6, "launch.nodes=3", "strategy=fsdp", *stalling)
    for position in range(3):
        host = after_a_snapshot(nodes, 3)[position]
        if position == 1:
            (tmp_path / f"{host.name}.cue").touch()
            until((tmp_path / f"{host.name}.stalled").exists)
        nodes.power_off(host)
        nodes.after(position + 1)
    nodes.training_on(3)
    assert not nodes.run.checkpoints()
    nodes.stop()
    assert (len(nodes.lost()), nodes.sources()) == (3, ["snapshot"] * 3)
    assert_identical(nodes.run, nodes.unbroken("strategy=fsdp", ranks=3))
    secret = (nodes.run.path / "secret").read_text()
    written = [file for file in tmp_path.rglob("*") if file.is_file() and file.name != "secret"]
    assert not [file for file in written if secret.encode() in file.read_bytes()]


def test_hosts_as_full_as_1_tb_with_70b_on_64_gpus_survive_a_lost_one_by_default(cluster):
    layers, width = 8, 256
    model = (f"model.layers={layers}", f"model.width={width}", "train.global_batch=2")
    # With AdamW's moments, a weight takes 12 bytes. A node of eight has an eighth of 70.55 billion.
    shards = 12 * (12 * layers * width**2) / 2
    limit = shards * 1e12 / (12 * 70.55e9 / 8)
    nodes = cluster(0, *model, "strategy=fsdp", "launch.nodes=2", "launch.min_nodes=1")
    groups = nodes.network.enter_context(memory_cgroups(os.getpid(), ("n1", "n2"), limit))
    confined = ("callbacks.c._target_=testbed.cgroups.Confined", f"callbacks.c.folder={groups}")
    survivor, lost = nodes.join(*confined), nodes.join(*confined)

    def charged(file):
        return dict(map(str.split, (groups / survivor.name / file).read_text().splitlines()))

    nodes.run.advance(1)
    # Two snapshots of its own, and two of the other's.
    until(lambda: int(charged("memory.stat")["shmem"]) == pytest.approx(4 * shards, rel=0.03))
    nodes.power_off(lost)
    nodes.after(1)
    reached = nodes.run.step
    until(lambda: nodes.run.step > reached)
    nodes.stop()
    assert (nodes.lost(), len(nodes.run.failures()), nodes.sources()) == (["n2"], 1, ["snapshot"])
    assert charged("memory.oom_control")["oom_kill"] == "0"
    assert "go back to a checkpoint" not in nodes.run.log()
    nodes.assert_same_losses(*model)


def test_zero_3_shrinks_from_memory_and_without_the_holder_of_a_copy_from_disk(cluster):
    layout = ("strategy=deepspeed", "strategy.zero=3", "launch.min_nodes=1")
    nodes = cluster(3, *layout, "launch.nodes=3")
    nodes.power_off(after_a_snapshot(nodes, 3)[1])
    nodes.after(1)
    nodes.training_on(2)
    assert nodes.sources()[-1] == "snapshot"
    nodes.join()  # The run saves, and grows.
    *lost, last = after_a_snapshot(nodes, 3)
    for host in lost:
        nodes.power_off(host)
    assert nodes.training_on(1) == [last]
    assert nodes.sources()[-1] == "checkpoint"
    assert "the nodes that are left lack part of the snapshot" in nodes.run.log()
    reached = nodes.run.events("failure")[-1]["step"]
    until(lambda: nodes.run.step > reached + 2)
    nodes.stop()
    nodes.assert_same_losses()


def test_split_contexts_and_experts_go_on_from_memory_on_a_spare_and_on_fewer_nodes(cluster):
    model = ("model=llama", "model.experts=4", "model.hidden=16", "optimizer=muon")
    layout = ("strategy=fsdp", "strategy.cp=2", "strategy.ep=2")
    nodes = cluster(5, *model, *layout, "launch.nodes=4", "launch.min_nodes=2")
    for lost in (1, 2):
        nodes.power_off(after_a_snapshot(nodes, 4)[lost])
        nodes.after(lost)
    nodes.training_on(2)
    nodes.stop()
    assert nodes.sources() == ["snapshot"] * 2
    nodes.assert_same_losses(*model)


def test_a_newcomer_with_other_data_is_refused_and_the_run_goes_on(cluster, corpus, tmp_path):
    nodes = cluster(1, "launch.nodes=2", "launch.min_nodes=1", "launch.max_restarts=0")
    nodes.training_on(1)
    (tmp_path / "other").mkdir()
    other = tmp_path / "other" / corpus.name
    other.write_text(corpus.read_text().replace("box", "lap", 1))
    stranger = nodes.join(f"data.path={other}")
    assert nodes.supervisors.pop(stranger.name).wait(90) == 2
    assert stranger not in nodes.training_on(1)
    (refused,) = nodes.run.events("node_refused")
    assert (
        f"on n2 sees other data ({corpus.name} has changed) than the ranks on n1"
        in refused["reason"]
    )
    assert refused["reason"] in stranger.output()
    nodes.stop()
    assert not nodes.run.failures()
    nodes.assert_same_losses()


def test_no_node_exits_as_saved_after_a_signal_and_a_failed_save(cluster, tmp_path):
    nodes = cluster(2, "launch.nodes=2", "strategy=fsdp", f"checkpoint.dir={tmp_path}/saves")
    hosts = nodes.training_on(2)
    (tmp_path / "saves").rename(tmp_path / "away")
    for supervisor in [nodes.supervisor(host) for host in hosts]:
        supervisor.terminate()
    assert [process.wait(60) for process in nodes.supervisors.values()] == [1, 1]
    assert all(f"{nodes.run.step} step(s) from the start are lost" in h.output() for h in hosts)


def test_the_spare_of_a_lone_node_is_warm(cluster, tmp_path):
    """Each host has caches of its own. A callback writes down what the compiler has found there."""
    counting = ("callbacks.count._target_=testbed.faults.CacheHits", "train.compile=true")
    nodes = cluster(0, "launch.nodes=1", "launch.spares=1", "data.tokenizer=char", *counting)

    def join(name):
        folders = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "PITSTOP_CACHE": "data"}
        return nodes.join(env={key: f"{tmp_path}/{name}/{one}" for key, one in folders.items()})

    first = join("first")
    until(lambda: nodes.run.step, 600)
    spare = join("spare")
    until(lambda: list(tmp_path.glob("spare/data/**/part.json")))
    after_a_snapshot(nodes, 1)
    nodes.power_off(first)
    nodes.after(1)
    assert nodes.training_on(1) == [spare]
    nodes.stop()
    assert nodes.sources() == ["snapshot"]
    rows = nodes.run.rows("compiled")
    assert rows[0]["compiled"] == rows[-1]["cached"] > 0
    assert rows[0]["cached"] == rows[-1]["compiled"] == 0
