"""Holds this node's snapshots, and serves them to the ranks of other nodes."""

import contextlib
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator

from launch.supervisor.rendezvous import address
from launch.supervisor.rendezvous.transport import serve_channels, stop_serving
from trainer.checkpoint.snapshots.memory import replica_slot, slot_count
from trainer.utils.channel import Channel

_PIECE_BYTES = 1 << 20


class MemoryServer:
    """This node's slots. They have no names, so the kernel frees them however the process ends."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self.descriptors = [_memory_file() for _ in range(replica_slot(ranks) + 1)]
        self._values: dict[str, bytes] = {}
        self._listener: socket.socket | None = None
        self._round = ""
        self._writing = threading.Lock()

    def serve(self, host: str, secret: str, timeout: float) -> int:
        """Adds the slots for another node's copies, starts to listen, and returns the port."""
        missing = slot_count(self._ranks) - len(self.descriptors)
        self.descriptors += [_memory_file() for _ in range(missing)]
        self._listener = address.listen(host)
        serve_channels(self._listener, secret, timeout, self._answer)
        return self._listener.getsockname()[1]

    def admit(self, round: str) -> None:
        """From now on only the ranks of `round` may write, and none that were cut off before it."""
        with self._writing:
            self._round = round

    def close(self) -> None:
        """Stops serving, and frees the memory."""
        self.admit("")
        if self._listener:
            stop_serving(self._listener)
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
                case _:
                    return

    def _read(self, channel: Channel, descriptor: int, offset: int, length: int) -> None:
        data = os.pread(descriptor, length, offset)
        channel.send(len(data))
        channel.socket.sendall(data)

    def _write(self, channel: Channel, slot: int, round: str, header: bytes, size: int) -> None:
        with self._in_round(round):
            os.pwrite(self.descriptors[slot], bytes(len(header)), 0)
            os.ftruncate(self.descriptors[slot], size)
        piece = memoryview(bytearray(_PIECE_BYTES))
        for offset in range(len(header), size, _PIECE_BYTES):
            channel.read_into(view := piece[: size - offset])
            with self._in_round(round):
                os.pwrite(self.descriptors[slot], view, offset)
        with self._in_round(round):
            os.pwrite(self.descriptors[slot], header, 0)
        channel.send(True)

    @contextlib.contextmanager
    def _in_round(self, round: str) -> Iterator[None]:
        with self._writing:
            if round != self._round:
                raise ConnectionError("its round has ended")
            yield


def _memory_file() -> int:
    if sys.platform == "linux":
        return os.memfd_create("pitstop-snapshot")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
