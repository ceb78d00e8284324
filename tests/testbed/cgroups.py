"""Limits the memory of hosts as the kernel does for a job. It needs root and cgroup v1."""

import contextlib
import socket
from pathlib import Path

import psutil

from testbed.waiting import until


@contextlib.contextmanager
def memory_cgroups(name, hosts, limit):
    """A folder below our own cgroup, with a group of `limit` bytes for each of the `hosts`."""
    ours = Path("/proc/self/cgroup").read_text().partition(":memory:")[2].split()[0]
    folder = Path(f"/sys/fs/cgroup/memory{ours}/pitstop-test-{name}")
    groups = [folder / host for host in hosts]
    for group in groups:
        group.mkdir(parents=True)
        (group / "memory.limit_in_bytes").write_text(str(int(limit)))
    try:
        yield folder
    finally:
        until(lambda: not any((group / "cgroup.procs").read_text() for group in groups))
        for group in (*groups, folder):
            group.rmdir()


class Confined:
    """A callback that moves its rank and the supervisor into their host's group after a step.

    What they hold by then is not charged to it, as the tensors on a GPU would not be.
    """

    def __init__(self, folder):
        self.members = Path(folder, socket.gethostname(), "cgroup.procs")
        rank = psutil.Process()
        self.outside = [rank, rank.parent().parent()]

    def on_step(self, run):
        while self.outside:
            self.members.write_text(str(self.outside.pop().pid))
