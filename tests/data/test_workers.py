"""A loader's worker processes."""

import os
import time

from torch.utils.data import DataLoader

from trainer.data.batching import workers


def test_a_worker_that_deadlocks_inside_fork_is_forked_again(monkeypatch):
    monkeypatch.setattr(workers, "_START_SECONDS", 0.3)
    stuck = [False, True, True]
    os.register_at_fork(
        after_in_child=lambda: stuck and stuck[0] and time.sleep(600),
        after_in_parent=lambda: stuck and stuck.pop(0),
    )
    loader = DataLoader(range(6), None, num_workers=2, multiprocessing_context=workers.Forks())
    assert list(loader) == list(range(6))
    assert not stuck
