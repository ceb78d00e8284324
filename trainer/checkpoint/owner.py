"""Tells a run's checkpoints from those of another run, or of a copy of its directory.

Two runs in one `checkpoint.dir` would resume and prune each other's checkpoints.
"""

from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.format import Manifest
from trainer.run.directory import RunDir
from trainer.utils.errors import InputError


@dataclass(frozen=True)
class Owner:
    """A run directory, with the ids that it has had and the launches that it knows of."""

    run: RunDir
    ids: list[str]
    launches: list[str]

    @classmethod
    def of(cls, run: RunDir) -> "Owner":
        """Reads it from the run directory. One that has not begun has no id."""
        identity = run.identity() if run.exists() else {}
        ids = [*identity.get("former_ids", ()), identity["id"]] if identity else []
        return cls(run, ids, identity.get("launches", []))

    def check(self, manifest: Manifest, url: str) -> None:
        """Refuses to go on from, or to write beside, a checkpoint that is not this directory's."""
        writer = manifest.run_dir
        # Where only the checkpoints outlive a machine, the run directory is made anew.
        same_name = Path(manifest.config["run"]["dir"]) == self.run.path
        if not self.ids and (same_name or self.may_remove(manifest)):
            return
        if manifest.run_id not in self.ids:
            raise InputError(
                f"checkpoint.dir={url} belongs to the run in {writer}; use that run.dir, or "
                "another checkpoint.dir (train.init_from takes over the weights)"
            )
        if manifest.launch and manifest.launch not in self.launches:
            raise InputError(
                f"step {manifest.progress.step} in checkpoint.dir={url} was saved by a copy of "
                f"this run directory, in {writer}. Go on from there, or move the checkpoints that "
                "the copy has saved elsewhere"
            )

    def may_remove(self, manifest: Manifest) -> bool:
        """Whether it was saved from this path. Otherwise an original elsewhere may need it."""
        return Path(manifest.run_dir).resolve() == self.run.path.resolve()


def refuse_a_copy(run: RunDir, lease_token: str, url: str) -> None:
    """Refuses a copy of a run directory that would share its original's checkpoints."""
    original = run.original(lease_token)
    if original and original.has_config() and original.stored_checkpoints() == url:
        raise InputError(
            f"{run.path} is a copy of {original.path}, which keeps its checkpoints in {url} too. "
            "Copy those and set checkpoint.dir to the new place, or remove the original"
        )
