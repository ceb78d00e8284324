"""Drawn runs give the numbers of a plain PyTorch loop, or are refused before they train."""

import copy
import json
import pydoc
import random
from dataclasses import dataclass

import pytest
import torch
from testbed import drawn
from testbed.helpers import the_error
from testbed.hooks import zigzag

from launch import cli
from trainer.data.batching.order import SampleOrder
from trainer.utils.seeds import derive_seed

STEPS = 5
LR = 0.03
# Seed 47 resumes a scalar weight under ZeRO-3, with an optimizer that has counters.
QUICK = (*range(39), 47)
LONG = 400
ENGINES = ("ddp", "fsdp", "ddp", *(f"deepspeed strategy.zero={zero}" for zero in (1, 2, 3)), "fsdp")
# The most that a sharding engine may refuse; DDP may refuse nothing.
BEYOND_SHARDING = {
    *("complex", "integer", "experts", "skipped"),
    *(
        "testbed.drawn.Centred",
        "testbed.drawn.Normalised",
        "testbed.drawn.by_shape",
        "testbed.drawn.by_place",
    ),
}
COUNTING = {
    "testbed.drawn.Remembering",
    "testbed.drawn.Lookahead",
    *(n for n in drawn.OPTIMIZERS if "Free" in n),
}

# The settings of each extra.
EXTRAS = {
    "ema": ["train.ema=0.6"],
    "slowed": ["param_groups.slow.match=blocks.0.*", "param_groups.slow.lr_scale=0.3"],
    "held": ["param_groups.held.match=stem.weight", "param_groups.held.frozen=true"],
    "callback": ["callbacks.shrink._target_=testbed.drawn.Shrinker"],
    "blocks": ["train.blocks=[blocks.0,blocks.2]"],
    "schedule": [],
    "epochs": [],
    "stages": [],
    "fork": [],
}


@dataclass
class Case:
    features: list
    shape: str
    width: int
    size: int
    loss: str
    optimizer: str
    clip: float
    engine: str
    ranks: int
    micro_batch: int
    recomputed: bool
    resumed_under: str | None
    extras: tuple = ()
    norm_batch: int | None = None

    @classmethod
    def draw(cls, seed):
        draw = random.Random(seed)
        shape = draw.choice(drawn.SHAPES)
        size = draw.choice([12, 13, 16])
        losses = [
            name for name in drawn.LOSSES if (name in drawn.FOR_NUMBERS) == (shape == "numbers")
        ]
        engine = ENGINES[seed % len(ENGINES)]
        # Refusals would crowd out the comparisons.
        rare = {
            name: 0.1 if name in BEYOND_SHARDING and engine != "ddp" else 0.35
            for name in drawn.FEATURES
        }
        case = cls(
            features=[name for name in drawn.FEATURES if draw.random() < rare[name]],
            shape=shape,
            width=draw.choice([5, 6, 9]),
            size=size,
            loss=draw.choice(losses),
            optimizer=list(drawn.OPTIMIZERS)[seed % len(drawn.OPTIMIZERS)],
            clip=draw.choice([0, 0.5]),
            engine=engine,
            ranks=draw.choice([1, 2, 2]),
            micro_batch=draw.choice([4, 5, size]),
            recomputed=draw.random() < 0.3,
            resumed_under=draw.choice([None, engine, engine, "ddp"]),
        )
        case.extras = tuple(name for name in EXTRAS if draw.random() < 0.35 and case.allows(name))
        chances = {"unused": 0.4, "skipped": 0.1 if "deepspeed" in engine else 0.5}
        case.features += [name for name in drawn.IDLE if draw.random() < chances[name]]
        case.norm_batch = draw.choice([None, 7])
        return case

    @property
    def samples(self):
        return self.size * (2 if "skipped" in self.features else 1)

    def batch_at(self, step):
        return self.size * (2 if "stages" in self.extras and step >= 2 else 1)

    def allows(self, extra):
        if extra == "ema":
            return "Free" not in self.optimizer
        if extra in ("slowed", "held"):
            return self.optimizer not in (*drawn.TAKE_NO_GROUPS, "testbed.drawn.regrouped")
        return True

    def overrides(self, engine):
        settings = {
            "model": {
                "_target_": "testbed.drawn.Net",
                "features": self.features,
                "shape": self.shape,
                "width": self.width,
            },
            "data": {"_target_": "testbed.drawn.data", "shape": self.shape, "size": self.samples},
            "task": {"_target_": "testbed.drawn.loss", "name": self.loss},
            "optimizer": {"_target_": self.optimizer, "lr": LR} | drawn.OPTIMIZERS[self.optimizer],
            "schedule": {"decay": "linear", "final_ratio": 0.2},
            "train": {
                "steps": STEPS,
                "global_batch": self.size,
                "micro_batch": self.micro_batch,
                "clip": self.clip,
                "activation_checkpointing": self.recomputed,
            },
        }
        if "schedule" in self.extras:
            settings["schedule"] = {"_target_": "testbed.hooks.zigzag"}
        if "stages" in self.extras:
            settings["train"]["stages"] = f"[{{step: 3, global_batch: {2 * self.size}}}]"
        if "epochs" in self.extras:
            del settings["train"]["steps"]
            settings["train"]["epochs"] = sum(map(self.batch_at, range(STEPS))) / self.samples
        if self.norm_batch and "batch_norm" in self.features:
            settings["train"] |= {"norm_batch": self.norm_batch, "micro_batch": None}
        return [
            *f"strategy={engine}".split(),
            *(override for name in self.extras for override in EXTRAS[name]),
            *(
                f"{section}.{key}={value if isinstance(value, str) else json.dumps(value)}"
                for section, values in settings.items()
                for key, value in values.items()
            ),
        ]


def plain_loop(case, norm_batch):
    """The losses, the validation loss and the weights."""
    model = drawn.Net(case.features, case.shape, case.width)
    criterion = drawn.loss(case.loss)
    train, val = (split.tensors for split in drawn.data(case.shape, case.samples))
    has = case.extras.__contains__
    model.stem.weight.requires_grad_(not has("held"))
    trainable = [p for p in model.parameters() if p.requires_grad]
    slowed = set(model.blocks[0].parameters() if has("slowed") else ())
    groups = [
        {"params": [p for p in trainable if p.ndim >= 2 and p not in slowed]},
        {"params": [p for p in trainable if p.ndim < 2 and p not in slowed], "weight_decay": 0.0},
    ]
    for parameter in slowed:
        decay = {"weight_decay": 0.0} if parameter.ndim < 2 else {}
        groups.append({"params": [parameter], "lr": 0.3 * LR, **decay})
    optimizer = pydoc.locate(case.optimizer)(
        trainable if case.optimizer in drawn.TAKE_NO_GROUPS else groups,
        lr=LR,
        **drawn.OPTIMIZERS[case.optimizer],
    )
    if has("schedule"):
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: zigzag(n + 1, STEPS))
    else:
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.2, STEPS - 1)
    average = {parameter: parameter.detach().clone() for parameter in trainable}

    def loss_of(outputs, targets):
        return criterion(
            outputs.transpose(1, 2) if case.shape == "classes_last" else outputs, targets
        )

    getattr(optimizer, "train", lambda: None)()
    losses = []
    order = SampleOrder(case.samples, derive_seed(0, "train"))
    position = 0
    for step in range(STEPS):
        optimizer.zero_grad()
        batch = torch.from_numpy(order.indices(position, position + case.batch_at(step)))
        position += len(batch)
        outputs = [model(train[0][group]) for group in batch.split(norm_batch or len(batch))]
        loss = loss_of(torch.cat(outputs), train[1][batch])
        loss.backward()
        if case.clip:
            torch.nn.utils.clip_grad_norm_(trainable, case.clip)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        for parameter, mean in average.items():
            mean.lerp_(parameter.detach(), 0.4)
        if has("callback"):
            getattr(optimizer, "eval", lambda: None)()
            model.head.weight.data.mul_(1 - 0.01 * (step + 1))
            getattr(optimizer, "train", lambda: None)()
    getattr(optimizer, "eval", lambda: None)()
    weights = copy.deepcopy(model.state_dict())
    for parameter, mean in average.items() if has("ema") else ():
        parameter.data.copy_(mean)
    return losses, loss_of(model.eval()(val[0]), val[1]).item(), weights


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=[pytest.mark.slow] if seed in QUICK else [pytest.mark.soak])
        for seed in range(LONG)
    ],
)
def test_a_drawn_run_is_right_or_refused(seed, new_run, capsys):
    case = Case.draw(seed)
    run = new_run()
    print(case)
    first = [*case.overrides(case.engine), *["train.stop_at=3"] * bool(case.resumed_under)]
    code = cli.main(run.arguments(*first, ranks=case.ranks))
    if code == 2:
        message = the_error(capsys)
        # DeepSpeed calls `step` several times a step.
        counts = case.engine.startswith("deepspeed") and case.optimizer in COUNTING
        assert case.engine != "ddp", message
        assert BEYOND_SHARDING & {*case.features, case.optimizer} or counts, message
        assert "use strategy" in message
        assert not run.rows()
        return
    assert (code, run.failures()) == (0, [])
    norm_batch = run.config()["train"]["norm_batch"]
    assert bool(norm_batch) == ("batch_norm" in case.features)
    # The groups have to stay as they are on another number of ranks.
    ranks = 3 - case.ranks if norm_batch and case.resumed_under == "ddp" else case.ranks
    earlier = []
    if case.resumed_under and "fork" in case.extras:
        earlier = run.column("loss")
        start = f"train.fork_from={run.path}"
        run = new_run().train(*case.overrides(case.resumed_under), start, ranks=ranks)
    elif case.resumed_under:
        run.train(*case.overrides(case.resumed_under), ranks=ranks)
        run.assert_resumed_at(3)
    losses, val_loss, weights = plain_loop(case, norm_batch)
    assert earlier + run.column("loss") == pytest.approx(losses, abs=1e-4)
    assert run.column("val_loss")[-1] == pytest.approx(val_loss, abs=1e-4)
    state = run.state()
    stored = {name: state[f"model.{name}"] for name in weights if f"model.{name}" in state}
    assert len(stored) == len(weights) - ("shared" in case.features)
    torch.testing.assert_close(stored, {name: weights[name] for name in stored}, atol=1e-4, rtol=0)
