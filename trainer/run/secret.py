"""The secret by which the nodes of a run know each other."""

import contextlib
import os
import secrets
import time

from trainer.run.directory import RunDir
from trainer.utils.channel import SECRET_VARIABLE
from trainer.utils.errors import FatalError, InputError

_SHORTEST = 16
_GENERATED_BYTES = 32


def run_secret(run: RunDir | None) -> str:
    """The variable's secret, or else the one in the run directory, which the first node makes.

    A lone node passes no `run`. It needs a secret only for its own ranks.
    """
    if given := os.environ.get(SECRET_VARIABLE):
        if len(given) < _SHORTEST:
            raise InputError(f"{SECRET_VARIABLE} needs at least {_SHORTEST} characters")
        return given
    fresh = secrets.token_hex(_GENERATED_BYTES)
    if not run:
        return fresh
    file = run.secret_file
    run.path.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            with os.fdopen(descriptor, "w") as new:
                new.write(fresh)
        except OSError as error:
            file.unlink()
            raise FatalError(f"cannot write {file}: {error.strerror}") from None
    for _ in range(100):  # Another node may be writing it.
        try:
            if len(stored := file.read_text(errors="replace").strip()) >= _SHORTEST:
                return stored
        except FileNotFoundError:
            pass
        except PermissionError:
            raise InputError(
                f"{file} belongs to another user; delete it if the run has ended, "
                f"or give all nodes the same {SECRET_VARIABLE}"
            ) from None
        time.sleep(0.1)
    raise InputError(f"{file} holds no secret; delete it")
