"""One layout as a bare script on its engine, with the model and optimizer that Pitstop uses.

usage: torchrun ... engines_bare.py LAYOUT METRICS_FILE
"""

import contextlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from trainer.config.schema.model import LlamaConfig
from trainer.data import DataInfo
from trainer.models import initial, llama

MODEL = LlamaConfig(layers=8, heads=8, width=512, context=64, tie=False)
BATCH = 4
PIPELINE_MICRO_BATCH = 1
VOCABULARY = 256


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=1e-4, fused=True)


def loss_of(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def whole_model_steps(model, context=contextlib.nullcontext):
    optimizer = adamw(model.parameters())

    def step(inputs, targets):
        with context():
            loss_of(model(inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp(model):
    return whole_model_steps(
        nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    )


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    for module in (*model.blocks, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    return whole_model_steps(model)


def tp(model):
    from torch.distributed.tensor import Replicate, Shard, parallel

    split = Shard(1)
    whole = Replicate()
    plan = {
        "embed.tokens": parallel.RowwiseParallel(input_layouts=whole, output_layouts=split),
        "blocks.*.attention_norm": parallel.SequenceParallel(),
        "blocks.*.mlp_norm": parallel.SequenceParallel(),
        "norm": parallel.SequenceParallel(),
        "head": parallel.ColwiseParallel(input_layouts=split, use_local_output=False),
    }
    # Attention also takes the documents' boundaries.
    for name, others in (("attention", (None,)), ("mlp", ())):
        plan[f"blocks.*.{name}"] = parallel.PrepareModuleInput(
            input_layouts=(split, *others), desired_input_layouts=(whole, *others)
        )
    for name in ("attention.qkv", "mlp.gate", "mlp.up"):
        plan[f"blocks.*.{name}"] = parallel.ColwiseParallel()
    for name in ("attention.out", "mlp.down"):
        plan[f"blocks.*.{name}"] = parallel.RowwiseParallel(output_layouts=split)
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    return whole_model_steps(model, parallel.loss_parallel)


def halves(model):
    middle = len(model.blocks) // 2
    first = nn.Sequential(model.embed, *model.blocks[:middle])
    return first, nn.Sequential(*model.blocks[middle:], model.norm, model.head)


def pp(model):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank = dist.get_rank()
    half = halves(model)[rank]
    stage = PipelineStage(half, rank, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, BATCH // PIPELINE_MICRO_BATCH, loss_of)
    optimizer = adamw(half.parameters())

    def step(inputs, targets):
        schedule.step(*[inputs][rank:], target=targets, return_outputs=False)
        squares = nn.utils.get_total_norm([p.grad for p in half.parameters()], foreach=True) ** 2
        dist.all_reduce(squares)
        nn.utils.clip_grads_with_norm_(half.parameters(), 1.0, squares.sqrt(), foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def deepspeed_steps(model, layout):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    config = {"train_batch_size": BATCH, "gradient_clipping": 1.0}
    config["zero_optimization"] = {"stage": int(layout[-1]) if layout.startswith("zero") else 1}
    if layout == "ds_pp":
        config["train_micro_batch_size_per_gpu"] = PIPELINE_MICRO_BATCH
        model = deepspeed.PipelineModule(
            halves(model), 2, loss_fn=loss_of, partition_method="uniform"
        )
    if layout == "ds_tp":
        specs = [
            {"patterns": [r".*\.(qkv|gate|up)\.weight$"], "partition_type": "column"},
            {"patterns": [r".*\.(out|down)\.weight$"], "partition_type": "row"},
        ]
        plan = {"use_default_specs": False, "layer_specs": specs}
        config["tensor_parallel"] = {"autotp_size": 2, "partition_config": plan}
        del model.config  # AutoTP would take it for a Hugging Face config.
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=adamw, model_parameters=model.parameters(), config=config
    )

    def step(inputs, targets):
        if layout == "ds_pp":
            parts = (tensor.split(PIPELINE_MICRO_BATCH) for tensor in (inputs, targets))
            engine.train_batch(zip(*parts, strict=True))
        else:
            engine.backward(loss_of(engine(inputs), targets))
            engine.step()

    return step


def build():
    model = llama.build(MODEL, DataInfo("", VOCABULARY))
    initial.materialise(model, 0, torch.device("cpu"))
    return model


def batches(layout):
    data_parallel = not layout.endswith(("tp", "pp"))
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]) * data_parallel)
    for _ in range(10_000):
        shape = (BATCH // 2 if data_parallel else BATCH, MODEL.context + 1)
        tokens = torch.randint(VOCABULARY, shape, generator=generator)
        yield tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def log(metrics, step):
    if dist.get_rank() == 0:
        with Path(metrics).open("a") as file:
            print(json.dumps({"step": step, "time": time.time()}), file=file)


def main(layout, metrics):
    dist.init_process_group("gloo")
    on_torch = {function.__name__: function for function in (ddp, fsdp, tp, pp)}
    step = on_torch[layout](build()) if layout in on_torch else deepspeed_steps(build(), layout)
    for number, batch in enumerate(batches(layout), start=1):
        step(*batch)
        log(metrics, number)


if __name__ == "__main__":
    main(*sys.argv[1:])
