"""A checkpoint cannot be lost or silently damaged."""

import json
import os
import pickle
import random
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, load_model
from testbed.helpers import Run, assert_identical, meanwhile, on_ranks, the_error

from launch import cli
from trainer.checkpoint import cadence, format
from trainer.checkpoint.format import Damaged, Manifest, Progress
from trainer.checkpoint.saver import AsyncSaver
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema.model import GPTConfig
from trainer.config.schema.training import CheckpointConfig
from trainer.data import DataInfo
from trainer.distributed import world
from trainer.distributed.shards import TensorShard
from trainer.models import gpt, initial
from trainer.run.lease import Lease

SIX_STEPS = ("train.steps=6", "checkpoint.every=2", "strategy=fsdp")


@pytest.fixture(scope="module")
def unbroken(text, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken")).train(*text, *SIX_STEPS, ranks=2)


@pytest.fixture
def run(unbroken, tmp_path):
    return Run(shutil.copytree(unbroken.path, tmp_path / "run"))


def flip(file, where=0.5, bit=0):
    raw = bytearray(file.read_bytes())
    raw[int(where * (len(raw) - 1))] ^= 1 << bit
    file.write_bytes(raw)


def cut(file, where=0.5):
    os.truncate(file, int(where * (file.stat().st_size - 1)))


@given(
    st.integers(0, 4), st.sampled_from(["flip", "cut", "lose"]), st.floats(0, 1), st.integers(0, 7)
)
def test_any_damage_is_caught_by_loading_and_by_verify(unbroken, which, how, where, bit):
    store = CheckpointStore(str(unbroken.path / "checkpoints"))
    state = {key: torch.empty(shape) for key, (shape, _) in store.open().tensors.items()}
    file = sorted(unbroken.checkpoints()[-1].iterdir())[which]
    before = file.read_bytes()
    try:
        {
            "flip": lambda: flip(file, where, bit),
            "cut": lambda: cut(file, where),
            "lose": file.unlink,
        }[how]()
        with pytest.raises(Damaged, match=file.name):
            store.open().read(state)
        assert cli.main(["verify", str(unbroken.path), "--step=6"]) == 1
    finally:
        file.write_bytes(before)


@pytest.mark.parametrize(
    ("pattern", "damage"), [("rank1*", flip), ("index.json", cut), ("manifest.json", os.unlink)]
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(run, unbroken, text, pattern, damage):
    (file,) = run.checkpoints()[-1].glob(pattern)
    damage(file)
    run.train(*text, *SIX_STEPS, ranks=2)
    (rejected,) = run.events("checkpoint_rejected")
    assert rejected["step"] == 6
    assert str(file) in rejected["reason"]
    assert [event["step"] for event in run.events("resume")] == [4]
    assert len(list((run.path / "checkpoints" / "damaged_step_00000006").iterdir())) >= 4
    assert_identical(run, unbroken)


def test_with_no_sound_checkpoint_the_run_stops_and_touches_nothing(run, text, capsys):
    for checkpoint in run.checkpoints():
        flip(next(checkpoint.glob("rank0*")))
    before = run.fingerprint()
    run.train(*text, *SIX_STEPS, ranks=2, code=2)
    assert "no checkpoint in" in the_error(capsys)
    assert run.fingerprint() == before
    for checkpoint in run.checkpoints():
        checkpoint.rename(checkpoint.with_name(f"damaged_{checkpoint.name}"))
    run.train(*text, *SIX_STEPS, code=2)
    assert "set aside" in the_error(capsys)


def test_a_run_whose_checkpoints_are_gone_does_not_start_again(run, text, capsys):
    shutil.rmtree(run.path / "checkpoints")
    run.train(*text, *SIX_STEPS, code=2)
    assert "has saved step 6" in the_error(capsys)


def test_a_run_stops_before_it_prunes_another_runs_checkpoints(run, text, new_run, tmp_path):
    second = new_run()
    place = tmp_path / "shared"

    def another_run_saves():
        second.advance(1)
        shutil.copytree(run.checkpoints()[0], place / "step_00000002")

    with meanwhile(another_run_saves):
        slow = ("task._target_=testbed.faults.Paced", "task.seconds=0.3", "train.steps=5")
        second.train(*text, *slow, "checkpoint.keep=1", f"checkpoint.dir={place}", code=2)
    assert [path.name for path in place.iterdir()] == ["step_00000002"]


def test_keep_every_saves_by_itself_and_a_lost_save_is_made_up():
    assert cadence.due_by_step(CheckpointConfig(keep_every=100), 200, saved_step=170)
    assert cadence.due_by_step(CheckpointConfig(every=100), 203, saved_step=100)
    assert not cadence.due_by_step(CheckpointConfig(every=100), 203, saved_step=200)


def test_verify_lists_each_checkpoint(run, capsys):
    assert cli.main(["verify", str(run.path)]) == 0
    assert capsys.readouterr().out.count("sound") == 3
    flip(file := next(run.checkpoints()[1].glob("rank1*")))
    assert cli.main(["verify", str(run.path / "checkpoints"), "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["checkpoints"]
    assert [one["ok"] for one in found] == [True, False, True]
    assert file.name in found[1]["problems"][0]


def reseal(checkpoint, **changes):
    file = checkpoint / "manifest.json"
    fields = json.loads(file.read_text()) | changes
    del fields["seal"]
    file.write_bytes(format._sealed(fields))


def test_loading_runs_no_code_even_from_files_whose_checksums_are_right(run, text, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    last = run.checkpoints()[-1]
    (last / ".metadata").write_bytes(trap := pickle.dumps(Trap()))
    sums = json.loads((last / "manifest.json").read_text())["checksums"]
    reseal(last, checksums=sums | {".metadata": format.checksum(trap)})
    assert run.train(*text, "train.steps=7").events("resume")[0]["step"] == 6
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_and_not_taken_for_damage(run, text, capsys):
    reseal(run.checkpoints()[-1], format=99)
    run.train(*text, code=2)
    assert "upgrade" in the_error(capsys)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_export_gives_the_weights_that_stock_dcp_reads(run, monkeypatch, dtype):
    monkeypatch.setattr("trainer.checkpoint.export.weights._SLAB", 200)
    name = "bf16" if dtype == torch.bfloat16 else "fp32"
    assert cli.main(["export", str(run.path), f"--dtype={name}"]) == 0
    weights = {k[6:]: v.to(dtype) for k, v in run.state().items() if k.startswith("model.")}
    torch.testing.assert_close(load_file(run.path / "model.safetensors"), weights, rtol=0, atol=0)
    model = gpt.build(GPTConfig(2, 4, 16, 12), DataInfo("", len(weights["embed.tokens.weight"])))
    initial.materialise(model, 0, torch.device("cpu"))
    load_model(model, run.path / "model.safetensors")
    assert torch.equal(model.head.weight.to(dtype), weights["embed.tokens.weight"])


def test_a_damaged_checkpoint_is_not_exported(run, capsys):
    for file in run.checkpoints()[-1].glob("rank*"):
        cut(file, 0)
    assert cli.main(["export", str(run.path), "-o", str(run.path / "out")]) == 2
    assert "cut short" in the_error(capsys)
    assert not list((run.path / "out").iterdir())


def awkward_state():
    draw = torch.Generator().manual_seed(0)
    return {
        "model.large": torch.randn(1500, 1501, generator=draw),
        "model.transposed": torch.randn(3, 5, generator=draw).T,
        "model.half": torch.randn(7, generator=draw).bfloat16(),
        "model.flags": torch.tensor([True, False]),
        "model.scalar": torch.tensor(3),
        "model.empty": torch.zeros(0, 4),
    }


def save_by_columns(path):
    here = world.init_world("cpu")
    state = awkward_state()
    box = TensorShard.whole(state["model.large"].shape).chunk(1, here.rank, 2)
    state["model.large"] = box.holding(state["model.large"].chunk(2, 1)[here.rank])
    store = CheckpointStore(f"{path}/checkpoints")
    if here.rank == 0:
        store.storage.take_over(Lease.take(path, 30).fence)
    saver = AsyncSaver(store, CheckpointConfig(), here)
    saver.save(state, Manifest(Progress(1), {}, DataInfo(""), ""))
    state["model.half"].zero_()  # Training goes on at once.
    saver.wait()


def test_any_tensor_comes_back_in_any_cut_and_through_stock_dcp(tmp_path):
    on_ranks(2, save_by_columns, tmp_path)
    expected = awkward_state()
    torch.testing.assert_close(Run(tmp_path).state(), expected, rtol=0, atol=0)
    state = {key: torch.zeros_like(value) for key, value in expected.items()}
    flat = torch.zeros(1_000_000)
    state["model.large"] = TensorShard.whole(torch.Size([1500, 1501])).holding(flat, 1_234_567)
    CheckpointStore(f"{tmp_path}/checkpoints").open().read(state)
    assert torch.equal(flat, expected.pop("model.large").flatten()[1_234_567:][:1_000_000])
    torch.testing.assert_close({key: state[key] for key in expected}, expected, rtol=0, atol=0)


def test_retention_keeps_the_last_every_kth_and_the_best(text, new_run):
    kept = ("checkpoint.keep=1", "checkpoint.keep_every=5", "checkpoint.keep_best=2")
    # The rate rises until the loss does.
    rate = ("optimizer.lr=1", "schedule.warmup=12", "train.steps=12", "eval.every=1")
    run = new_run().train(*text, *kept, *rate)
    best = {row["step"] for row in sorted(run.rows("val_loss"), key=lambda r: r["val_loss"])[:2]}
    assert best - {5, 10, 12}
    assert {int(path.name[5:]) for path in run.checkpoints()} == {5, 10, 12} | best


@pytest.mark.parametrize("kills", [8, pytest.param(100, marks=pytest.mark.soak)])
def test_no_kill_in_saving_or_pruning_loses_the_last_committed_checkpoint(text, new_run, kills):
    settings = ("checkpoint.every=1", "checkpoint.keep=1", "launch.max_restarts=0", "eval.every=0")
    overrides = (*text, *settings, "launch.snapshot_gib=0", "train.steps=100000")
    run = new_run()
    draw = random.Random(0)
    newest = 0
    for _ in range(kills):
        rank = int(draw.random() < 0.25)
        strike = (f"task.at={draw.randint(1, 3 if rank else 60)}", f"task.rank={rank}")
        delay = f"task.delay={draw.choice([0, draw.uniform(0, 0.01)])}"
        run.train(
            *overrides, "task._target_=testbed.faults.Saboteur", *strike, delay, ranks=2, code=1
        )
        assert [0, *(event["step"] for event in run.events("resume"))][-1] == newest
        newest = max([0, *(int(path.name[5:]) for path in run.checkpoints())])
        assert newest >= max([0, *(event["step"] for event in run.events("checkpoint"))])
        assert not newest or cli.main(["verify", str(run.path)]) == 0
    assert newest, "every kill came before the first checkpoint"
    assert len(run.failures()) == kills
    assert not run.events("checkpoint_rejected")
    end = (*overrides, "task._target_=testbed.faults.Paced", f"train.stop_at={newest + 2}")
    assert_identical(run.train(*end, ranks=2), new_run().train(*end, "checkpoint.every=0", ranks=2))


def test_intervals_follow_the_cost_of_saving_and_the_rate_of_failure():
    assert cadence.save_interval(2, 10, 3600) == 120
    assert cadence.save_interval(8, 10, 3600) == cadence.save_interval(2, 10, 4 * 3600) == 240
    assert cadence.save_interval(2, 100, 3600) == 500
    for between_failures, interval in ((None, 50), (10**6, 50), (1600, 40), (100, 25)):
        assert cadence.snapshot_interval(0.5, 1, between_failures) == interval
    assert cadence.snapshot_interval(0.5, 20, None) == 100
