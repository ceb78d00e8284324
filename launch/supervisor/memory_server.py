"""Holds this node's snapshots, and serves them to the ranks of other nodes."""

import contextlib
import os
import secrets
import socket
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator

from launch.supervisor.rendezvous import address
from launch.supervisor.rendezvous.transport import serve_channels, stop_serving
from trainer.checkpoint.snapshots.links import probe_buffer
from trainer.checkpoint.snapshots.memory import replica_slot, slot_count
from trainer.utils.channel import Channel


class MemoryServer:
    """This node's slots. They have no names, so the kernel frees them however the process ends."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.descriptors = [_memory_file() for _ in range(replica_slot(ranks) + 1)]
        self._values: dict[str, bytes] = {}
        self._listeners: list[socket.socket] = []
        self._id = secrets.token_hex(8)
        self._round = ""
        # The connection that is writing each slot. No lock is held while it does.
        self._writers: dict[int, Channel] = {}
        self._writer_left = threading.Condition()

    def serve(self, host: str, secret: str, timeout: float, others: Iterable[str] = ()) -> int:
        """Adds the slots for another node's copies, starts to listen, and returns `host`'s port.

        It listens at the addresses `others` too, and tells them to the callers that ask.
        """
        missing = slot_count(self._ranks) - len(self.descriptors)
        self.descriptors += [_memory_file() for _ in range(missing)]
        self._listeners = [address.listen(host)]
        for other in others:
            with contextlib.suppress(OSError):
                self._listeners.append(address.listen(other))
        for listener in self._listeners:
            serve_channels(listener, secret, timeout, self._answer)
        return self._listeners[0].getsockname()[1]

    def admit(self, round: str) -> None:
        """From now on only the ranks of `round` may write, and none that were cut off before it."""
        with self._writer_left:
            if round != self._round:
                self._round = round
                earlier = set(self._writers.values())
                for writer in earlier:
                    writer.cut_off()
                self._writer_left.wait_for(lambda: earlier.isdisjoint(self._writers.values()))

    def close(self) -> None:
        """Stops serving, and frees the memory."""
        self.admit("")
        for listener in self._listeners:
            stop_serving(listener)
        while self.descriptors:
            os.close(self.descriptors.pop())

    def _answer(self, channel: Channel) -> None:
        while True:
            match channel.receive():
                case {"do": "read", "slot": slot, "offset": offset, "length": length}:
                    self._read(channel, self.descriptors[slot], offset, length)
                case {
                    "do": "write",
                    "slot": slot,
                    "round": round,
                    "header": header,
                    "length": size,
                }:
                    self._write(channel, slot, round, bytes.fromhex(header), size)
                case {"do": "put", "name": name, "length": length}:
                    self._values[name] = channel.receive_bytes(length)
                    channel.send(True)
                case {"do": "get", "name": name}:
                    channel.send_bytes(self._values.get(name, b""))
                case {"do": "links"}:
                    others = [listener.getsockname()[:2] for listener in self._listeners[1:]]
                    channel.send([self._id, others])
                case {"do": "echo", "server": self._id}:
                    channel.read_into(probe_buffer())
                    channel.socket.sendall(probe_buffer())
                case _:
                    return

    def _read(self, channel: Channel, descriptor: int, offset: int, length: int) -> None:
        length = max(0, min(length, os.fstat(descriptor).st_size - offset))
        channel.send(length)
        channel.send_file(descriptor, offset, offset + length)

    def _write(self, channel: Channel, slot: int, round: str, header: bytes, size: int) -> None:
        with self._writing(slot, round, channel):
            descriptor = self.descriptors[slot]
            os.pwrite(descriptor, bytes(len(header)), 0)
            os.ftruncate(descriptor, size)
            channel.read_into_file(descriptor, len(header), size)
            os.pwrite(descriptor, header, 0)
        channel.send(True)

    @contextlib.contextmanager
    def _writing(self, slot: int, round: str, channel: Channel) -> Iterator[None]:
        """Makes `channel` the slot's only writer. One before it is stuck on a dead link."""
        with self._writer_left:
            while round == self._round and slot in self._writers:
                self._writers[slot].cut_off()
                self._writer_left.wait()
            if round != self._round:
                raise ConnectionError("its round has ended")
            self._writers[slot] = channel
        try:
            yield
        finally:
            with self._writer_left:
                del self._writers[slot]
                self._writer_left.notify_all()


def _memory_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("pitstop-snapshot")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
