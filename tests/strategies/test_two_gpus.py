"""CUDA and NCCL on two GPUs, real or emulated."""

import functools

import pytest
import torch
from testbed import normed
from testbed.helpers import (
    DEFAULTS,
    Run,
    assert_compiled,
    assert_near_curve,
    assert_same_curve,
    command,
    on_ranks,
    torchrun,
)
from testbed.user_code import REGRESSION

from trainer.config.compose import compose
from trainer.distributed.world import init_world
from trainer.training.setup.components import build_components
from trainer.training.setup.train_state import build_train_state

pytestmark = pytest.mark.gpu(count=2)
EAGER_FP32 = ("train.device=cuda", "train.compile=false", "train.precision=fp32")
# Without momentum, torch's own batch norm reads its count on the host.
NORMED = (*normed.RECIPE, "model.momentum=0.2")
LAYOUTS = {
    "ddp": "strategy=ddp",
    "fsdp": "strategy=fsdp",
    "zero1": "strategy=deepspeed strategy.zero=1",
    "zero2": "strategy=deepspeed strategy.zero=2",
    "zero3": "strategy=deepspeed strategy.zero=3",
    "fsdp-tp": "strategy=fsdp strategy.tp=2",
    "fsdp-pp": "strategy=fsdp strategy.pp=2",
    "deepspeed-tp": "strategy=deepspeed strategy.tp=2",
    "deepspeed-pp": "strategy=deepspeed strategy.pp=2",
}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    """The reference for some overrides: one CPU rank in fp32."""
    return functools.cache(lambda *words: Run(tmp_path_factory.mktemp("cpu")).train(*words))


@pytest.fixture
def strike(tmp_path):
    """Overrides under which rank 1 meets a fault once, in its `at`-th pass."""
    return lambda how, at: (
        *("task._target_=testbed.faults.Paced", f"task.how={how}", f"task.at={at}"),
        f"task.marker={tmp_path}/struck",
    )


@pytest.mark.parametrize("layout", ["ddp", "fsdp-tp", "fsdp-pp", "deepspeed-tp", "deepspeed-pp"])
def test_two_gpus_give_the_curve_of_one(text, new_run, layout):
    overrides = (*text, *EAGER_FP32, "train.steps=10")
    split = new_run().train(*overrides, *LAYOUTS[layout].split(), ranks=2)
    assert_same_curve(split, new_run().train(*overrides))


@pytest.mark.parametrize(
    "layout",
    [
        *("fsdp-pp", "zero3"),
        *(
            pytest.param(layout, marks=pytest.mark.newest_torch)
            for layout in ("ddp", "fsdp", "zero2", "fsdp-tp", "deepspeed-tp", "deepspeed-pp")
        ),
    ],
)
def test_the_defaults_survive_a_stop_and_a_kill(text, new_run, on_cpu, strike, layout):
    """The defaults are bf16 and compiled blocks."""
    recipe = (*text, "model=llama", "model.width=64", "train.steps=12", "eval.every=6")
    on_gpus = (*recipe, "train.device=cuda", *LAYOUTS[layout].split(), "checkpoint.every=2")
    run = new_run().train(*on_gpus, "train.stop_at=6", ranks=2)
    run.train(*on_gpus, *strike("kill", at=5), ranks=2)
    assert run.failures() == [("crash", 1)]
    assert [event["step"] >= 6 for event in run.events("resume")] == [True, True]
    assert "bfloat16" in run.log()
    assert_compiled(run)
    assert_near_curve(run, on_cpu(*recipe), 5e-2)


@pytest.mark.parametrize(
    ("layout", "steps"),
    [
        ("fsdp", 20),
        *(
            pytest.param(layout, 200, marks=pytest.mark.soak)
            for layout in ("ddp", "fsdp", "zero1", "zero2", "zero3")
        ),
    ],
)
def test_shakespeare_compiled_recomputed_and_killed_gives_the_cpus_curve(
    prose, new_run, on_cpu, strike, layout, steps
):
    recipe = ("experiment=shakespeare", f"data.path={prose}", f"train.stop_at={steps}")
    recipe += ("train.precision=fp32", "eval.samples=48")
    tuned = ("train.device=cuda", "train.compile=true", "train.activation_checkpointing=true")
    killed = (*strike("kill", at=steps * 3 // 4), "checkpoint.every=5")
    run = new_run().train(*recipe, *tuned, *LAYOUTS[layout].split(), *killed, ranks=2)
    assert run.failures() == [("crash", 1)]
    assert run.events("resume")[0]["step"] > 0
    if layout == "zero3":  # Its hooks break the graph, and a recomputed block compiles only whole.
        assert "made no graph" in run.log()
    else:
        assert_compiled(run)
    assert len(run.column("loss")) == steps
    assert_same_curve(run, on_cpu(*recipe), 1e-4)


def test_compiled_batch_norm_takes_the_samples_of_both_gpus(new_run):
    tuned = ("train.device=cuda", "train.precision=fp32", "train.activation_checkpointing=true")
    run = new_run().train(*NORMED, *tuned, "strategy=fsdp", ranks=2)
    assert_compiled(run)
    normed.assert_as_plain_pytorch(run, 11, 1e-4, momentum=0.2)


def losses_without_waiting(*recipes):
    world = init_world("cuda")
    losses = []
    for overrides in recipes:
        config = compose([*overrides, *EAGER_FP32])
        built = build_train_state(config, world, build_components(config, world))
        first, *others = built.train_loader.batches(0, 44, 11)
        results = [built.strategy.step(first, 0.1, True)]
        torch.cuda.set_sync_debug_mode("error")
        results += [built.strategy.step(batch, 0.1, True) for batch in others]
        torch.cuda.set_sync_debug_mode("default")
        losses.append([result.loss.item() for result in results])
    return losses


def test_neither_batch_norm_nor_the_search_for_unused_parameters_makes_the_host_wait():
    layouts = {11: "strategy=ddp", 4: "strategy=fsdp"}
    recipes = [(*NORMED, f"train.norm_batch={n}", one) for n, one in layouts.items()]
    for losses, size in zip(on_ranks(2, losses_without_waiting, *recipes)[0], layouts, strict=True):
        assert losses == pytest.approx(normed.plain_loop(size, momentum=0.2)[0], abs=1e-4)


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_parameters_that_only_some_steps_use_give_the_cpus_state(new_run, on_cpu, layout):
    recipe = (*REGRESSION, "model._target_=testbed.user_code.Routed", "train.global_batch=2")
    recipe += ("train.steps=8", "optimizer.weight_decay=0.5")
    run = new_run().train(*recipe, *EAGER_FP32, LAYOUTS[layout], ranks=2)
    torch.testing.assert_close(run.state(), on_cpu(*recipe).state(), atol=1e-4, rtol=0)


def test_deepspeed_evaluates_a_split_model_without_building_an_extension(
    text, new_run, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "extensions"))
    layout = LAYOUTS["deepspeed-tp"].split()
    assert new_run().train(*text, *EAGER_FP32, *layout, "train.steps=1", ranks=2).rows("val_loss")
    assert not (tmp_path / "extensions").exists()


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize(("how", "reason"), [("stall", "its GPU has not"), (600, "faults.py")])
def test_a_hang_is_held_against_the_rank_that_stalled(
    text, new_run, on_cpu, strike, layout, how, reason
):
    recipe = (*text, "train.steps=8")
    on_gpus = (*EAGER_FP32, *LAYOUTS[layout].split(), "launch.hang_timeout=4")
    run = new_run().train(*recipe, *on_gpus, *strike(how, at=5), ranks=2)
    assert run.failures() == [("hang", 1)]
    assert reason in run.events("failure")[0]["reason"]
    assert len(list(run.path.glob("logs/hang_*.nccl"))) == 2
    assert_same_curve(run, on_cpu(*recipe), 1e-4)


@pytest.mark.emulated
def test_two_nodes_say_which_transport_nccl_has_chosen(text, tmp_path):
    """Each rank passes for a node, with an active RDMA port that the emulated NCCL does not use."""
    (port := tmp_path / "mlx5_0" / "ports" / "1").mkdir(parents=True)
    (port / "state").write_text("4: ACTIVE\n")
    script = tmp_path / "node.py"
    script.write_text(
        "import os, pathlib, sys, trainer\n"
        "from trainer.distributed import transport\n"
        "os.environ['LOCAL_WORLD_SIZE'] = '1'\n"
        "transport.RDMA_DEVICES = pathlib.Path.cwd()\n"
        "trainer.train(*sys.argv[1:])\n"
    )
    overrides = (*text, *DEFAULTS, *EAGER_FP32, "train.steps=1", "run.dir=run")
    said = command(*torchrun(2, script, *overrides), cwd=tmp_path).stdout
    assert "NCCL uses Socket between nodes" in said
    assert "has RDMA hardware, and NCCL sends over TCP" in said
    assert Run(tmp_path / "run").events("transport")[0]["names"] == ["Socket"]
