"""The files of one run. docs/runs.md describes them."""

import contextlib
import json
import re
import secrets
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from trainer.config import upgrade
from trainer.config.schema.placement import PlacementConfig
from trainer.config.secrets import public_yaml, redact
from trainer.run.lease import current_holder
from trainer.run.records import JsonLines, Row
from trainer.utils.errors import InputError, Unavailable, brief
from trainer.utils.files import require_writable, write_atomically
from trainer.utils.mounts import require_renames

CHECKPOINT_FOLDER = re.compile(r"step_(\d{8,})")
_RUN_FILES = ("config.yaml", "environment.json", "metrics.jsonl", "events.jsonl")


def new_name() -> str:
    """Makes up the path of a new run directory, from the time and a random suffix."""
    return f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"


class Attempt(NamedTuple):
    """Identifies one start of a run's ranks. Attempts are numbered from 0."""

    run_id: str
    number: int


class RunDir:
    """A run directory, with the paths, readers and writers of its files. It may not exist yet."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.metrics = JsonLines(self.path / "metrics.jsonl")
        self.events = JsonLines(self.path / "events.jsonl")
        self.health = JsonLines(self.path / "health.jsonl")
        self.ledger = JsonLines(self.path / "ledger.jsonl")
        self.job_file = self.path / "job.json"
        self.logs = self.path / "logs"
        self.report = self.path / "report.html"
        self.tensorboard = self.path / "tensorboard"
        # The secret by which the run's nodes know each other.
        self.secret_file = self.path / "secret"
        # Keeps the user's code for a job that is requeued.
        self.code_file = self.path / "code.json"
        # The folder through which the nodes of `pitstop doctor` talk to each other.
        self.doctor = self.path / "doctor"
        # Where `pitstop export` puts a Hugging Face model, and LoRA's adapters, by default.
        self.hf_export = self.path / "hf"
        self.adapter_export = self.path / "adapter"
        # Files from the Hugging Face hub, for nodes that share no other folder.
        self.hub = self.path / "hub"
        # The small files of a Hugging Face model, and of a tokenizer that is not the model's.
        self.kept_model = self.path / "kept" / "model"
        self.kept_tokenizer = self.path / "kept" / "tokenizer"
        # The tokens of streamed sources around the run's position. They can be made again.
        self.stream = self.path / "stream"
        self._identity = self.path / "run.json"

    @classmethod
    def of_checkpoint(cls, checkpoint: Path) -> "RunDir":
        """The run that `checkpoint` belongs to, if it lies in the usual place."""
        return cls(checkpoint.parent.parent)

    def exists(self) -> bool:
        """Whether a run has begun in this folder."""
        return self._identity.is_file() or bool(self._recorded_identity())

    def _recorded_identity(self) -> dict[str, Any]:
        """The copy of `run.json` among the events. A purge takes the files that are old first."""
        with contextlib.suppress(OSError):
            for row in reversed(list(self.events.having("run"))):
                if row.get("event") == "attempt":
                    return row["run"]
        return {}

    def _stored_identity(self) -> dict[str, Any]:
        try:
            return json.loads(self._identity.read_text())
        except FileNotFoundError:
            if recorded := self._recorded_identity():
                return recorded
            raise

    def identity(self) -> dict[str, Any]:
        """Reads `run.json`: the format version, the run's `id` and its latest `attempt`."""
        if not self.exists():
            raise InputError(f"{self.path} is not a run directory: it has no run.json")
        try:
            identity = self._stored_identity()
            upgrade.without_stamp("run directory", identity)
        except (OSError, ValueError, AttributeError) as error:
            kind = Unavailable if isinstance(error, OSError) else InputError
            raise kind(f"cannot read {self._identity}: {error!r}") from None
        return identity

    def id(self) -> str | None:
        """The run's id, or None if no run has begun here."""
        return self.identity()["id"] if self.exists() else None

    def launches(self) -> list[str]:
        """The tokens of the leases under which attempts have begun, the oldest first."""
        return self.identity().get("launches", []) if self.exists() else []

    def parent(self) -> dict[str, Any] | None:
        """For a fork: the `id` and `dir` of the run that it continues, and from which `step`."""
        return self.identity().get("parent") if self.exists() else None

    def original(self, launch: str) -> "RunDir | None":
        """The directory that this one was copied from, if it is still there to be seen.

        `launch` is the token of this one's lease, by which it is known under another mount.
        """
        with contextlib.suppress(OSError, InputError, LookupError, TypeError):
            identity = self.identity()
            other = RunDir(identity.get("path") or self.config()["run"]["dir"])
            if not other.path.samefile(self.path) and other.id() == identity["id"]:
                holder = current_holder(other.path)
                return None if holder and holder.token in ("", launch) else other
        return None

    def check_usable(self) -> None:
        """Refuses a folder that is not writable, or whose files a new run would overwrite.

        It writes nothing.
        """
        require_writable("run.dir", self.path)
        require_renames("run.dir", self.path)
        # In this order, since another node may be beginning the run.
        foreign = [name for name in _RUN_FILES if (self.path / name).exists()]
        if self.exists():
            self.identity()
        elif foreign:
            raise InputError(
                f"run.dir={self.path} is not a run, and a run would overwrite its {foreign[0]}; "
                "choose another folder"
            )

    def begin_attempt(
        self,
        config: PlacementConfig | None,
        environment: dict[str, Any],
        launch: str,
        inherited: tuple[str, list[str]] | None = None,
        parent: dict[str, Any] | None = None,
        hub_commits: dict[str, str] | None = None,
    ) -> Attempt:
        """Counts a new attempt of the `launch` with that token, and stores what it runs with.

        A new directory takes over the id and the launches of the checkpoints that it goes on from,
        which are `inherited`. A copy of a directory gets an id of its own. Without a `config`, the
        stored one stays.
        """
        known_id, launches = inherited or (secrets.token_hex(8), [])
        fresh = upgrade.stamp("run directory") | {
            "id": known_id,
            "attempt": -1,
            "launches": launches,
        }
        identity: dict[str, Any] = self.identity() if self.exists() else fresh
        if self.original(launch):
            identity["former_ids"] = [*identity.get("former_ids", ()), identity["id"]]
            identity["id"] = secrets.token_hex(8)
        identity["path"] = str(self.path.resolve())
        identity["launches"] = list(dict.fromkeys([*identity.get("launches", ()), launch]))
        identity["attempt"] += 1
        if parent:
            identity["parent"] = parent
        if hub_commits:
            identity["hub"] = hub_commits
        self.logs.mkdir(parents=True, exist_ok=True)
        write_atomically(self._identity, json.dumps(identity) + "\n")
        self.event("attempt", run=identity)
        if config:
            write_atomically(self.path / "config.yaml", public_yaml(config))
        write_atomically(self.path / "environment.json", json.dumps(environment, indent=1) + "\n")
        return Attempt(identity["id"], identity["attempt"])

    def first_launch(self, now: datetime) -> datetime:
        """The time that `${now:…}` gives in this run. The first caller's `now` is kept."""
        file = self.path / "now"
        self.path.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError), file.open("x") as new:
            new.write(now.isoformat())
        for _ in range(100):  # Another node may be writing it.
            with contextlib.suppress(ValueError, FileNotFoundError):
                return datetime.fromisoformat(file.read_text())
            time.sleep(0.1)
        raise InputError(f"{file} holds no time; delete it")

    def hub_commits(self) -> dict[str, str]:
        """The commit that the run uses of its model on the Hugging Face hub, by `NAME@REVISION`."""
        return self.identity().get("hub", {}) if self.exists() else {}

    def environment(self) -> dict[str, Any]:
        """The versions and hardware of the latest attempt, or `{}` if they cannot be read."""
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.path / "environment.json").read_text(encoding="utf-8"))
        return {}

    def has_config(self) -> bool:
        """Whether a run has begun here and stored its config."""
        return self.exists() and (self.path / "config.yaml").exists()

    def config(self) -> dict[str, Any]:
        """Reads the stored config, which is resolved and has no secrets."""
        self.identity()
        file = self.path / "config.yaml"
        try:
            tree = yaml.safe_load(file.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            kind = Unavailable if isinstance(error, OSError) else InputError
            raise kind(f"cannot read {file}: {brief(error)}") from None
        if not isinstance(tree, dict):
            raise InputError(f"cannot read {file}: it must map keys to values")
        return tree

    def event(self, event: str, **fields: Any) -> None:
        """Appends an event to `events.jsonl`, with the time and without secrets."""
        self.events.append(event_row(event, fields))

    def checkpoints(self, configured: str | None) -> str:
        """The folder or URL of the checkpoints. `configured` is the value of `checkpoint.dir`."""
        if configured and "://" in configured:
            return configured.rstrip("/")
        return str(Path(configured).expanduser() if configured else self.path / "checkpoints")

    def stored_checkpoints(self) -> str:
        """The folder or URL where the latest attempt put its checkpoints."""
        return self.checkpoints(self.config().get("checkpoint", {}).get("dir"))

    def last_saved(self) -> int:
        """The step of the latest checkpoint on record, or 0."""
        for rows in (self.events.recent(), self.events.having("step")):
            if steps := [row["step"] for row in rows if row["event"] == "checkpoint"]:
                return steps[-1]
        return 0

    def newest_checkpoint(self) -> int:
        """The step of the newest checkpoint that exists, or 0. For S3 it goes by the record."""
        place = self.stored_checkpoints() if self.has_config() else self.checkpoints(None)
        if "://" in place:
            return self.last_saved()
        found = (CHECKPOINT_FOLDER.fullmatch(path.name) for path in Path(place).glob("step_*"))
        return max((int(match[1]) for match in found if match), default=0)

    def has_not_finished(self) -> bool:
        """Whether a checkpoint is on record, with no end of training after it."""
        marks = [
            r["event"] for r, _ in self.events.read() if r["event"] in ("checkpoint", "finish")
        ]
        return marks[-1:] == ["checkpoint"]

    def request_stop(self, token: str) -> None:
        """Asks the nodes that exist now to stop, and the ranks under the lease with `token`.

        It stays, for a node that is frozen. The token keeps it from stopping a later launch.
        """
        write_atomically(self.path / "stop", f"{token} {secrets.token_hex(8)}")

    def stop_request(self) -> str:
        """The latest request to stop, which differs from every other, or an empty string."""
        with contextlib.suppress(FileNotFoundError):
            return (self.path / "stop").read_text()
        return ""

    def stop_requested(self, token: str) -> bool:
        """Whether the launch that holds the lease with `token` has been asked to stop."""
        return self.stop_request().partition(" ")[0] == token

    def restarts(self) -> dict[str, Any]:
        """The supervisor's stored record of failures and restarts, or `{}` if there is none."""
        with contextlib.suppress(OSError, ValueError):
            return json.loads((self.path / "restarts.json").read_text())
        return {}

    def record_restarts(self, record: dict[str, Any]) -> None:
        """Stores the supervisor's record of failures and restarts, without secrets."""
        write_atomically(self.path / "restarts.json", json.dumps(redact(record)) + "\n")

    def job(self) -> dict[str, str]:
        """The scheduler's latest job for this run, if there has been one."""
        with contextlib.suppress(OSError, ValueError):
            match json.loads(self.job_file.read_text()):
                case {"scheduler": "slurm" | "k8s", "id": str()} as record:
                    return dict(record)
        return {}

    def record_job(self, job: dict[str, str]) -> None:
        """Stores the scheduler's job, and keeps the fields already stored for the same job.

        The job itself does not know when it was `submitted`.
        """
        before = self.job()
        kept = before if before.get("id") == job["id"] else {}
        write_atomically(self.job_file, json.dumps(kept | job) + "\n")

    def stacks(self, rank: int) -> Path:
        """The file for the stack dump of a hung rank, named for the present time."""
        return self.logs / f"hang_{time.strftime('%Y%m%d-%H%M%S')}_rank{rank}.txt"

    def trace(self, step: int, rank: int) -> Path:
        """The file for one rank's profiler trace of one step."""
        return self.path / "traces" / f"step{step}_rank{rank}.json"

    def log(self, writer: str, attempt: int) -> Path:
        """The log file of one `writer`, such as a rank, in one attempt."""
        return self.logs / f"attempt{attempt}_{writer}.log"

    def slurm_log(self, job: str) -> Path:
        """The file that takes the output of a Slurm job."""
        return self.logs / f"slurm_{job}.log"

    def doctor_card(self, node: str) -> Path:
        """The file through which a node of `pitstop doctor` talks to the others."""
        return self.doctor / f"node-{node}.json"

    def doctor_nodes(self) -> list[str]:
        """The nodes that have written a `doctor_card`, in order."""
        return sorted(file.stem.removeprefix("node-") for file in self.doctor.glob("node-*.json"))


def event_row(event: str, fields: dict[str, Any]) -> Row:
    """The row of an event that happens now, without secrets."""
    return {"time": time.time(), "event": event} | redact(fields)


def flight_record_beside(stacks: Path) -> Path:
    """The file for NCCL's flight record that belongs to a hung rank's `stacks`."""
    return stacks.with_suffix(".nccl")
