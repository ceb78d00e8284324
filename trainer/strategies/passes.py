"""The forward and backward passes over one batch, for any engine that runs a whole model."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.data.loader import Batch, MicroBatch
from trainer.models import call
from trainer.seeds import seed_all
from trainer.strategies import Setup
from trainer.strategies.blocks import wants_compile
from trainer.tasks.cross_entropy import CrossEntropy


class Objective(nn.Module):
    """A model and its task: a micro-batch in, the summed loss out."""

    def __init__(self, setup: Setup) -> None:
        super().__init__()
        self.model, self.task = setup.model, setup.task
        self.device, self.dtype = setup.world.device, setup.dtype
        self.loss = setup.task.loss
        if isinstance(setup.task, CrossEntropy) and wants_compile(setup.train, self.device):
            # Fuses the cast to fp32 into the softmax, which saves a copy of the logits.
            self.loss = torch.compile(self.loss)

    def forward(self, micro: MicroBatch) -> Tensor:
        return self.loss(self.outputs(micro), micro.targets)

    def outputs(self, micro: MicroBatch) -> Any:
        seed_all(micro.seed, self.device)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return call(self.model, micro.inputs)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        totals = torch.zeros(3, dtype=torch.float64, device=self.device)
        # A part that its author left in evaluation mode, such as a frozen backbone, stays there.
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        for micro in batch.micro_batches:
            outputs = self.outputs(micro)
            if micro.samples:
                totals[0] += self.task.loss(outputs, micro.targets)
                if correct := getattr(self.task, "correct", None):
                    totals[1] += correct(outputs, micro.targets)
                totals[2] += micro.count
        for module, training in modes:
            module.training = training
        return totals


def global_count(batch: Batch, setup: Setup) -> Tensor:
    """The targets of the whole batch, at least 1, as a scalar on the device."""
    known = batch.global_count
    count = known or sum(micro.count for micro in batch.micro_batches)
    # Unlike torch.tensor, torch.full does not make the host wait for the device.
    total = torch.full((), count, dtype=torch.int64, device=setup.world.device)
    return (total if known else setup.world.sum(total)).clamp(min=1)
