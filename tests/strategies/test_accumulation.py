"""In bf16, many micro-batches add up to the gradient that plain PyTorch has in fp32."""

import pytest
import torch
from testbed import unusual


@pytest.mark.parametrize(
    "layout",
    [
        "deepspeed strategy.zero=1",
        "deepspeed strategy.zero=2",
        *(
            pytest.param(layout, marks=pytest.mark.slow)
            for layout in (
                "deepspeed strategy.zero=3",
                "deepspeed strategy.zero=2 strategy.offload=true",
                "deepspeed strategy.pp=2",
                "fsdp",
            )
        ),
    ],
)
def test_no_gradient_is_lost_over_many_micro_batches(new_run, layout):
    code = ("model._target_=testbed.unusual.Tied", "data._target_=testbed.unusual.one_sample")
    one_step = ("optimizer=sgd", "optimizer.lr=1", "train.steps=1", "train.clip=0")
    passes = ("train.global_batch=160", "train.micro_batch=1", "train.precision=bf16")
    ranks = 2 if "pp" in layout else 1
    run = new_run().train(*code, *one_step, *passes, *f"strategy={layout}".split(), ranks=ranks)
    model = unusual.Tied()
    inputs, targets = unusual.one_sample().tensors
    torch.nn.functional.cross_entropy(model(inputs), targets).backward()
    state = run.state()
    for name, weight in model.named_parameters():
        applied = weight - state[f"model.{name}"]
        assert (applied - weight.grad).norm() < 0.015 * weight.grad.norm(), name
