"""Tasks, callbacks, groups, stages and the weight average give one result under every layout."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from testbed import plain_loop
from testbed.faults import kill_after
from testbed.helpers import Run, assert_compiled
from testbed.hooks import COUPLED, EVERYTHING, assert_same_everything, zigzag

RECIPES = {"everything": EVERYTHING, "coupled": COUPLED}
QUICK = [("ddp", 2), ("fsdp", 2)]
SLOW = [
    ("fsdp", 3),
    ("fsdp tp=2", 2),
    ("fsdp pp=2", 2),
    ("fsdp pp=2 schedule=interleaved", 4),
    ("deepspeed zero=1 tp=2", 4),
    ("deepspeed zero=2", 2),
    ("deepspeed zero=3", 2),
    ("deepspeed pp=2", 4),
]
ON_GPUS = ("train.device=cuda", "train.precision=fp32", "train.compile=false")


def strategy(layout):
    name, *keys = layout.split()
    return (f"strategy={name}", *(f"strategy.{key}" for key in keys))


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """One process that takes each batch in one pass."""
    return functools.cache(
        lambda name: Run(tmp_path_factory.mktemp(name)).train(
            *RECIPES[name], "train.micro_batch=99"
        )
    )


@pytest.mark.parametrize("name", RECIPES)
def test_one_process_gives_the_numbers_of_a_plain_loop(name, alone):
    model, data = plain_loop.materials(RECIPES[name])
    model.blocks[1].attention.out.weight.requires_grad_(False)
    adam = []
    for key, parameter in model.named_parameters():
        rate = 0.003 if key.startswith("blocks.0.") else 0.01
        if not key.startswith("blocks.3.mlp."):
            decay = 0.5 if key.endswith("norm.weight") else 0.01
            adam.append({"params": [parameter], "lr": rate, "weight_decay": decay})
    optimizers = [
        torch.optim.AdamW(adam, eps=1e-4),
        torch.optim.SGD(model.blocks[3].mlp.parameters(), lr=0.2, momentum=0.8),
    ]

    def loss_of(inputs, targets, model=model):
        logits = model(inputs)
        z = logits.logsumexp(-1)[targets != -100].square().mean()
        losses = {"loss": F.cross_entropy(logits.transpose(1, 2), targets), "loss_z": 0.01 * z}
        mean = logits[:, 0].softmax(-1).mean(0)
        return losses | ({"loss_spread": (mean * mean.log()).sum()} if name == "coupled" else {})

    total = torch.zeros(19)

    @torch.no_grad()
    def meddle(step, average):
        for weight in (*(block.mlp.down.weight for block in model.blocks), model.head.weight):
            weight.copy_(0.99 * weight + 0.01 * weight.flip(0))
        total.add_(average(torch.arange(8)[None])[0, -1])

    stream = plain_loop.batches(data, [5, 5, 11, 11, 11, 4])
    plain = plain_loop.train(
        model, optimizers, loss_of, stream, lambda s: zigzag(s, 6), 0.6, meddle
    )
    inputs, targets = plain_loop.validation(data.named_val["near"])
    mass = plain.average(inputs).softmax(-1)[targets != -100].mean(0)
    scores = {
        "val_loss/near": loss_of(inputs, targets, plain.average)["loss"],
        "val_entropy/near": -(mass * mass.log()).sum(),
        "val_count/near": (targets != -100).sum(),
        "total": total.norm(),
        "calls": 6,
    }
    plain_loop.assert_follows(alone(name), plain, scores)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(
    ("layout", "ranks"), [*QUICK, *(pytest.param(*one, marks=pytest.mark.slow) for one in SLOW)]
)
def test_a_layout_matches_one_process_across_a_kill_and_a_resume_elsewhere(
    name, layout, ranks, alone, new_run, tmp_path
):
    split = (*RECIPES[name], *strategy(layout))
    run = new_run().train(*split, *kill_after(2, tmp_path), "train.stop_at=4", ranks=ranks)
    assert run.failures() == [("crash", 1)]
    assert_same_everything(run.train(*RECIPES[name]), alone(name))


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("everything", "fsdp", "deepspeed zero=2"),
        pytest.param("coupled", "ddp", "deepspeed zero=3", marks=pytest.mark.newest_torch),
        ("coupled", "fsdp pp=2", "fsdp tp=2"),
    ],
)
def test_two_gpus_match_one_cpu(name, first, second, alone, new_run, tmp_path):
    recipe = (*RECIPES[name], *ON_GPUS)
    run = new_run()
    run.train(*recipe, *strategy(first), *kill_after(2, tmp_path), "train.stop_at=4", ranks=2)
    assert run.failures() == [("crash", 1)]
    assert_same_everything(run.train(*recipe, *strategy(second), ranks=2), alone(name), 1e-4)


@pytest.mark.gpu
@pytest.mark.newest_torch
def test_the_tuned_path_stays_near_fp32(alone, new_run):
    run = new_run().train(*COUPLED, "train.device=cuda", "strategy=fsdp")
    assert_compiled(run)
    for key in ("loss", "loss_spread", "val_loss/near"):
        assert run.column(key) == pytest.approx(alone("coupled").column(key), abs=0.02)
    assert all(map(math.isfinite, run.column("total")))
