"""A rank's access to the memory that the supervisors hold, on its own node and on the others."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from trainer.checkpoint.snapshots.links import Link, Links
from trainer.utils.channel import Channel

if TYPE_CHECKING:
    from trainer.distributed.world import World

T = TypeVar("T")
_LONGEST_VALUE = 1 << 31
# A read of this size is of tensors, and is worth the search for the fastest link.
_LARGE_READ = 1 << 20


@dataclass
class NodeMemory:
    """Where a rank finds the slots. A slot is a file in a supervisor's memory.

    With L ranks on a node, the first 2L slots are its ranks' own, and the next takes a replica.
    Behind those, 2L more hold the copies that another node's ranks have sent.
    """

    # The first 2L + 1 slots of this node. There are none if snapshots are off.
    descriptors: list[int] = field(default_factory=list)
    # The host and port of each node's memory: the members in order, and then the idle nodes.
    servers: list[list[Any]] = field(default_factory=list)
    # A node takes copies only from the round that is under way.
    round: str = ""
    timeout: float = 30.0
    _links: dict[Link, Links] = field(default_factory=dict, init=False, repr=False)

    def holder(self, world: "World") -> int | None:
        """The node that keeps this node's copies: the next member, or for a lone one a spare."""
        members = world.size // world.local_size
        if len(self.servers) < 2:
            return None
        return (world.node + 1) % members if members > 1 else 1

    @contextlib.contextmanager
    def connect(self, node: int, world: "World") -> Iterator["MemoryClient"]:
        """Opens a connection to the memory of `node`."""
        if node >= len(servers := self.servers):
            raise ConnectionError("the spare has left")
        host, port = servers[node]
        links = Links((host, port), world.secret, self.timeout)
        client = MemoryClient(self._links.setdefault(links.advertised, links), self.round)
        try:
            yield client
        finally:
            client.channel.close()


def own_slots(local_rank: int) -> range:
    """The two slots that a rank writes in turn."""
    return range(2 * local_rank, 2 * local_rank + 2)


def replica_slot(local_size: int) -> int:
    """The slot for a whole replica that has survived a failure."""
    return 2 * local_size


def copy_slots(local_rank: int, local_size: int) -> list[int]:
    """The two slots for the copies that the same local rank of another node sends."""
    return [replica_slot(local_size) + 1 + slot for slot in own_slots(local_rank)]


def slot_count(local_size: int) -> int:
    """How many slots a node of several has."""
    return 4 * local_size + 1


class MemoryClient:
    """Reads and writes one node's memory. Each method raises `OSError` if that fails.

    It moves to the fastest link for a large transfer, and repeats a failed request on another.
    """

    def __init__(self, links: Links, round: str) -> None:
        self.channel = links.connect(links.advertised)
        self.round = round
        self._links = links
        # The link that `channel` is on.
        self._link: Link | None = links.advertised

    def read_at(self, slot: int, view: memoryview, offset: int) -> int:
        """Fills `view` from `offset` on, and returns how many bytes the slot had for it."""

        def read(channel: Channel) -> int:
            channel.send({"do": "read", "slot": slot, "offset": offset, "length": len(view)})
            length = channel.receive()
            channel.read_into(view[:length])
            return length

        return self._call(read, large=len(view) >= _LARGE_READ)

    def write(self, slot: int, descriptor: int, header_bytes: int) -> None:
        """Copies a file into a slot. The header arrives last, and until then reads as zeros."""
        header = os.pread(descriptor, header_bytes, 0)
        length = os.fstat(descriptor).st_size

        def write(channel: Channel) -> None:
            channel.send(self._write_request(slot, header, length))
            channel.send_file(descriptor, len(header), length)
            channel.receive()

        self._call(write, large=True)

    def empty(self, slot: int) -> None:
        """Frees a slot's memory."""
        self.channel.send(self._write_request(slot, b"", 0))
        self.channel.receive()

    def _write_request(self, slot: int, header: bytes, length: int) -> dict[str, Any]:
        request = {"slot": slot, "round": self.round, "header": header.hex(), "length": length}
        return {"do": "write"} | request

    def put(self, name: str, value: bytes) -> None:
        """Stores a value. Unlike a slot's bytes, it is signed on its way."""
        self.channel.send({"do": "put", "name": name, "length": len(value)})
        self.channel.send_bytes(value)
        self.channel.receive()

    def get(self, name: str) -> bytes:
        """Returns the stored value, which is empty if there is none."""
        self.channel.send({"do": "get", "name": name})
        return self.channel.receive_bytes(_LONGEST_VALUE)

    def _call(self, request: Callable[[Channel], T], large: bool) -> T:
        links = self._links
        failed: list[Link | None] = []
        link = self._link
        while True:
            try:
                if large and not failed:
                    link = links.fastest(self.channel)
                if link and link != self._link:
                    self.channel.close()
                    self.channel, self._link = links.connect(link), link
                return request(self.channel)
            except OSError:
                failed.append(link)
                self._link = None
                if not (link := links.instead_of(failed)):
                    raise
