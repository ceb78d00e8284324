"""A run on several nodes, as hosts in network namespaces. They need root."""

import contextlib
import time
from pathlib import Path

import pytest

from launch import cli
from testbed.helpers import PITSTOP, Run, family, forks, until
from trainer.run.lease import current_holder

# At this pace no test outlasts the steps, and `pitstop stop` ends each.
RECIPE = (
    "task._target_=testbed.faults.Paced",
    "train.steps=5000",
    "eval.every=0",
    "optimizer.lr=2e-4",
)
QUICK = ("task.seconds=0.2", "launch.node_timeout=3", "checkpoint.every=0")


class Cluster:
    def __init__(self, network, run, overrides, settings):
        """`settings` are the overrides that an unbroken run on one node does without."""
        self.settings = settings
        self.network = network
        self.run = run
        self.overrides = overrides
        self.hosts = {}
        self.supervisors = {}

    def join(self, *extra, env=None):
        host = self.network.add()
        self.hosts[host.name] = host
        arguments = self.run.arguments(*self.overrides, *self.settings, *extra)
        self.supervisors[host.name] = host.start(PITSTOP, *arguments, env=env)
        return host

    def training_on(self, nodes):
        """Waits until so many take steps, and gives them in the order of their ranks."""
        while len(names := dict.fromkeys(w["host"] for w in self.run.advance(3))) != nodes:
            pass
        return [self.hosts[name] for name in names]

    def power_off(self, host):
        self.network.power_off(host)
        del self.supervisors[host.name]

    def after(self, failures):
        until(lambda: len(self.run.failures()) >= failures)

    def stop(self):
        assert cli.main(["stop", str(self.run.path)]) == 0
        assert [process.wait(60) for process in self.supervisors.values()] == [0] * len(
            self.supervisors
        )

    def unbroken(self, *layout, ranks=1, step=None):
        steps = f"train.stop_at={step or self.run.step}"
        return Run(self.run.path.with_name("unbroken")).train(
            *self.overrides, *layout, steps, ranks=ranks
        )

    def assert_same_losses(self, *overrides):
        """A run that is stopped while it repeats steps has rows beyond its last one."""
        expected = self.unbroken(*overrides, step=max(self.run.column("step"))).column("loss")
        assert self.run.column("loss") == pytest.approx(expected, abs=1e-4)

    def lost(self):
        return [e["host"] for e in self.run.events("failure") if e["cause"] == "node_lost"]

    def coordinator(self):
        return self.hosts[current_holder(self.run.path).host]

    def sources(self):
        return [event["source"] for event in self.run.events("resume")]

    def supervisor(self, host):
        """The process itself, and not the `nsenter` around it."""
        (process,) = self.supervisors[host.name].children()
        return process

    def ranks(self, host):
        """A host has one rank, or none between two rounds."""
        return forks(self.supervisor(host))[:1]

    def slots(self, host):
        """The paths of the files in which a host holds snapshots, its own two first."""
        links = Path(f"/proc/{self.supervisor(host).pid}/fd").iterdir()
        found = []
        for link in sorted(links, key=lambda link: int(link.name)):
            with contextlib.suppress(FileNotFoundError):
                found += [link] * ("pitstop-snapshot" in str(link.readlink()))
        return found

    def spares_are_idle(self):
        """Whether the hosts that do not train have finished their imports."""
        members = {worker["host"] for worker in self.run.workers()}
        spares = [self.supervisors[name] for name in self.supervisors.keys() - members]

        def seconds():
            return sum(sum(p.cpu_times()[:2]) for spare in spares for p in family(spare))

        before = seconds()
        time.sleep(2)
        return seconds() - before < 0.1 * (1 + len(spares))
