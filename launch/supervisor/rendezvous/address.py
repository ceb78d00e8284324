"""The address at which other nodes can reach this one."""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path

import psutil

from trainer.config.schema.placement import LaunchConfig
from trainer.utils.errors import InputError

LOOPBACK = "127.0.0.1"


def listen(address: str, port: int = 0) -> socket.socket:
    """Returns a listening TCP socket, on any free port unless `port` is given."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=1024)


def split(endpoint: str) -> tuple[str, int]:
    """Splits `HOST:PORT` into the host, without IPv6 brackets, and the port."""
    host, _, port = endpoint.rpartition(":")
    return host.strip("[]"), int(port)


def _interfaces() -> dict[str, str]:
    """Maps each address of an interface that is up to that interface's name, IPv4 first."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        entry.address: name
        for family in (socket.AF_INET, socket.AF_INET6)
        for name, addresses in psutil.net_if_addrs().items()
        for entry in addresses
        if entry.family == family and name in up and not entry.address.startswith("fe80")
    }


def interface_of(address: str) -> str | None:
    """Returns the name of this node's interface that has `address`, or None."""
    found = _interfaces()
    return found.get(LOOPBACK if ipaddress.ip_address(address).is_loopback else address)


def local(host: str) -> str | None:
    """Returns the address of `host` if that is this node, and otherwise None."""
    with contextlib.suppress(OSError, UnicodeError):
        found = [str(ip) for *_, (ip, *_) in socket.getaddrinfo(host, None)]
        return next((address for address in sorted(found) if interface_of(address)), None)
    return None


def of_node(launch: LaunchConfig) -> str:
    """Returns the address that this node listens on, which is loopback in a one-node run."""
    return LOOPBACK if launch.single_node else advertised(launch.address)


def others(launch: LaunchConfig, own: str) -> list[str]:
    """Returns a private address on each interface besides that of `own`, for snapshots to take.

    There are none if the user has chosen the network.
    """
    if launch.address or ipaddress.ip_address(own).is_loopback:
        return []
    found: dict[str, str] = {}
    for address, name in _interfaces().items():
        ip = ipaddress.ip_address(address)
        if ip.is_private and not (ip.is_loopback or ip.is_link_local):
            found.setdefault(name, address)
    found.pop(interface_of(own) or "", None)
    return list(found.values())


def advertised(configured: str | None) -> str:
    """Returns the address that this node gives to the others.

    Unless the user sets one, it is the host name's, else the default route's, else any but
    loopback.
    """
    if configured:
        if address := _matching(configured) or local(configured):
            return address
        choices = ", ".join(f"{address} ({name})" for address, name in _interfaces().items())
        raise InputError(f"launch.address={configured} is not this node's; it has {choices}")
    if address := _matching(os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]):
        return address
    outward = {a: n for a, n in _interfaces().items() if not ipaddress.ip_address(a).is_loopback}
    named = local(socket.gethostname())
    routed = _default_interface()
    return min(outward, key=lambda a: (a != named, outward[a] != routed), default=LOOPBACK)


def _matching(wanted: str) -> str | None:
    """Returns this node's address on the interface or in the subnet `wanted`.

    An interface's name or a subnet, unlike an address, can be the same for all nodes.
    """
    for address, name in _interfaces().items():
        with contextlib.suppress(ValueError):
            if name == wanted or ipaddress.ip_address(address) in ipaddress.ip_network(
                wanted, False
            ):
                return address
    return None


def _default_interface() -> str | None:
    with contextlib.suppress(OSError):
        rows = [line.split() for line in Path("/proc/net/route").read_text().splitlines()]
        # The columns begin with the interface and the destination, which is 0 for the default.
        return next((row[0] for row in rows if row[1:2] == ["00000000"]), None)
    return None
