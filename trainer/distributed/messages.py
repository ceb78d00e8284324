"""Passes Python objects between ranks over gloo. Only what is signed is unpickled."""

import contextlib
import hmac
import os
import pickle
import secrets
import struct
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trainer.utils.channel import SECRET_VARIABLE, secret_bytes
from trainer.utils.errors import InputError

# A message's length and its first bytes travel together, so that most need only one collective.
_HEAD_BYTES = 512
_LENGTH = struct.Struct("<Q")
_INLINE_BYTES = _HEAD_BYTES - _LENGTH.size
_SIGNATURE_BYTES = 32
_SECRET_FILE = "pitstop-secret-"


def pack(value: Any, secret: str) -> bytes:
    """Pickles `value` and signs it."""
    body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    return _signature(body, secret) + body


def unpack(message: bytes, secret: str) -> Any:
    """Unpickles what `pack` has signed with the same secret, and refuses anything else."""
    body = memoryview(message)[_SIGNATURE_BYTES:]
    if not hmac.compare_digest(_signature(body, secret), message[:_SIGNATURE_BYTES]):
        raise InputError(
            "a message from another rank is not signed with this run's secret; "
            f"{SECRET_VARIABLE} has to be the same for all, or unset with a run.dir that all see"
        )
    return pickle.loads(body)


def _signature(body: Any, secret: str) -> bytes:
    if not secret:
        raise InputError(f"these ranks share no secret; give all the same {SECRET_VARIABLE}")
    return hmac.digest(secret_bytes(secret), body, "sha256")


def broadcast(message: bytes, group: dist.ProcessGroup | None) -> bytes:
    """Returns rank 0's `message` on every rank."""
    head = _head(message)
    dist.broadcast(head, src=0, group=group)
    start, missing = _split(head)
    if not missing:
        return start
    rest = torch.empty(missing, dtype=torch.uint8) if dist.get_rank() else _rest(message)
    dist.broadcast(rest, src=0, group=group)
    return start + rest.numpy().tobytes()


def gather(message: bytes, group: dist.ProcessGroup | None) -> list[bytes]:
    """Returns every rank's `message` on rank 0, and an empty list on the others."""
    head = _head(message)
    if dist.get_rank():
        dist.gather(head, dst=0, group=group)
        if len(message) > _INLINE_BYTES:  # A collective would pad all to the longest.
            dist.send(_rest(message), dst=0, group=group)
        return []
    heads = head.repeat(dist.get_world_size(), 1).unbind()
    dist.gather(head, list(heads), dst=0, group=group)
    messages = [message]
    for rank in range(1, len(heads)):
        start, missing = _split(heads[rank])
        if missing:
            rest = torch.empty(missing, dtype=torch.uint8)
            dist.recv(rest, src=rank, group=group)
            start += rest.numpy().tobytes()
        messages.append(start)
    return messages


def secret_of_node(group: dist.ProcessGroup | None) -> str:
    """Returns a new secret to ranks that share a machine.

    It passes through a file that only this user can read. Only the file's name is sent.
    """
    with contextlib.ExitStack() as stack:
        name = b""
        if not dist.get_rank():
            file = stack.enter_context(tempfile.NamedTemporaryFile(prefix=_SECRET_FILE))
            file.write(secrets.token_hex(_SIGNATURE_BYTES).encode())
            file.flush()
            name = os.fsencode(file.name)
        secret = _read_own(Path(os.fsdecode(broadcast(name, group))))
        gather(b"", group)  # The file has to stay until all have read it.
    return secret


def _read_own(path: Path) -> str:
    """Reads a secret, or nothing from a file that someone else may have made or may know."""
    flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(OSError, ValueError), os.fdopen(os.open(path, flags)) as file:
        status = os.fstat(file.fileno())
        is_private = status.st_uid == os.geteuid() and not status.st_mode & 0o077
        if is_private and path.name.startswith(_SECRET_FILE):
            return file.read()
    return ""


def _head(message: bytes) -> Tensor:
    head = _LENGTH.pack(len(message)) + message[:_INLINE_BYTES].ljust(_INLINE_BYTES, b"\0")
    return torch.frombuffer(bytearray(head), dtype=torch.uint8)


def _rest(message: bytes) -> Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8, offset=_INLINE_BYTES)


def _split(head: Tensor) -> tuple[bytes, int]:
    """The bytes of the message that `head` holds, and how many more there are."""
    raw = head.numpy().tobytes()
    (length,) = _LENGTH.unpack_from(raw)
    return raw[_LENGTH.size :][:length], max(0, length - _INLINE_BYTES)
