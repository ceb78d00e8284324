"""Scripts that attach go on in a stream where plain iteration would, or are refused."""

import copy
import itertools
import json
import os
from unittest import mock

import pytest
import torch
from testbed import iterables
from testbed.helpers import environment
from testbed.iterables import Stateful, noted, plainly
from testbed.scripted import ScriptRun
from torch.utils.data import DataLoader

from trainer import InputError, attach
from trainer.data.iterables import states
from trainer.scripts.generators import Generators
from trainer.scripts.loaders import OwnLoaders
from trainer.scripts.objects import attach_all
from trainer.scripts.replay import Replay
from trainer.scripts.witness import Witness


def script(folder, words, plan=None, **variables):
    run = ScriptRun(folder, f"streamed.py {words}", plan)
    run.env |= {"PYTHONPATH": environment()["PYTHONPATH"]} | variables
    return run


def test_batches_of_shards_and_of_one_stream_outlive_a_kill_and_keep_their_ranks(tmp_path, capfd):
    run = script(tmp_path, "batches 15", {8: "kill"}).execute()
    assert run.failures() == [("crash", 1)]
    shared = torch.tensor(plainly(Stateful(), 70)).view(7, 2, 5)
    for rank in (0, 1):
        with mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE="2"):
            own = plainly(iterables.Continuing(60, sharded=True), 40)
        assert noted(tmp_path, rank) == own[:10] + shared[:, rank].flatten().tolist() + own[10:]
    script(tmp_path, "batches 16").execute(ranks=1, code=2)
    assert "2 data-parallel rank(s) cannot be carried to 1" in capfd.readouterr().err


def test_batches_of_a_stream_need_no_supervisor_and_leave_the_generators_alone():
    before = Generators.capture()
    batches = attach(model=torch.nn.Identity()).batches(Stateful(), 20, 4)
    assert torch.cat([targets for _, targets in batches]).flatten().tolist() == plainly(
        Stateful(), 80
    )
    assert Generators.capture() == before


def test_a_script_that_leaves_out_a_finished_stream_is_refused(tmp_path, capfd):
    script(tmp_path, "epochs 4").execute(ranks=1)
    script(tmp_path, "epochs_left 6").execute(ranks=1, code=2)
    assert "begin with the first loop" in capfd.readouterr().err
    script(tmp_path, "epochs 6").execute(ranks=1)
    steps = (tmp_path / "rank0").read_text().splitlines()
    assert [n for step in steps for n in json.loads(step)] == 2 * plainly(iterables.Plain(), 6)


def test_zip_with_a_loader_goes_on_after_a_resume_at_the_end_of_an_epoch(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    script(tmp_path, "zip 3").execute(ranks=1)
    script(tmp_path, "zip 9").execute(ranks=1).assert_resumed_at(3)
    torch.manual_seed(0)
    loader = StatefulDataLoader(torch.arange(12.0), 4, shuffle=True)
    epochs = (zip(range(3), loader, strict=False) for _ in range(3))
    expected = [batch + torch.rand(()) for epoch in epochs for _, batch in epoch]
    assert noted(tmp_path, 0) == torch.cat(expected).tolist()


def test_an_attached_loader_that_would_lose_samples_is_refused(tmp_path):
    from torchdata.stateful_dataloader import StatefulDataLoader

    iterables.write_tars(tmp_path)
    for dataset, said in (
        (iterables.of_datasets(buffer=10), "cannot restore loader: the shuffle buffer"),
        (iterables.of_webdataset(tmp_path, "by time"), "other samples each time"),
    ):
        with pytest.raises(InputError, match=said):
            OwnLoaders(attach_all({"loader": StatefulDataLoader(dataset)})).check()


@pytest.mark.parametrize("workers", [0, 1])
def test_torchdata_reads_a_stream_again_as_it_did_or_is_refused(workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Augmented(torch.utils.data.IterableDataset):
        shift = 0

        def __iter__(self):
            for number in torch.randperm(20):
                yield number + self.shift + torch.rand(()) / 2

    def loader():
        Witness(made := StatefulDataLoader(Augmented(), 2, num_workers=workers))
        return made

    first, second = loader(), loader()
    batches = iter(first)
    for _ in range(4):
        next(batches)
        torch.rand(())  # As dropout does.
    state = first.state_dict()
    expected = torch.cat([*batches]).int()
    second.load_state_dict(state)
    assert torch.equal(torch.cat([*second]).int(), expected)
    second.load_state_dict(state)
    second.dataset.shift = 1
    with pytest.raises(InputError, match="does not give the batches that it gave before"):
        iter(second)


@pytest.mark.parametrize("kind", ["stateful", "datasets", "datasets, shuffled", "webdataset"])
def test_a_framework_s_loader_goes_on_in_a_later_epoch_of_a_stream(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(states, "_SHARE", 1e9)
    iterables.write_tars(tmp_path, 50)
    make = {
        "stateful": Stateful,
        "datasets": iterables.of_datasets,
        "datasets, shuffled": lambda: iterables.of_datasets(buffer=10),
        "webdataset": lambda: iterables.of_webdataset(tmp_path),
    }[kind]
    first, second = (Replay(torch.device("cpu"), 2) for _ in "ab")
    first.wrap(loader := DataLoader(make(), 2))
    list(loader)
    list(itertools.islice(loader, 21))
    second.wrap(resumed := DataLoader(make(), 2))
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    second.resume_at = 20
    rest = iter(resumed)
    batches = [next(rest)]
    second.require_same_batch()
    assert getattr(resumed.dataset, "reads", 0) <= 8
    seen = torch.cat([targets for _, targets in (*batches, *rest, *resumed)])
    assert seen.flatten().tolist() == plainly(make(), 150)[90:]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_a_trainer_resumes_a_stream_and_refuses_one_that_has_changed(framework, tmp_path, capfd):
    script(tmp_path, f"{framework} 10").execute(ranks=1)
    run = script(tmp_path, f"{framework} 25", SHIFT="1").execute(ranks=1, code=2)
    assert "the loader does not give the batches that it gave before" in capfd.readouterr().err
    script(tmp_path, f"{framework} 25", {17: "kill"}).execute(ranks=1)
    assert run.failures() == [("crash", 0)]
    expected = plainly(Stateful(), 120)
    assert noted(tmp_path, 0) == expected[:50]
    if framework == "lightning":  # That was an epoch's end. The other takes twice as long to start.
        script(tmp_path, f"{framework} 60").execute(ranks=1)
        assert noted(tmp_path, 0) == expected
