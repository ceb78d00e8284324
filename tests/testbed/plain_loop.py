"""A plain PyTorch loop, as a run's answer. Pitstop gives it only data and initial weights."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

from trainer.config.compose import compose
from trainer.data.batching.order import SampleOrder
from trainer.data.formats import registry
from trainer.models.initial import materialise
from trainer.training.setup.components import build_model
from trainer.utils.seeds import derive_seed


def materials(overrides, config_dir=None):
    """The model with its initial weights, and the data."""
    config = compose(list(map(str, overrides)), config_dir)
    data = registry.load(config)
    model = build_model(config.model, data.info, 0)
    materialise(model, 0, torch.device("cpu"))
    return model, data


def batches(data, sizes, start=0):
    """Global batches of these sizes, each in one piece."""
    seed = derive_seed(0, "train")
    for size in sizes:
        indices = np.arange(start, start + size)
        if data.shuffle:
            indices = SampleOrder(len(data.train), seed).indices(start, start + size)
        yield data.train.batch(indices, seed, start)
        start += size


def validation(source, start=0, stop=None):
    stop = min(len(source), stop or len(source))
    return source.batch(np.arange(start, stop), derive_seed(0, "val"), start)


def decay_groups(model):
    """Only matrices decay."""
    trainable = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trainable if p.ndim >= 2]},
        {"params": [p for p in trainable if p.ndim < 2], "weight_decay": 0.0},
    ]


def train(model, optimizers, loss_of, stream, factor=lambda step: 1, ema=None, after_step=None):
    """`loss_of(inputs, targets)` gives a mean, or a dictionary of them."""
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(one, lambda n: factor(n + 1)) for one in optimizers
    ]
    average = None
    if ema:
        swa = torch.optim.swa_utils
        average = swa.AveragedModel(model, multi_avg_fn=swa.get_ema_multi_avg_fn(ema))
        average.update_parameters(model)
    rows = []
    for step, (inputs, targets) in enumerate(stream, start=1):
        model.zero_grad()
        losses = loss_of(inputs, targets)
        losses = losses if isinstance(losses, dict) else {"loss": losses}
        sum(losses.values()).backward()
        # In fp32, torch's norm of millions of numbers on a CPU is off in the fifth digit.
        gradients = [p.grad.double() for p in model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients).float()
        torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, norm)
        for one in (*optimizers, *schedules):
            one.step()
        if average:
            average.update_parameters(model)
        rows.append({name: value.item() for name, value in (losses | {"grad_norm": norm}).items()})
        if after_step:
            after_step(step, average.module if average else model)
    return SimpleNamespace(rows=rows, model=model, average=average and average.module.eval())


def assert_follows(run, plain, scores, tolerance=1e-5):
    """The run has the loop's losses, weights and average, and at its end these `scores`."""
    for name in plain.rows[0]:
        expected = [row[name] for row in plain.rows]
        assert run.column(name) == pytest.approx(expected, abs=tolerance, rel=tolerance), name
    assert scores
    for name, value in scores.items():
        assert run.column(name)[-1] == pytest.approx(
            torch.as_tensor(value).item(), abs=tolerance
        ), name
    state = run.state()
    for prefix, model in (("model", plain.model), ("average", plain.average)):
        named = model.named_parameters() if model else ()
        expected = {f"{prefix}.{n}": p.detach() for n, p in named if p.requires_grad}
        stored = {key: state[key] for key in expected}
        torch.testing.assert_close(stored, expected, atol=tolerance, rtol=0)
