"""Runs on a stream: one curve on any ranks, and every record once whatever happens."""

import math
import shutil
import sys
import time
from collections import Counter

import psutil
import pytest
import torch
import torch.nn.functional as F
from testbed import plain_loop, stores
from testbed.corpora import headerless, jsonl
from testbed.faults import Fault, kill_after
from testbed.helpers import (
    DEFAULTS,
    TINY,
    Run,
    assert_identical,
    assert_same_curve,
    command,
    torchrun,
    until,
)
from testbed.nodes import QUICK, RECIPE, Cluster
from testbed.streams import NOTING, SMALL_POOLS, Noting, reading, texts, trained_on, write_shards

from launch import cli
from trainer.utils.seeds import derive_seed

DOCUMENTS = texts(140)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("stream") / "data", DOCUMENTS)


@pytest.fixture(scope="module")
def recipe(shards):
    """An epoch is 18 steps, with 14 records held out."""
    stream = ("data=jsonl", f"data.path={shards}", *SMALL_POOLS)
    return (*TINY, *stream, "train.global_batch=7", "train.steps=24", "eval.every=4")


@pytest.fixture(scope="module")
def unbroken(recipe, tmp_path_factory):
    return Run(tmp_path_factory.mktemp("unbroken")).train(*recipe, "checkpoint.every=10")


def test_a_streamed_run_has_the_first_loss_of_plain_pytorch(recipe, unbroken):
    model, data = plain_loop.materials(recipe)
    with reading(data.train, seed=derive_seed(derive_seed(0, "train"), "stream", "")) as take:
        (inputs, targets), _ = take(0, 7)
    with torch.no_grad():
        loss = F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    assert unbroken.column("loss")[0] == pytest.approx(loss.item(), abs=1e-5)
    assert "the stream has been read 1 time(s): 126 records" in unbroken.log()
    assert not (unbroken.path / "stream").exists()


def test_one_curve_across_a_kill_other_ranks_and_lost_parts(recipe, unbroken, new_run, tmp_path):
    run = new_run().train(*recipe, *kill_after(5, tmp_path), "train.stop_at=8", ranks=2)
    assert len(run.failures()) == 1
    for part in list(run.path.glob("stream/*/*"))[::2]:
        part.write_bytes(part.read_bytes()[:-1])
    run.train(*recipe, "train.stop_at=20", "strategy=fsdp", ranks=3)
    shutil.rmtree(run.path / "stream")
    run.train(*recipe, "strategy=fsdp", "strategy.tp=2", ranks=2)
    assert_same_curve(run, unbroken)


def test_a_fork_with_another_batch_goes_on_with_the_next_record(recipe, new_run):
    recipe = (*recipe, *NOTING, "data.val_fraction=0", "eval.every=0")
    parent = new_run().train(*recipe, "train.stop_at=10")
    changes = (f"train.fork_from={parent.path}", "train.global_batch=10", "train.steps=17")
    fork = new_run().train(*recipe, *changes, ranks=2)
    assert trained_on(parent, 1, 10) + trained_on(fork, 11, 17) == Counter(DOCUMENTS)


def test_streams_and_files_mix_by_weights_that_change(shards, new_run, tmp_path):
    other = write_shards(tmp_path / "other", texts(90, "#x"), "parquet")
    fixed = write_shards(tmp_path / "fixed", texts(50, "#y"))
    common = "packing: none, val_fraction: 0, lanes: 3, shuffle_kib: 1"
    sources = (
        f"data.sources.a={{name: jsonl, path: {shards}, weight: 2, {common}}}",
        f"data.sources.b={{name: parquet, path: {other}, {common}}}",
        f"data.sources.c={{name: jsonl, path: {fixed}, streaming: false, {common}}}",
    )
    recipe = (*TINY, *NOTING, "data=mixture", "data.streaming=true", *sources, "eval.every=0")
    recipe += ("train.global_batch=12", "train.steps=20")
    recipe += ("train.stages=[{step: 11, weights: {a: 1, b: 2}}]",)
    whole = new_run().train(*recipe)
    seen = trained_on(whole, 1, 20)
    assert Counter(text[1] if text[1] in "xy" else "" for text in seen.elements()) == {
        "": 90,
        "x": 90,
        "y": 60,
    }
    assert {count for text, count in seen.items() if text[1] != "y"} == {1}
    run = new_run().train(*recipe, "train.stop_at=13", ranks=2)
    shutil.rmtree(run.path / "stream")
    assert_same_curve(run.train(*recipe), whole, evaluated=False)
    assert trained_on(run, 1, 20) == seen


def test_a_stream_that_has_moved_resumes_and_one_that_has_grown_is_refused(
    recipe, unbroken, shards, new_run, tmp_path, capsys
):
    run = new_run().train(*recipe, "train.stop_at=10")
    moved = shutil.copytree(shards, tmp_path / "moved")
    (moved / "1.jsonl").write_text('{"text": "new"}\n')
    run.train(*recipe, f"data.path={moved}", code=2)
    assert "the data (1.jsonl has changed) no longer gives" in capsys.readouterr().err
    (moved / "1.jsonl").write_text("")
    assert_identical(run.train(*recipe, f"data.path={moved}"), unbroken)


class Cursed(Noting):
    """Its loss is not finite in the steps 9 to 18, the first time that they are taken."""

    is_lifted = False

    def loss(self, outputs, targets):
        step = Noting.step if Noting.log else 0
        factor = math.nan if 9 <= step <= 18 and not self.is_lifted else 1
        self.is_lifted |= step == 18
        return super().loss(outputs, targets) * factor


def test_a_rollback_passes_over_the_records_that_diverged(recipe, new_run):
    recipe = (*recipe, *NOTING, "checkpoint.every=4", "eval.every=0")
    calm = new_run().train(*recipe, "train.steps=34")
    run = new_run().train(*recipe, f"task._target_={__name__}.Cursed", ranks=2)
    assert [event["skipped"] for event in run.events("rollback")] == [[8 * 7, 18 * 7]]
    assert trained_on(run, 20, 24) == trained_on(calm, 30, 34)


class Vandal:
    """After step 1, once, it kills or freezes rank 1's workers, or deletes the parts."""

    def __init__(self, what, marker):
        self.what = what
        self.fault = Fault(at=1, marker=marker)

    def on_step(self, run):
        if self.fault.due():
            for worker in psutil.Process().children() if self.what != "purge" else ():
                getattr(worker, self.what)()
            if self.what == "purge":
                shutil.rmtree(next(run.dir.glob("stream/*")), ignore_errors=True)


@pytest.mark.parametrize("what", ["kill", "suspend", "purge"])
def test_a_lost_worker_or_a_purged_folder_costs_one_restart(what, recipe, unbroken, new_run):
    run = new_run()
    keys = (f"_target_={__name__}.Vandal", f"what={what}", f"marker={run.path}.marker")
    run.train(
        *recipe, "launch.hang_timeout=3", *(f"callbacks.vandal.{key}" for key in keys), ranks=2
    )
    assert len(run.events("resume")) == 1
    assert_same_curve(run, unbroken)


def test_a_stream_of_datasets_resumes_after_a_kill(new_run, tmp_path):
    next(write_shards(tmp_path / "data", DOCUMENTS).glob("1.*")).unlink()
    stream = ("data=hf", f"data.path={tmp_path / 'data'}", *SMALL_POOLS, "data.val_fraction=0")
    recipe = (*TINY, *NOTING, *stream, "train.global_batch=7", "train.steps=20", "eval.every=0")
    run = new_run().train(*recipe, *kill_after(9, tmp_path), ranks=2)
    assert len(run.failures()) == 1
    assert trained_on(run, 1, 20) == Counter(DOCUMENTS)


def test_prepare_shows_a_stream(recipe, capsys):
    assert cli.main(["prepare", *recipe]) == 0
    shown = capsys.readouterr().out
    assert "ignored: the field id" in shown
    assert "a training stream and 14 validation samples of shape [12]" in shown


@pytest.mark.cluster
def test_a_stream_from_s3_outlives_a_kill_a_lost_node_and_an_outage(cluster, shards, new_run):
    network = cluster(0).network
    store = network.add()
    home = network.folder / "minio"
    line, port, ready = stores.minio(home)
    store.start(*(str(word).replace("127.0.0.1", store.address) for word in line))
    until(lambda: ready in store.output())
    env = stores.s3_variables(port) | {"NO_PROXY": store.address}
    env["AWS_ENDPOINT_URL"] = f"http://{store.address}:{port}"
    upload = (
        f"import s3fs; s = s3fs.S3FileSystem(); s.mkdir('web'); s.put('{shards}/', 'web/', True)"
    )
    store.run(sys.executable, "-c", upload, env=env)

    stream = ("data=jsonl", *SMALL_POOLS, "data.val_fraction=0", "train.global_batch=7")
    overrides = (*TINY, *RECIPE, *NOTING, *stream, f"data.path={shards}")
    elastic = ("launch.nodes=3", "launch.min_nodes=2", "launch.hang_timeout=3", "strategy=fsdp")
    nodes = Cluster(network, new_run(), overrides, (*QUICK, *elastic, "data.path=s3://web/"))
    for _ in range(3):
        nodes.join(env=env)
    run = nodes.run
    hosts = nodes.training_on(3)
    nodes.ranks(hosts[1])[0].kill()
    nodes.after(1)
    hosts = nodes.training_on(3)

    def stands_still():
        step = run.step
        time.sleep(5)
        return run.step == step

    network.cut_off(store)
    until(stands_still)
    network.reconnect(store)
    run.advance(3)
    assert len(run.failures()) == 1
    nodes.power_off(hosts[2])
    nodes.training_on(2)
    until(lambda: run.step >= 40)
    nodes.stop()
    assert len(run.failures()) == 2
    assert run.lines("ledger.jsonl")[-1]["seconds"]["data_wait"] > 3
    assert trained_on(run, 1, 20) == trained_on(run, 21, 40) == Counter(DOCUMENTS)
    nodes.assert_same_losses()


def test_a_stream_mixes_with_token_files_that_are_read_ahead(shards, new_run, tmp_path):
    """Records differ in length, so which tokens a rank needs next depends on the stream."""
    headerless(tmp_path / "a.bin", [n % 251 for n in range(4000)])
    stream = f"name: jsonl, path: {shards}, packing: none, streaming: true, shuffle_kib: 1"
    recipe = (*TINY, "data=mixture", f"data.sources.a={{{stream}}}", "data.sources.b.name=tokens")
    recipe += ("data.sources.b.vocab_size=256", "train.global_batch=7", "train.steps=30")
    local = new_run().train(*recipe, f"data.sources.b.path={tmp_path}/a.bin")
    with stores.WebServer(tmp_path) as server:
        remote = (f"data.sources.b.path={server.url}/a.bin", "data.node_cache_gib=0")
        assert_same_curve(new_run().train(*recipe, *remote, ranks=2), local)


def test_a_broken_record_ends_the_run_with_every_step_saved(new_run, tmp_path, capsys):
    records = [{"text": text} for text in texts(9000)]
    records[-1] = {"txet": "box"}
    stream = ("data=jsonl", f"data.path={jsonl(tmp_path / 'a.jsonl', records)}", *SMALL_POOLS)
    recipe = (*TINY, *stream, "data.shuffle_kib=16", "train.global_batch=500", "train.steps=18")
    run = new_run().train(*recipe, ranks=2, code=2)
    assert f"to go on without it; the run is saved at step {run.step}" in capsys.readouterr().err
    step = run.step
    run.train(*recipe, "data.skip_broken=true").assert_resumed_at(step)
    assert "left out 1 broken record(s) so far" in run.log()


class Counting:
    """Counts the evaluations. Its `before_step` is no hook, and so is never called."""

    evaluations = 0

    def before_step(self):
        raise AssertionError

    def on_evaluation(self, run):
        self.evaluations += 1
        run.log(evaluations=self.evaluations)

    def state_dict(self):
        return {"evaluations": self.evaluations}

    def load_state_dict(self, state):
        self.evaluations = state["evaluations"]


def test_a_callback_sees_the_evaluation_before_a_broken_record_once(new_run, tmp_path, capsys):
    records = [{"text": text} for text in texts(9000)]
    records[-1] = {"txet": "box"}
    stream = ("data=jsonl", f"data.path={jsonl(tmp_path / 'a.jsonl', records)}", *SMALL_POOLS)
    recipe = (*TINY, *stream, "data.shuffle_kib=16", "train.global_batch=500", "train.steps=18")
    recipe += ("eval.every=1", "eval.samples=4", "checkpoint.every=0")
    recipe += (f"callbacks.counting._target_={__name__}.Counting",)
    run = new_run().train(*recipe, code=2)
    assert "the run is saved at step" in capsys.readouterr().err
    run.train(*recipe, "data.skip_broken=true")
    assert run.column("evaluations") == list(range(1, 19))


def test_a_fork_that_adds_a_source_refuses_a_stream_that_has_changed(new_run, tmp_path, capsys):
    folder = write_shards(tmp_path / "data", DOCUMENTS)
    (folder / "1.jsonl").unlink()
    recipe = (*TINY, "data=mixture", "data.streaming=true", "train.steps=4")
    recipe += (f"data.sources.a={{name: hf, path: {folder}}}",)
    parent = new_run().train(*recipe, "train.stop_at=2")
    added = (
        f"data.sources.b={{name: jsonl, path: {jsonl(folder / '5.jsonl', [{'text': 'new ' * 9}])}}}"
    )
    new_run().train(*recipe, added, f"train.fork_from={parent.path}", code=2)
    assert "data.sources.a no longer gives the same samples" in capsys.readouterr().err


@pytest.mark.slow
def test_ranks_whose_copies_of_the_data_have_other_times_train_together(
    recipe, unbroken, shards, new_run, tmp_path
):
    for rank in "01":
        shutil.copytree(shards, tmp_path / rank / "data", copy_function=shutil.copy)
    run = new_run()
    keys = (*DEFAULTS, *recipe, "data.path=data", f"run.dir={run.path}")
    line = ("sh", "-c", 'cd "$RANK" && exec "$@"', "sh", sys.executable, "-m", "trainer", *keys)
    command(*torchrun(2, "--no-python", *line), cwd=tmp_path)
    assert_same_curve(run, unbroken)
