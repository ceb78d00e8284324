"""Runs this rank's stages under one of torch's pipeline schedules."""

import functools
from typing import Any

import torch
from torch.distributed import pipelining
from torch.distributed.device_mesh import DeviceMesh

from trainer.data.batching.loader import Batch
from trainer.strategies.passes.objective import NO_INPUT, Objective

_SCHEDULES = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class Pipeline:
    """A torch pipeline schedule over this rank's stages.

    The schedule hands out micro-batch numbers, and each stage looks its micro-batch up.
    """

    def __init__(
        self, name: str, objectives: list[Objective], mesh: DeviceMesh, passes: int
    ) -> None:
        self._new_schedule = functools.partial(_schedule, name, objectives, mesh, passes)
        self._schedule = self._new_schedule()
        self._has_evaluated = self._has_trained = False
        self._numbers = torch.arange(passes)
        self._arguments = (self._numbers,) if objectives[0].stage == 0 else ()
        for objective in objectives:
            # Ahead of FSDP's hook, which would move the number to the GPU.
            objective.register_forward_pre_hook(
                self._set_micro_batch, with_kwargs=True, prepend=True
            )

    def run(self, batch: Batch, training: bool) -> None:
        """Runs all micro-batches of `batch`, with their backward passes if `training`."""
        # In torch 2.11, stages that have evaluated first never send gradients back.
        if training and self._has_evaluated and not self._has_trained:
            self._schedule = self._new_schedule()
        self._has_trained |= training
        self._has_evaluated |= not training
        self._batch = batch
        run = self._schedule.step if training else self._schedule.eval
        run(*self._arguments, target=self._numbers, number=self._numbers, return_outputs=False)

    def _set_micro_batch(
        self, objective: Any, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[tuple, dict]:
        """A forward pre-hook that gives a stage the micro-batch with the schedule's number."""
        if objective.mode == "call":  # No schedule is running.
            return args, kwargs
        objective.micro = self._batch.micro_batches[int(kwargs["number"])]
        if not objective.stage:
            return NO_INPUT, {}
        if len(args) == 1:
            return args, {}
        return (args,), {}  # The stage before returned a tuple, which the schedule has unpacked.


def _schedule(name: str, objectives: list[Objective], mesh: DeviceMesh, passes: int) -> Any:
    count = mesh.size() * len(objectives)
    stages: Any = [
        pipelining.PipelineStage(o, o.stage, count, o.device, group=mesh.get_group())
        for o in objectives
    ]
    return _SCHEDULES[name](
        stages if len(stages) > 1 else stages[0],
        passes,
        loss_fn=lambda loss, number: loss,
        scale_grads=False,
    )
