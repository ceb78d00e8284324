"""The files of one run. docs/runs.md describes them."""

import json
import os
import secrets
import time
from pathlib import Path
from typing import Any

import yaml

from trainer.config import Config
from trainer.errors import InputError
from trainer.run.files import JsonLines, write_atomically
from trainer.settings.secrets import public_yaml, redact

VERSION = 1
_OURS = ("config.yaml", "environment.json", "metrics.jsonl", "events.jsonl")


def new_name() -> str:
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class RunDir:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.metrics = JsonLines(self.path / "metrics.jsonl")
        self.events = JsonLines(self.path / "events.jsonl")
        self._identity = self.path / "run.json"

    def exists(self) -> bool:
        return self._identity.is_file()

    def identity(self) -> dict[str, Any]:
        """The format version, the run's `id` and its latest `attempt`."""
        if not self.exists():
            raise InputError(f"{self.path} is not a run directory: it has no run.json")
        try:
            identity = json.loads(self._identity.read_text())
            newer = identity["format"] > VERSION
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise InputError(f"cannot read {self._identity}: {error!r}") from None
        if newer:
            raise InputError(f"{self.path} was written by a newer Pitstop; upgrade to open it")
        return identity

    def check_usable(self) -> None:
        """Writes nothing."""
        require_writable("run.dir", self.path)
        if self.exists():
            self.identity()
        elif foreign := [name for name in _OURS if (self.path / name).exists()]:
            raise InputError(
                f"run.dir={self.path} is not a run, and a run would overwrite its {foreign[0]}; "
                "choose another folder"
            )

    def begin_attempt(self, config: Config, environment: dict[str, Any]) -> int:
        fresh: dict[str, Any] = {"format": VERSION, "id": secrets.token_hex(8), "attempt": -1}
        identity = self.identity() if self.exists() else fresh
        identity["attempt"] += 1
        (self.path / "logs").mkdir(parents=True, exist_ok=True)
        write_atomically(self._identity, json.dumps(identity) + "\n")
        write_atomically(self.path / "config.yaml", public_yaml(config))
        write_atomically(self.path / "environment.json", json.dumps(environment, indent=1) + "\n")
        return identity["attempt"]

    def config(self) -> dict[str, Any]:
        """As stored: resolved, and without secrets."""
        self.identity()
        file = self.path / "config.yaml"
        try:
            tree = yaml.safe_load(file.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise InputError(f"cannot read {file}: {' '.join(str(error).split())}") from None
        if not isinstance(tree, dict):
            raise InputError(f"cannot read {file}: it must map keys to values")
        return tree

    def event(self, event: str, **fields: Any) -> None:
        self.events.append({"time": time.time(), "event": event} | redact(fields))

    def checkpoints(self, configured: str | None) -> Path:
        return Path(configured).expanduser() if configured else self.path / "checkpoints"

    def log(self, writer: str, attempt: int) -> Path:
        return self.path / "logs" / f"attempt{attempt}_{writer}.log"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"


def require_writable(key: str, path: Path) -> None:
    path = path.absolute()
    nearest = next(p for p in (path, *path.parents) if os.path.lexists(p))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"{key}={path} cannot be used: {nearest} is not a writable folder")
