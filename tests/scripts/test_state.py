"""What `attach` stores and refuses, and the batches of `run.batches`."""

import collections
import contextlib
import copy
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from testbed.helpers import on_ranks
from torch import nn
from torch.utils.data import DataLoader, RandomSampler

from trainer import InputError, attach
from trainer.checkpoint.format import Manifest
from trainer.checkpoint.saver import AsyncSaver
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema.training import CheckpointConfig
from trainer.distributed.world import World, init_world
from trainer.run.lease import Lease
from trainer.scripts.generators import Generators
from trainer.scripts.objects import attach_all
from trainer.scripts.replay import Replay
from trainer.scripts.state import ScriptState

ALONE = World(0, 1, 0, 1, torch.device("cpu"))


class Holder:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def save(folder, world=ALONE, **objects):
    state = ScriptState(attach_all(objects), world)
    state.progress.step = 1
    store = CheckpointStore(str(folder))
    if not world.rank:
        store.storage.take_over(Lease.take(folder, 30).fence)
    saver = AsyncSaver(store, CheckpointConfig(), world)
    saver.save(state.collect(), Manifest(state.progress, {}, state.info, "run"))
    saver.wait()
    return state


def load(folder, world=ALONE, **objects):
    state = ScriptState(attach_all(objects), world)
    state.load(CheckpointStore(str(folder)).open(1))
    return state


def training(seed, kind=torch.optim.AdamW, width=3):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Linear(width, 3))
    temperature = nn.Parameter(torch.rand(()))
    optimizer = kind([*model.parameters(), temperature], lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])
    return {"model": model, "optimizer": optimizer, "schedule": schedule}


def take_steps(objects, count=2):
    model, optimizer, schedule = objects.values()
    parameters = optimizer.param_groups[0]["params"]

    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) * parameters[-1]).square().mean()
        loss.backward()
        return loss

    for _ in range(count):
        inputs = torch.randn(4, 3) * random.gauss() * np.random.randn()
        optimizer.step(closure)
        schedule.step()
    return [*parameters, *model.buffers()]


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.Adafactor, torch.optim.LBFGS])
def test_training_goes_on_exactly_with_a_parameter_that_is_in_no_module(tmp_path, kind):
    first = training(0, kind)
    take_steps(first, 1)
    save(tmp_path, **first)
    expected = take_steps(first)
    second = training(1, kind)
    load(tmp_path, **second).restore_generators()
    torch.testing.assert_close(take_steps(second), expected, rtol=0, atol=0)


def test_plain_state_comes_back_as_it_was(tmp_path):
    value = [collections.Counter({2: 1}), b"\0\xff", (1, {"a": {3}}), float("inf"), tmp_path, None]
    array = np.arange(6, dtype=np.uint32).reshape(2, 3).T
    save(tmp_path, plain=Holder(value), array=Holder(array), odd=Holder(torch.tensor(torch.nan)))
    restored = {name: Holder() for name in ("plain", "array", "odd")}
    load(tmp_path, **restored)
    assert repr(restored["plain"].value) == repr(value)
    np.testing.assert_array_equal(restored["array"].value, array, strict=True)
    assert restored["odd"].value.isnan()


def test_an_optimizer_keeps_state_that_is_more_precise_than_its_parameter(tmp_path):
    def build():
        model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters())}

    first, second = build(), build()
    first["optimizer"].state[first["model"].weight]["master"] = torch.full((1, 1), 1.0001)
    save(tmp_path, **first)
    load(tmp_path, **second)
    assert second["optimizer"].state[second["model"].weight]["master"] == torch.tensor(1.0001)


def with_own_states(folder):
    world = init_world("cpu")

    def build(own):
        shard = nn.Linear(2, 2)
        nn.init.constant_(shard.weight, own * world.rank)
        nn.init.constant_(shard.bias, own)
        return {"model": shard, "order": Holder(torch.arange(2).roll(own * world.rank))}

    saved = build(1)
    fixed_by = save(folder, world, **saved).fixed_by
    dist.barrier()
    loaded = build(0)
    load(folder, world, **loaded)
    states = [[one.state_dict() for one in objects.values()] for objects in (saved, loaded)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    return fixed_by


def test_each_rank_gets_back_what_differs_between_them_and_the_size_is_then_fixed(tmp_path):
    assert (
        on_ranks(2, with_own_states, tmp_path) == ["the state of order differs between ranks"] * 2
    )
    with pytest.raises(InputError, match=r"needs 2 rank\(s\), and this launch has 1"):
        load(tmp_path, model=nn.Linear(2, 2), order=Holder())


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        (
            lambda: training(0, width=4),
            r"model does not fit .*: 0.bias is \[4\] here and \[3\] there",
        ),
        (lambda: training(0, torch.optim.SGD), "optimizer is SGD here and AdamW there"),
        (lambda: training(0) | {"ema": Holder()}, "ema is Holder here and not attached there"),
        (lambda: {"model": training(0)["model"]}, "optimizer is not attached here"),
    ],
)
def test_state_that_no_longer_fits_is_named(tmp_path, objects, message):
    save(tmp_path, **training(0))
    with pytest.raises(InputError, match=message):
        load(tmp_path, **objects())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: attach(), "has been given nothing"),
        (lambda: attach(nn.Linear(1, 1)), "anything else by name"),
        (lambda: attach(step=3), r"attach\(step=...\) needs an object with state_dict"),
        (lambda: attach(hook=Holder(print)), "cannot store hook: it holds a builtin_function"),
        (lambda: attach(model=nn.LazyLinear(1)), "cannot store model: .* no values yet"),
        (lambda: attach(a=Holder()).batches(iter([]), 2, 1), "a length and an index"),
        (lambda: attach(a=Holder()).batches([1], 0, 1), "global_batch=0 must be"),
        (lambda: attach(a=Holder()).log(loss=torch.ones(2)), "takes one number"),
        (lambda: attach(a=Holder()).log(step=1), "that name is taken"),
    ],
)
def test_misuse_is_named_at_once(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_steps_count_from_the_start_of_the_run_and_stop_ends_them():
    run = attach(a=Holder())
    assert (list(run.steps(2)), list(run.steps(3)), run.step) == ([0, 1], [2], 3)
    with pytest.raises(InputError, match="steps=3 counts from the run's start"):
        run.steps(3)
    assert [run.stop() for _ in run.steps(9)] == [None]


def test_global_batches_are_the_same_on_any_ranks_and_leave_the_generators_alone(monkeypatch):
    monkeypatch.setattr(dist, "is_initialized", lambda: False)  # Other tests leave a group of one.

    def global_batches(ranks, workers=0):
        shares = []
        for rank in range(ranks):
            monkeypatch.setenv("RANK", str(rank))
            monkeypatch.setenv("WORLD_SIZE", str(ranks))
            shares.append(
                torch.stack([*attach(a=Holder()).batches(Noisy(), 8, 5, workers=workers)])
            )
        return torch.cat(shares, dim=1).flatten(0, 1)

    before = Generators.capture()
    samples = global_batches(1)
    assert torch.equal(global_batches(4), samples)
    assert torch.equal(global_batches(2, workers=1), samples)
    assert Generators.capture() == before
    first, second = samples[:, 0].view(2, 20).tolist()
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))
    assert len(samples[:, 1:].unique()) == 120
    with pytest.raises(InputError, match="3 ranks cannot share global_batch=8 evenly; use 6 or 9"):
        global_batches(3)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("own_generator", [False, True])
def test_a_replayed_epoch_goes_on_with_the_batches_of_a_plain_loader(workers, own_generator):
    def loader():
        generator = torch.Generator().manual_seed(1) if own_generator else None
        return DataLoader(
            Noisy(), 2, sampler=RandomSampler(Noisy(), generator=generator), num_workers=workers
        )

    def epoch(batches, at_each=lambda number: None):
        seen = []
        for batch in batches:
            at_each(len(seen))
            seen.append(batch + torch.rand(()))
        return torch.stack(seen)

    start = Generators.capture()
    plain = loader()
    expected = [epoch(plain) for _ in range(3)]
    start.restore()
    first, second, kept = Replay(ALONE.device, 2), Replay(ALONE.device, 2), {}
    first.wrap(recorded := loader())
    epoch(recorded)
    epoch(recorded, lambda number: kept.update({number: copy.deepcopy(first.state_dict())}))
    second.wrap(resumed := loader())
    second.load_state_dict(kept[6])
    second.resume_at = 6

    def check(number):
        with (
            pytest.raises(InputError, match="not give the") if number else contextlib.nullcontext()
        ):
            second.require_same_batch()

    assert torch.equal(epoch(resumed, check), expected[1][6:])
    assert torch.equal(epoch(resumed), expected[2])


def test_settings_that_cannot_be_restored_are_refused_by_name(tmp_path):
    import lightning
    import transformers

    from trainer.scripts import hf
    from trainer.scripts import lightning as adapter

    settings = transformers.TrainingArguments(tmp_path, auto_find_batch_size=True, use_cpu=True)
    with pytest.raises(InputError, match="cannot restore auto_find_batch_size"):
        hf.attach(transformers.Trainer(nn.Linear(1, 1), settings), None, None)
    averaging = lightning.pytorch.callbacks.StochasticWeightAveraging(0.1)
    with pytest.raises(InputError, match="the callback StochasticWeightAveraging"):
        adapter.attach(lightning.Trainer(accelerator="cpu", callbacks=averaging), None, None)
    with pytest.raises(InputError, match="persistent_workers=True"):
        Replay(ALONE.device, 1).wrap(DataLoader([1], num_workers=1, persistent_workers=True))
