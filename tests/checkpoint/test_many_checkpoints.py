"""A save's cost does not grow with the checkpoints that a run keeps."""

from trainer.checkpoint.format import Manifest, Progress
from trainer.checkpoint.store import CheckpointStore, folder_name
from trainer.config.schema.training import CheckpointConfig
from trainer.data import DataInfo
from trainer.run.lease import Lease


def test_pruning_reads_no_manifest_twice(tmp_path, monkeypatch):
    def save(step, **settings):
        scores = {"val_loss": abs(step - 203)}
        manifest = Manifest(Progress(step), {"checkpoint": settings}, DataInfo(""), "id", scores)
        (tmp_path / folder_name(step)).mkdir()
        (tmp_path / folder_name(step) / "manifest.json").write_bytes(manifest.encode())

    for step in range(1, 201):  # An earlier launch has promised to keep these.
        save(step, keep_every=1)
    store = CheckpointStore(str(tmp_path))
    lease = Lease.take(tmp_path, 5)
    store.storage.take_over(lease.fence)
    opened = []
    really_open = store.storage.open
    monkeypatch.setattr(store.storage, "open", lambda n: opened.append(n) or really_open(n))
    for step in range(201, 211):
        save(step)
        store.prune(CheckpointConfig(keep=2, keep_best=1), step)
    lease.release()
    assert store.steps() == [*range(1, 201), 203, 209, 210]
    assert len(opened) == len(set(opened)) == 210
