"""Hosts on one machine. Each has its own namespaces, and no route out. They need root."""

import contextlib
import json
import subprocess

from testbed.helpers import environment, started, until


class Host:
    def __init__(self, name, folder, stack):
        self.name = name
        self.folder = folder
        self.stack = stack
        self.env = {}
        spaces = ("--net", "--uts", "--mount", "--pid", "--ipc", "--fork", "--mount-proc")
        # The first process reaps orphans, and its end is that of all the others.
        init = ("catatonit", "-P")
        log = folder / f"{name}.init"
        outer = stack.enter_context(started("unshare", *spaces, *init, log=log))
        (self.init,) = until(outer.children, 10)
        until(lambda: self.init.name() == init[0], 10)
        self.run("hostname", name)
        self.run("mount", "-t", "tmpfs", "tmpfs", "/dev/shm")
        self.run("ip", "link", "set", "lo", "up")

    def _entering(self):
        spaces = ("--net", "--uts", "--mount", "--pid", "--ipc", f"--wdns={self.folder}")
        return ("nsenter", f"--target={self.init.pid}", *spaces)

    def run(self, *arguments, code=0, env=None, stdin=""):
        line = list(map(str, (*self._entering(), *arguments)))
        done = subprocess.run(
            line,
            env=environment(self._with(env)),
            input=stdin,
            capture_output=True,
            text=True,
            timeout=300,
            check=False,
        )
        assert code is None or done.returncode == code, done.stdout + done.stderr
        return done

    def start(self, *arguments, env=None):
        log = self.folder / f"{self.name}.log"
        process = started(*self._entering(), *arguments, log=log, env=self._with(env))
        return self.stack.enter_context(process)

    def _with(self, env):
        # All hosts share this machine's cores, and sums depend on the number of threads.
        return {"OMP_NUM_THREADS": "1"} | self.env | (env or {})

    def output(self):
        return (self.folder / f"{self.name}.log").read_text()

    def throttle(self, interface, rate):
        """Limits what it sends there, to a `rate` such as 100mbit."""
        bucket = ("rate", rate, "burst", "64kb", "latency", "50ms")
        self.run("tc", "qdisc", "add", "dev", interface, "root", "tbf", *bucket)

    def sent(self, interface):
        """The bytes that it has sent there."""
        (link,) = json.loads(self.run("ip", "-json", "-stats", "link", "show", interface).stdout)
        return link["stats64"]["tx"]["bytes"]

    def path(self, path):
        """A path on this host, as the tests can reach it."""
        return f"/proc/{self.init.pid}/root{path}"


class Network(contextlib.ExitStack):
    """Hosts on one switch. They know each other by name."""

    def __init__(self, folder, nameserver="127.0.0.1"):
        super().__init__()
        self.folder = folder
        self.count = 0
        names = "".join(f"10.77.0.{n} n{n}\n" for n in range(1, 100))
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{names}")
        (folder / "resolv.conf").write_text(f"nameserver {nameserver}\n")
        self.switch = Host("switch", folder, self)
        self.switch.run("ip", "link", "add", "br0", "up", "type", "bridge")

    def add(self, number=None):
        """With the `number` of one that is off, that one boots again."""
        self.count += not number
        number = number or self.count
        host = Host(f"n{number}", self.folder, self)
        host.number = number
        host.address = f"10.77.0.{number}"
        host.run("mount", "-t", "tmpfs", "tmpfs", "/run")
        for name in ("hosts", "resolv.conf"):
            host.run("mount", "--bind", self.folder / name, f"/etc/{name}", code=None)
        self.plug(host, 0)
        return host

    def plug(self, host, network):
        """Gives a host the interface ethN on a switch of its own. Only eth0 has the names."""
        port = _port(host, network)
        interface = f"eth{network}"
        if network:
            self.switch.run("ip", "link", "add", f"br{network}", "up", "type", "bridge", code=None)
        self.switch.run("ip", "link", "delete", port, code=None)
        here = (port, "netns", self.switch.init.pid)
        mac = f"02:00:00:00:{network:02}:{host.number:02}"
        there = (interface, "address", mac, "netns", host.init.pid)
        cable = ("ip", "link", "add", *here, "type", "veth", "peer", "name", *there)
        subprocess.run(list(map(str, cable)), check=True)
        self.switch.run("ip", "link", "set", port, "master", f"br{network}", "up")
        host.run("ip", "address", "add", f"10.77.{network}.{host.number}/24", "dev", interface)
        host.run("ip", "link", "set", interface, "up")

    def cut_off(self, host, network=0):
        self.switch.run("ip", "link", "set", _port(host, network), "nomaster")

    def reconnect(self, host):
        self.switch.run("ip", "link", "set", host.name, "master", "br0")

    def power_off(self, host):
        """Its peers see nothing, not even a reset."""
        self.cut_off(host)
        host.init.kill()
        until(lambda: not host.init.is_running())


def _port(host, network):
    return f"{host.name}-{network}" if network else host.name
