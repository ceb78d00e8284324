"""`pitstop plan` and `strategy=auto`."""

import contextlib
import io
import json
import re
import sys

import published
import pytest
import torch
import yaml
from planner import STATES, state_error
from testbed.helpers import Run, assert_same_curve, command, on_ranks, the_error
from testbed.jobs import config_in_the_job, render
from testbed.user_code import REGRESSION

from launch import cli
from launch.commands.plan import ERRORS
from trainer.config.compose import compose

SMALL = "model=llama model.layers=4 model.width=256 model.vocab_size=4096 model.context=512"


def plan(*arguments, code=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["plan", "--json", *" ".join(arguments).split()]) == code
    return json.loads(output.getvalue() or "null")


def rehearse(*arguments):
    """In a fork: DTensor keeps the groups of the first fake world that it meets."""
    return on_ranks(1, plan, "--rehearse", *arguments)[0]["rehearsal"]


def refusal(*arguments):
    with contextlib.redirect_stderr(io.StringIO()) as output:
        plan(*arguments, code=2)
    return output.getvalue()


def test_speed_is_near_all_published_runs_but_one():
    errors = {case: case.estimate() / case.measured - 1 for case in published.CASES}
    far = [case.name for case, error in errors.items() if abs(error) > ERRORS["speed"]]
    assert (len(errors), far) == (18, ["MPT 7B, H100, context 32,768"])


@pytest.mark.parametrize(
    "strategy",
    [pytest.param(s, marks=[pytest.mark.slow] * (n % 5 > 0)) for n, s in enumerate(STATES)],
)
def test_state_is_what_real_ranks_hold(strategy):
    assert abs(state_error(strategy)) < 0.05


@pytest.mark.parametrize(
    ("layout", "collective"),
    [
        ("strategy=ddp", "all_reduce"),
        ("strategy=fsdp strategy.tp=1 strategy.pp=1 strategy.replicas=2", "reduce_scatter"),
        ("strategy=fsdp strategy.tp=2 strategy.pp=2 strategy.schedule=1f1b", "send"),
        *(
            pytest.param(layout, "all_gather", marks=pytest.mark.slow)
            for layout in (
                "strategy=fsdp strategy.tp=4 train.activation_checkpointing=selective",
                "strategy=fsdp train.activation_checkpointing=true train.loss_chunk=128",
                "strategy=fsdp strategy.pp=2 strategy.schedule=interleaved",
                "strategy=fsdp strategy.cp=2 strategy.ep=4 model.experts=8 optimizer=muon",
            )
        ),
    ],
)
def test_peak_memory_is_near_the_rehearsals(layout, collective):
    found = rehearse(SMALL, "cluster=h100 cluster.gpus=8 train.global_batch=64", layout)
    assert found["estimated_gib"] == pytest.approx(found["memory_gib"], rel=ERRORS["memory"])
    assert collective in [one["kind"] for one in found["collectives"]]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("recipe", "ranks"), [("gpt3_175b", 512), ("llama_8b_128k", 64), ("moe_30b_a3b", 64)]
)
def test_a_large_recipe_rehearses_at_full_size(recipe, ranks):
    found = rehearse(f"model={recipe}")
    assert found["ranks"] == ranks
    assert found["estimated_gib"] == pytest.approx(found["memory_gib"], rel=ERRORS["memory"])


def test_a_rehearsal_finds_a_shape_error_that_only_a_layout_has():
    overrides = (
        *REGRESSION,
        "model._target_=testbed.user_code.TwoHalves",
        "cluster=h100",
        "--rehearse",
    )
    (message,) = on_ranks(1, refusal, *overrides, "strategy=fsdp strategy.tp=2 train.micro_batch=1")
    assert "the step fails: RuntimeError: unflatten" in message
    assert len(message.splitlines()) == 1


@pytest.mark.parametrize(
    ("recipe", "billions"),
    [
        ("gpt2_124m", 0.1245),
        ("llama_1b cluster.gpus=1", 1.236),
        ("llama_8b", 8.03),
        ("llama_70b cluster.gpus=64", 70.55),
        ("gpt3_175b", 174.6),
        ("llama_8b_128k", 8.03),
        ("moe_30b_a3b", 30.13),
        ("qwen3_30b_a3b", 30.532),
        ("resnet50", 0.02556),
    ],
)
def test_a_recipe_has_its_size_and_layouts_that_can_be_pasted(recipe, billions):
    found = plan(f"cluster=h100 model={recipe}")
    assert found["parameters"] == pytest.approx(billions * 1e9, rel=1e-3)
    speeds = [layout["samples_per_s_per_gpu"] for layout in found["layouts"]]
    assert speeds
    assert speeds == sorted(speeds, reverse=True)
    for layout in found["layouts"][:: len(speeds) // 3 + 1]:
        assert layout["memory_gib"] < 80
        assert 0 < layout["mfu"] < layout["goodput"] < 1
        assert layout["cost"] == pytest.approx(2.95 * found["gpus"] * 24 * layout["days"])
        config = compose([*f"model={recipe} data.path=x run.dir=x".split(), *layout["overrides"]])
        assert config.launch.nodes * config.launch.nproc == found["gpus"]


def test_keys_that_the_user_sets_stay_fixed():
    fixed = {"strategy.tp=4", "train.micro_batch=1", "train.activation_checkpointing=true"}
    layouts = plan("model=llama_8b cluster=a100 cluster.gpus=32", *fixed)["layouts"]
    assert all(fixed < set(layout["overrides"]) for layout in layouts)
    assert {layout["overrides"][0] for layout in layouts} == {"strategy=fsdp", "strategy=deepspeed"}


def test_if_nothing_fits_it_says_how_many_gpus_would(capsys):
    needed = plan("model=llama_70b cluster=a100 cluster.gpus=8", code=2)["gpus_needed"]
    assert f"{needed} GPUs would fit" in the_error(capsys)
    assert plan(f"model=llama_70b cluster=a100 cluster.gpus={needed}")["layouts"]


def test_a_plan_says_that_it_is_an_estimate_and_needs_no_torch(tmp_path):
    script = "import sys, launch.cli as c; c.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    text = command(sys.executable, "-c", script, "plan", "model=gpt3_175b", cwd=tmp_path).stdout
    assert "These are estimates" in text
    assert "launch.nodes=64" in text.splitlines()[-1]


def test_the_largest_recipe_renders_jobs_of_64_nodes():
    recipe = ("model=gpt3_175b", "data=tokens", "data.path=/data", "data.vocab_size=50304")
    assert "#SBATCH --nodes=64" in render("slurm", *recipe)
    *_, job = yaml.safe_load_all(render("k8s", *recipe))
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert job["spec"]["completions"] == 64
    assert int(container["resources"]["limits"]["nvidia.com/gpu"]) == 8
    assert config_in_the_job("slurm", *recipe).launch.nproc == 8


def test_a_users_model_is_planned_from_a_trace():
    found = plan(
        *REGRESSION, "model._target_=testbed.user_code.TwoHalves", "cluster=a100 cluster.gpus=2"
    )
    assert found["layouts"][0]["tokens_per_s_per_gpu"] is None
    assert any("strategy.pp=2" in layout["overrides"] for layout in found["layouts"])


def test_auto_shards_when_memory_is_short_and_records_its_choice(text, new_run, capsys):
    overrides = (*text, "model.width=64", "train.steps=6")
    run = new_run().train(*overrides, "strategy=auto", "train.stop_at=3", ranks=2)
    run.train(*overrides, "strategy=auto", "cluster.memory_gib=0.0015", ranks=2)
    roomy, short = (event["overrides"] for event in run.events("plan"))
    assert roomy[0] == "strategy=ddp" != short[0]
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    assert f"strategy={stored['strategy']['name']}" == short[0]
    assert_same_curve(run, Run(run.path.with_name("plain")).train(*overrides, "eval.every=3"))


def test_a_job_asks_for_the_gpus_that_were_planned_for(capsys):
    recipe = ("model=llama_8b", "cluster=h100", "data.path=/data")
    assert "gpu:8" in render("slurm", *recipe, *plan(*recipe)["layouts"][0]["overrides"])
    assert cli.main(["submit", "slurm", "--dry-run", *recipe, "cluster.gpus=12"]) == 2
    assert "does not fill nodes of 8" in the_error(capsys)


SEVENTY = ("model=llama_70b", "cluster=h100", "cluster.gpus=64")
# A node's eighth of the weights and of AdamW's two moments, in fp32.
SHARDS_GIB = 70.55e9 * 12 / 8 / 2**30


def test_70b_on_64_gpus_survives_a_lost_node_from_memory_on_nodes_of_1_tb():
    def best(*overrides):
        return plan(*SEVENTY, *overrides)["layouts"][0]

    default = best()
    assert default == best(f"cluster.host_memory_gib={1e12 / 2**30}")
    assert default["survives_lost_node"]
    assert default["snapshot_gib"] == pytest.approx(SHARDS_GIB, rel=0.01)
    assert 4 * SHARDS_GIB < default["host_gib"] < 931
    for less in ("cluster.host_memory_gib=512", f"launch.snapshot_gib={3.9 * SHARDS_GIB}"):
        assert best(less)["survives_lost_node"] is False
    # Replicas on other nodes make copies needless.
    twins = best("strategy=fsdp strategy.replicas=2", f"launch.snapshot_gib={4.1 * SHARDS_GIB}")
    assert twins["snapshot_gib"] == pytest.approx(2 * SHARDS_GIB, rel=0.01)
    assert twins["survives_lost_node"]


def test_a_job_asks_for_the_memory_with_which_it_survives_a_lost_node(capsys, monkeypatch):
    def asked(*overrides):
        return re.findall(r"--mem\S*", render("slurm", *overrides, "data.path=/data"))

    (mem,) = asked(*SEVENTY)
    gib = int(mem.removeprefix("--mem=").removesuffix("G"))
    assert plan(*SEVENTY)["layouts"][0]["host_gib"] < gib < 0.95 * 931
    *_, job = yaml.safe_load_all(render("k8s", *SEVENTY, "data.path=/data"))
    resources = job["spec"]["template"]["spec"]["containers"][0]["resources"]
    assert (resources["requests"]["memory"], resources["limits"].get("memory")) == (
        f"{gib}Gi",
        None,
    )
    named = ("model=llama_70b", "strategy=fsdp", "launch.nodes=8", "slurm.gpus=8")
    assert asked(*named, "train.epochs=1") == [mem]
    assert not capsys.readouterr().err
    assert asked(*named, "cluster.host_memory_gib=512") < [mem]
    assert "the loss of a node will go back to a checkpoint" in capsys.readouterr().err
    assert asked(*named, "slurm.memory=0") == ["--mem=0"]
    assert asked(*named, "slurm.directives=--mem-per-gpu=9G") == ["--mem-per-gpu=9G"]
    assert asked("model=gpt2_124m", "slurm.gpus=8") == []
    monkeypatch.setenv("SBATCH_MEM_PER_NODE", "9G")
    assert asked(*named) == []


def weight_normed():
    return torch.nn.utils.weight_norm(torch.nn.Linear(4, 1))


def test_a_users_loss_and_a_model_with_weight_norm_are_planned_and_rehearsed():
    own = (*REGRESSION, f"model._target_=planning.{__name__}.weight_normed")
    assert rehearse(*own, "cluster=h100 cluster.gpus=2 strategy=ddp")["ranks"] == 2
