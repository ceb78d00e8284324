"""A TCP connection whose two ends have proved to each other that they know the run's secret."""

import contextlib
import fcntl
import hmac
import itertools
import json
import os
import resource
import secrets
import socket
import struct
import sys
from collections.abc import Iterator
from typing import Any

# The variable that gives the secret. A supervisor sets it for its ranks.
SECRET_VARIABLE = "PITSTOP_SECRET"
_NONCE_BYTES = 16
_SIGNATURE_BYTES = 32
_LENGTH = struct.Struct("<I")
_ACCEPTED = b"y"
_REJECTED = b"n"
# The largest pipe that Linux gives to any user by default.
_PIECE_BYTES = 1 << 20
_CLOSED = "the other end has closed the connection"


class WrongSecret(ConnectionError):
    """The two ends of a connection do not have the same secret."""


class Channel:
    """Sends and receives signed messages. They are not encrypted.

    Each end adds a random number to the connection's keys, and the messages are counted. So no
    message can be replayed, on this connection or another.
    """

    def __init__(self, connection: socket.socket, secret: str, accepted: bool) -> None:
        """Raises `OSError` unless the other end proves itself. One end has `accepted` the call."""
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours = secrets.token_bytes(_NONCE_BYTES)
        connection.sendall(ours)
        theirs = self._read(_NONCE_BYTES)
        nonces = theirs + ours if accepted else ours + theirs
        up, down = (_keys(secret, direction + nonces) for direction in (b"up", b"down"))
        self._sending_keys = down if accepted else up
        self._receiving_keys = up if accepted else down
        if accepted:
            self._answer()
        else:
            self._introduce()

    @classmethod
    def connect(cls, host: str, port: int, secret: str, timeout: float) -> "Channel":
        """Opens a channel. `timeout` also holds for each later wait."""
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(socket.create_connection((host, port), timeout))
            channel = cls(connection, secret, accepted=False)
            stack.pop_all()
        return channel

    def _introduce(self) -> None:
        self.send_bytes(b"")
        if self._read(1) == _REJECTED:
            raise WrongSecret("the other end has another secret")
        self.receive_bytes(0)

    def _answer(self) -> None:
        """Signs nothing until the caller has, so that a stranger gets nothing to guess against."""
        try:
            self.receive_bytes(0)
        except WrongSecret:
            self.socket.sendall(_REJECTED)
            raise
        self.socket.sendall(_ACCEPTED)
        self.send_bytes(b"")

    def send(self, value: Any) -> None:
        """Sends a value as JSON."""
        self.send_bytes(json.dumps(value).encode())

    def receive(self) -> Any:
        """Receives a value of at most 16 MiB."""
        return json.loads(self.receive_bytes(16 << 20))

    def send_bytes(self, body: bytes) -> None:
        """Sends one message."""
        signature = hmac.digest(next(self._sending_keys), body, "sha256")
        self.socket.sendall(_LENGTH.pack(len(body)) + signature + body)

    def receive_bytes(self, longest: int) -> bytes:
        """Receives one message, and raises `OSError` if it is too long or wrongly signed."""
        head = self._read(_LENGTH.size + _SIGNATURE_BYTES)
        (length,) = _LENGTH.unpack_from(head)
        if length > longest:
            raise ConnectionError(f"a message of {length} bytes is too long")
        body = self._read(length)
        expected = hmac.digest(next(self._receiving_keys), body, "sha256")
        if not hmac.compare_digest(expected, head[_LENGTH.size :]):
            raise WrongSecret("a message is not signed with this run's secret")
        return body

    def read_into(self, view: memoryview) -> None:
        """Fills `view` with bytes that come between two messages, and are not signed."""
        while view:
            if not (count := self.socket.recv_into(view)):
                raise ConnectionError(_CLOSED)
            view = view[count:]

    def send_file(self, descriptor: int, start: int, stop: int) -> None:
        """Sends a range of a file, unsigned. The kernel takes it straight from the file's pages."""
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            if start < stop and self.socket.sendfile(file, start, stop - start) < stop - start:
                raise ConnectionError("the file has shrunk while it was sent")

    def read_into_file(self, descriptor: int, start: int, stop: int) -> None:
        """Fills a range of a file with unsigned bytes. On Linux they stay in the kernel."""
        if sys.platform == "linux":
            _splice(self.socket, descriptor, start, stop)
        else:
            piece = memoryview(bytearray(_PIECE_BYTES))
            for offset in range(start, stop, _PIECE_BYTES):
                self.read_into(view := piece[: stop - offset])
                os.pwrite(descriptor, view, offset)

    def cut_off(self) -> None:
        """Makes another thread's use of the connection fail, once it has read what has arrived."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Closes the connection."""
        self.socket.close()

    def _read(self, length: int) -> bytes:
        buffer = bytearray(length)
        self.read_into(memoryview(buffer))
        return bytes(buffer)


def _splice(connection: socket.socket, descriptor: int, offset: int, stop: int) -> None:
    """Moves bytes from a socket to a file, through the pipe that `splice` needs at one end."""
    out_of_pipe, into_pipe = os.pipe()
    try:
        with contextlib.suppress(OSError):  # A smaller pipe only takes more calls.
            fcntl.fcntl(into_pipe, fcntl.F_SETPIPE_SZ, _PIECE_BYTES)
        while offset < stop:
            try:
                end = offset + os.splice(connection.fileno(), into_pipe, stop - offset)
            except BlockingIOError:
                connection.recv(1, socket.MSG_PEEK)  # Waits for more, with the socket's timeout.
                continue
            if end == offset:
                raise ConnectionError(_CLOSED)
            while offset < end:
                offset += os.splice(out_of_pipe, descriptor, end - offset, offset_dst=offset)
    finally:
        os.close(out_of_pipe)
        os.close(into_pipe)


def _keys(secret: str, context: bytes) -> Iterator[bytes]:
    """Yields a new key for each message in one direction of one connection."""
    key = hmac.digest(secret_bytes(secret), context, "sha256")
    return (key + count.to_bytes(8) for count in itertools.count())


def secret_bytes(secret: str) -> bytes:
    """The secret as a key. A variable may hold bytes that are not UTF-8."""
    return secret.encode(errors="surrogateescape")


def allow_many_sockets() -> None:
    """Raises the limit on open files as far as is allowed.

    A store, and rank 0 of a gloo group, has a socket for every peer. The usual limit is 1,024.
    """
    with contextlib.suppress(ValueError, OSError):
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
