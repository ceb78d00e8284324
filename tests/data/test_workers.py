"""A loader's worker processes."""

import gc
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


class EndsAnyOtherProcess:
    """Garbage that only its own process can free, as a CUDA tensor or event is."""

    def __init__(self):
        self.pid = os.getpid()
        self.cycle = self

    def __del__(self):
        if os.getpid() != self.pid:
            os._exit(1)


def test_a_worker_never_collects_its_parents_garbage():
    def collect():
        assert gc.isenabled()
        gc.collect()

    EndsAnyOtherProcess()
    worker = workers.Forks().Process(target=collect)
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    assert gc.isenabled()
