"""A thousand faults of every kind strike one FSDP run on three hosts and a spare. It needs root."""

import contextlib
import os
import random
import shutil
import signal
import subprocess
import time
from collections import Counter, defaultdict

import numpy as np
import psutil
import pytest
import torch
from testbed.helpers import Run, family, gone, until
from testbed.hosts import Network
from testbed.nodes import RECIPE, Cluster

from trainer.checkpoint.snapshots.slots import LocalSlot
from trainer.run.directory import RunDir
from trainer.run.lease import current_holder

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3 * 3600)]
FAULTS = {
    "kill": 400,
    "kill all": 70,
    "segfault": 60,
    "terminate": 40,
    "freeze": 40,
    "damage a snapshot": 200,
    "fill the disk": 60,
    "fill the disk and kill": 50,
    "cut a node off": 65,
    "power a node off": 15,
}
SIGNALS = {"segfault": signal.SIGSEGV, "terminate": signal.SIGTERM, "freeze": signal.SIGSTOP}
LAYOUT = ("strategy=fsdp", "model.layers=1", "model.dropout=0.1", "train.steps=1000000")
SETTINGS = (
    *("launch.nodes=3", "launch.node_timeout=1.5", "launch.hang_timeout=1.5"),
    *("launch.max_restarts=30", "launch.max_node_failures=99"),
    *("checkpoint.every=7", "task.seconds=0.08"),
)
DISK_MIB = 64


@pytest.fixture
def disk(tmp_path):
    """A small file system that all hosts share."""
    (folder := tmp_path / "disk").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_MIB}m", "tmpfs", folder], check=True)
    yield folder
    shutil.copytree(folder, tmp_path / "left_on_disk")
    subprocess.run(["umount", "--lazy", folder], check=True)


@contextlib.contextmanager
def suspended(processes):
    halted = (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE)
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
            until(lambda process=process: process.status() in halted)
    yield
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.resume()


class Soak:
    def __init__(self, nodes, disk):
        self.nodes = nodes
        self.disk = disk
        self.draw = random.Random(0)
        self.files = RunDir(nodes.run.path)
        # The same supervisor is measured from the first fault to the last.
        self.lasting = nodes.hosts["n1"]

    def train_a_little(self):
        """Waits for a few steps of the present attempt, and returns its hosts."""
        since = time.time()
        wanted = self.draw.randint(2, 8)

        def moved():
            attempt = self.files.identity()["attempt"] if self.files.exists() else 0
            rows = self.files.metrics.recent(4000)
            return sum(r["time"] > since and r["attempt"] == attempt for r in rows) >= wanted

        until(moved, 300, pause=0.05)
        starts = [e for e in self.files.events.recent(20000) if e["event"] == "worker_start"]
        return [self.nodes.hosts[event["host"]] for event in starts[-3:]]

    def signal(self, hosts, number=signal.SIGKILL):
        ranks = [rank for host in hosts for rank in self.nodes.ranks(host)]
        for rank in ranks:
            with contextlib.suppress(psutil.NoSuchProcess):
                rank.send_signal(number)
        until(lambda: gone(ranks))

    def strike(self, fault, members):
        nodes = self.nodes
        host = self.draw.choice(members)
        if fault == "damage a snapshot":
            for holder in self.draw.sample(members, self.draw.randint(1, 3)):
                self.flip_a_byte_in_some_slots(holder)
            self.signal([host])
        elif fault.startswith("fill the disk"):
            with contextlib.suppress(OSError):
                (self.disk / "filler").write_bytes(bytes(DISK_MIB << 20))
            time.sleep(self.draw.uniform(0.3, 1))
            if fault.endswith("kill"):
                self.signal([host])
                time.sleep(self.draw.uniform(0, 1))
            (self.disk / "filler").unlink()
        elif fault == "cut a node off":
            nodes.network.cut_off(host)
            time.sleep(self.draw.uniform(1.5, 2.5))
            nodes.network.reconnect(host)
        elif fault == "power a node off":
            host = self.draw.choice([one for one in members if one is not self.lasting])
            nodes.power_off(host)
            nodes.join()
        else:
            self.signal(
                members if fault == "kill all" else [host], SIGNALS.get(fault, signal.SIGKILL)
            )

    def flip_a_byte_in_some_slots(self, host):
        """Only in sealed slots: a byte that flips before its checksum is taken passes for data."""
        with suspended(self.nodes.ranks(host)):
            for path in self.draw.sample(self.nodes.slots(host), 3):
                where = self.draw.random()
                with path.open("r+b", buffering=0) as file:
                    if not LocalSlot(file.fileno()).name():
                        continue
                    offset = int(where * os.fstat(file.fileno()).st_size)
                    for byte in os.pread(file.fileno(), 1, offset):
                        os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)

    def role(self, members):
        """The coordinator has more connections than the others, and a spare has no ranks."""
        holder = current_holder(self.files.path)
        leads = holder and holder.host == self.lasting.name
        return (
            "coordinator" if leads else "follower",
            "member" if self.lasting in members else "spare",
        )

    def usage(self):
        """The lasting host's processes, and its supervisor's descriptors, threads and bytes."""
        supervisor = self.nodes.supervisor(self.lasting)
        held = sum(path.stat().st_size for path in self.nodes.slots(self.lasting))
        memory = supervisor.memory_info().rss + held
        return len(family(supervisor)), supervisor.num_fds(), supervisor.num_threads(), memory


def test_1000_mixed_faults_end_with_the_right_weights_and_no_leak(text, disk, tmp_path):
    faults = list(Counter(FAULTS).elements())
    random.Random(0).shuffle(faults)
    usage = defaultdict(dict)
    with Network(tmp_path) as network:
        nodes = Cluster(network, Run(disk / "run"), (*text, *RECIPE, *LAYOUT), SETTINGS)
        for _ in range(4):
            nodes.join()
        soak = Soak(nodes, disk)
        for number, fault in enumerate(faults):
            members = soak.train_a_little()
            usage[soak.role(members)][number] = soak.usage()
            soak.strike(fault, members)
        soak.train_a_little()
        until(nodes.spares_are_idle)
        nodes.stop()
    run = nodes.run
    rejected = len(run.events("snapshot_rejected"))
    print(f"{run.step} steps, {Counter(nodes.sources())}, {rejected} damaged slots")
    unbroken = Run(tmp_path / "unbroken").train(
        *nodes.overrides, f"train.stop_at={run.step}", ranks=3
    )
    # Rows that wait for a full disk go with a rank 0 that is killed.
    losses = unbroken.column("loss")
    assert [r for r in run.lines("metrics.jsonl") if r["loss"] != losses[r["step"] - 1]][:1] == []
    torch.testing.assert_close(run.state(), unbroken.state(), rtol=0, atol=0)
    assert not [log.name for log in tmp_path.glob("*.log") if b"in thread" in log.read_bytes()]
    assert rejected
    assert not list((run.path / "checkpoints").glob(".writing_*"))
    assert_no_leak(usage)


def assert_no_leak(usage):
    """Compares the first and the last third of the lasting host's samples in each role."""
    pairs = []
    for role, samples in usage.items():
        numbers = [number for number in samples if number >= 50]
        if (third := len(numbers) // 3) >= 30:
            parts = numbers[:third], numbers[-third:]
            early, late = (np.median([samples[n] for n in part], axis=0) for part in parts)
            print(f"{role} in {len(numbers)} of faults {numbers[0]} to {numbers[-1]}:")
            print(f"processes, descriptors, threads, bytes: {early.tolist()}, then {late.tolist()}")
            pairs.append((early, late))
    assert pairs
    for early, late in pairs:
        assert late[0] <= early[0]
        # The connection for another node's copies is open only some of the time.
        assert late[1] <= early[1] + 1
        assert late[2] <= early[2] + 1
        assert late[3] <= 1.01 * early[3]
