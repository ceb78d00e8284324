"""The address at which other nodes can reach this one."""

import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from trainer.errors import InputError

LOOPBACK = "127.0.0.1"


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=1024)


def split(endpoint: str) -> tuple[str, int]:
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def _interfaces() -> dict[str, str]:
    """Each address of an interface that is up, with that interface's name. IPv4 comes first."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        one.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        for one in addresses
        if one.family == family and name in up and not one.address.startswith("fe80")
    }


def interface_of(address: str) -> str | None:
    found = _interfaces()
    return found.get(LOOPBACK if ipaddress.ip_address(address).is_loopback else address)


def local(host: str) -> str | None:
    """The address of `host`, if that is this node."""
    with contextlib.suppress(OSError, UnicodeError):
        found = [str(info[4][0]) for info in socket.getaddrinfo(host, None)]
        return next((address for address in sorted(found) if interface_of(address)), None)
    return None


def advertised(configured: str | None) -> str:
    """The host name's address, else the default route's, else any that is not loopback."""
    if configured:
        if address := local(configured):
            return address
        choices = ", ".join(_interfaces())
        raise InputError(f"launch.address={configured} is not this node's; it has {choices}")
    outward = {a: n for a, n in _interfaces().items() if not ipaddress.ip_address(a).is_loopback}
    named, routed = local(socket.gethostname()), _default_interface()
    return min(outward, key=lambda a: (a != named, outward[a] != routed), default=LOOPBACK)


def _default_interface() -> str | None:
    with contextlib.suppress(OSError):
        rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        return next((row[0] for row in rows if row[1:2] == ["00000000"]), None)
    return None
