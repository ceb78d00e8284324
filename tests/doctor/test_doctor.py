"""`pitstop doctor` names what is wrong, and where."""

import copy
import json

import pytest
import torch
from testbed.helpers import PITSTOP
from testbed.hosts import Network

from launch import cli
from launch.doctor import probes
from launch.doctor.file_rendezvous import partner
from launch.doctor.findings import judge
from launch.supervisor import network
from trainer.config.compose import compose
from trainer.distributed.world import World

GPU = {
    "name": "H100",
    "tflops": 700,
    "peak_tflops": 989,
    "correct": True,
    "driver": "570",
    "fault": None,
}
NODE = {
    "versions": {"torch": "2.11.0"},
    "devices": [GPU, dict(GPU)],
    "ports": [
        {"name": "mlx5_0:1", "layer": "InfiniBand", "state": "ACTIVE", "gbit_per_s": 400},
        {"name": "mlx5_1:1", "layer": "InfiniBand", "state": "DOWN", "gbit_per_s": 10},
    ],
    "shm_gib": 100,
    "open_files": None,
    "locked_bytes": None,
    "storage": {"path": "/runs", "type": "lustre", "free_gib": 999, "gb_per_s": 2},
}


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        (("versions", "torch"), "2.12.0", "has torch 2.12.0, and others 2.11.0"),
        (("devices", 0, "driver"), "550", "has driver 550"),
        (("devices", 1, "tflops"), 500, "device 1: does 500 TFLOP/s"),
        (("devices", 1, "correct"), False, "wrong products"),
        (("devices", 1, "fault"), ["Xid 79", "drain it"], "Xid 79"),
        (("devices",), [GPU], "has 1 devices, and others 2"),
        (("ports", 0, "state"), "DOWN", "mlx5_0:1 is DOWN"),
        (("ports", 0, "gbit_per_s"), 100, "runs at 100 Gb/s"),
        (("shm_gib",), 1 / 16, "64 MiB"),
        (("locked_bytes",), 8 << 20, "locked memory"),
        (("storage", "type"), "overlay", "goes with the machine"),
    ],
)
def test_each_fault_is_put_down_to_its_node_with_advice(place, value, message):
    nodes = [copy.deepcopy(NODE) | {"host": f"n{n}"} for n in range(3)]
    assert {finding.level for finding in judge(nodes)} == {"ok"}
    assert "on Lustre, shared by 3 nodes" in judge(nodes)[-1].message
    holder = nodes[1]
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    (finding,) = (finding for finding in judge(nodes) if finding.level != "ok")
    assert (finding.host, message in finding.message, bool(finding.advice)) == ("n1", True, True)


def test_ports_are_read_as_the_kernel_writes_them(tmp_path, monkeypatch):
    (port := tmp_path / "mlx5_0/ports/1").mkdir(parents=True)
    for name, text in {
        "state": "4: ACTIVE",
        "rate": "400 Gb/sec (4X NDR)",
        "link_layer": "InfiniBand",
    }.items():
        (port / name).write_text(text + "\n")
    monkeypatch.setattr(network, "_DEVICES", tmp_path)
    assert [vars(one) for one in network.ports()] == NODE["ports"][:1]


def test_one_wrong_number_in_a_product_is_noticed(monkeypatch):
    def faulty(a, b):
        product = a @ b
        product[3, 5] += 1
        return product

    world = World(0, 1, 0, 1, torch.device("cpu"))
    assert probes.device(world, 0)["correct"]
    monkeypatch.setattr(probes, "multiply", faulty)
    assert not probes.device(world, 0)["correct"]


@pytest.mark.parametrize("count", [3, 4, 5, 64])
def test_every_node_is_tried_with_at_least_two_others(count):
    for node in range(count):
        partners = {turn: partner(node, count, turn) for turn in range(min(4, count))}
        assert all(
            partner(other, count, turn) == node
            for turn, other in partners.items()
            if other is not None
        )
        assert len(set(partners.values()) - {None}) >= 2


ON_GPUS = (pytest.mark.gpu, pytest.mark.real_gpu(reason="it holds the speed to the data sheet's"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("auto", marks=ON_GPUS)])
def test_alone_it_measures_this_node_and_describes_it(tmp_path, capsys, device):
    place = (f"run.dir={tmp_path}/run", "-o", f"{tmp_path}/cluster/mine.yaml")
    assert cli.main(["doctor", "--json", "launch.nproc=2", f"train.device={device}", *place]) == 0
    found = json.loads(capsys.readouterr().out)
    assert {"versions", "devices", "infiniband", "limits", "storage"} <= {
        f["check"] for f in found["findings"]
    }
    assert found["nodes"][0]["storage"]["gb_per_s"] > 0
    assert compose(["experiment=demo", "cluster=mine"], str(tmp_path)).cluster.tflops > 0
    assert not (tmp_path / "run").exists()


@pytest.mark.cluster
@pytest.mark.parametrize("fault", ["throttled", "broken", "unshared"])
def test_of_three_hosts_it_singles_out_the_one_with_a_bad_link(tmp_path, fault):
    with Network(tmp_path) as hosts:
        every = [hosts.add() for _ in range(3)]
        (tmp_path / "run").mkdir()
        if fault == "throttled":
            slow = ("tbf", "rate", "40mbit", "burst", "64k", "latency", "50ms")
            every[1].run("tc", "qdisc", "add", "dev", "eth0", "root", *slow)
        elif fault == "broken":
            hosts.cut_off(every[1])
        else:
            every[1].run("mount", "-t", "tmpfs", "tmpfs", tmp_path / "run")
        overrides = ("launch.nodes=3", "launch.join_timeout=30", f"run.dir={tmp_path}/run")
        doctors = [
            host.start(PITSTOP, "doctor", "--json", "--timeout=6", *overrides) for host in every
        ]
        assert [doctor.wait(200) for doctor in doctors] == [1] * 3
        findings = json.loads(every[0].output().splitlines()[-1])["findings"]
    (failed,) = (finding for finding in findings if finding["level"] == "fail")
    if fault == "unshared":
        assert "not shared" in failed["advice"]
    else:
        assert (failed["check"], failed["host"]) == ("network", "n2")


def test_one_better_port_is_no_fault_of_the_other_nodes():
    nodes = [copy.deepcopy(NODE) | {"host": f"n{n}"} for n in range(4)]
    nodes[0]["ports"][0]["gbit_per_s"] = 800
    nodes[0]["ports"][1]["state"] = "ACTIVE"
    assert {finding.level for finding in judge(nodes)} == {"ok"}


def test_a_submitted_check_finds_a_node_that_shows_no_gpu(tmp_path, capsys, monkeypatch):
    where = (f"run.dir={tmp_path}/run", "slurm.gpus=2")
    assert cli.main(["submit", "slurm", "--doctor", "--dry-run", *where]) == 0
    assert "train.device=cuda" in capsys.readouterr().out
    monkeypatch.setattr("launch.supervisor.job_spec.find_gpus", lambda choice: (0, None))
    assert cli.main(["doctor", where[0], "launch.nproc=2", "train.device=cuda"]) == 1
    assert "shows 0 of 2 GPUs" in capsys.readouterr().out
