"""A run outlives data that is away, damaged or changed, and callbacks that are slow or greedy."""

import functools
import json
import re
import shutil
import time

import numpy as np
import pytest
import torch
from testbed.corpora import headerless
from testbed.helpers import TINY, Run, assert_identical, meanwhile, until
from testbed.user_code import REGRESSION, Points

from launch.supervisor.rendezvous.messages import JobSpec
from launch.supervisor.rendezvous.restarts import Restarts
from launch.supervisor.rendezvous.verdicts import Circumstances, Judge
from trainer.config.schema.placement import LaunchConfig
from trainer.data.batching.loader import BatchSplit, Loader
from trainer.data.datasets import MapSource
from trainer.health.failures import Failure, from_exception

STEPS = (
    "train.steps=6",
    "eval.every=1",
    "eval.samples=4",
    "callbacks.v._target_=testbed.vandals.Vandal",
)
# The first pass is slow, so that a snapshot follows the first step.
SNAPSHOT = ("task._target_=testbed.faults.Paced", "task.how=0.6", "task.at=1")
TOKENS = (*TINY, "data=tokens", "data.vocab_size=50", "train.global_batch=4")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    def train(*overrides, ranks=1):
        run = Run(tmp_path_factory.mktemp("unbroken"))
        return run.train(*overrides, *STEPS, "checkpoint.every=1", "checkpoint.keep=9", ranks=ranks)

    return functools.cache(train)


@pytest.fixture(scope="module")
def tokens(tmp_path_factory):
    file = tmp_path_factory.mktemp("tokens") / "a.bin"
    headerless(file, np.random.default_rng(0).integers(0, 50, 2000))
    return file


def vandal(what, place=""):
    return (*STEPS, f"callbacks.v.what={what}", f"callbacks.v.place='{place}'")


def causes(run):
    return [cause for cause, _ in run.failures()]


def assert_saved_as(run, reference):
    """The run's only checkpoint is the one that the undisturbed run has of that step."""
    (folder,) = run.checkpoints()
    step = int(folder.name[5:])
    torch.testing.assert_close(run.state(), reference.state(step - 1), rtol=0, atol=0)
    ours, theirs = (
        json.loads((one.path / "checkpoints" / folder.name / "manifest.json").read_text())
        for one in (run, reference)
    )
    assert all(ours[key] == theirs[key] for key in ("progress", "scores", "data", "aliases"))
    return step


@pytest.mark.parametrize(("what", "expected"), [("flip", ["data"]), ("purge", ["crash", "data"])])
def test_a_cache_that_is_lost_in_mid_run_is_made_again(
    text, new_run, unbroken, tmp_path, what, expected
):
    cache = tmp_path / "cache"
    restarts = f"launch.max_restarts={expected.count('crash')}"
    run = new_run().train(*text, *vandal(what, cache), f"data.cache={cache}", restarts)
    assert causes(run) == expected
    assert_identical(run, unbroken(*text))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(count=2))])
def test_a_token_file_that_is_rewritten_ends_the_run_saved(
    new_run, unbroken, tokens, tmp_path, capsys, device
):
    file = shutil.copy(tokens, tmp_path)
    layout = ("strategy=fsdp", f"train.device={device}", "train.compile=false", "loader.workers=0")
    overrides = (*TOKENS, *layout, f"data.path={file}", *vandal("rewrite", file))
    reference = unbroken(*TOKENS, *layout, f"data.path={tokens}", ranks=2)
    run = new_run().train(*overrides, *SNAPSHOT, ranks=2, code=2)
    step = assert_saved_as(run, reference)
    last = capsys.readouterr().err.splitlines()[-1]
    assert f"{file} has changed since this launch began; restore it" in last
    assert last.endswith(f"the run is saved at step {step}")
    shutil.copy(tokens, file)
    assert_identical(run.train(*overrides, ranks=2), reference)
    assert run.column("seen") == reference.column("seen")


@pytest.mark.parametrize("is_large", [False, True])
def test_a_touched_token_file_ends_the_run_only_if_it_is_too_large_to_compare(
    new_run, unbroken, tokens, tmp_path, capsys, is_large
):
    file = tmp_path / "a.bin"
    with file.open("wb") as sparse:
        sparse.write(tokens.read_bytes())
        sparse.truncate(1 << 26 if is_large else None)
    overrides = (*TOKENS, f"data.path={file}", *vandal("touch", file), "launch.max_restarts=0")
    run = new_run().train(*overrides, code=2 * is_large)
    if is_large:
        assert "if only its time has changed, launch the run again" in capsys.readouterr().err
    else:
        assert_identical(run, unbroken(*TOKENS, f"data.path={tokens}"))


@pytest.mark.parametrize("kind", ["tokens", "the user's"])
def test_data_that_is_away_is_waited_for_and_uses_no_restart(
    new_run, unbroken, tokens, tmp_path, kind
):
    mount = shutil.copytree(tokens.parent, tmp_path / "mount")
    if kind == "tokens":
        data, key, what = TOKENS, "data.path", "move and die"
    else:
        data, key, what = (
            (*REGRESSION, "data._target_=testbed.vandals.Mounted"),
            "data.file",
            "move",
        )
    run = new_run()

    def mount_it_again():
        until(lambda: run.events("checkpoint"))
        (first, *_) = until(lambda: [e for e in run.events("failure") if e["cause"] == "data"])
        until(lambda: time.time() > first["time"] + 1)
        mount.with_name("away").rename(mount)

    restarts = f"launch.max_restarts={int('die' in what)}"
    slow = ("callbacks.slow._target_=testbed.faults.AfterStep", "callbacks.slow.step=1")
    slow += ("callbacks.slow.how=0.6", "callbacks.slow.rank=0")
    with meanwhile(mount_it_again):
        run.train(*data, f"{key}={mount}/a.bin", *vandal(what, mount), *slow, restarts)
    assert set(causes(run)[1:]) == {"data"}
    assert run.events("resume")[-1]["step"] > 0
    assert_identical(run, unbroken(*data, f"{key}={tokens}"))


class Outage:
    """The verdicts on nodes that cannot read the data, on a clock that only the test moves."""

    def __init__(self):
        self.now = 0
        self.launch = LaunchConfig(nodes=2, spares=1, max_restarts=0, node_timeout=30)
        spec = JobSpec(self.launch, [2], 1, {}, retry_seconds=3600)
        self.judge = Judge(spec, Restarts(), lambda: self.now)

    def fail(self, node, at, has_trained=True, dispensable=True):
        self.now = at
        failure = Failure(0, "data", "cannot read a.bin", node=node, bad_input=True)
        return self.judge.verdict(failure, Circumstances(True, has_trained, dispensable, 0, 5))

    def shut_out(self):
        return self.judge.restarts.unreliable(self.launch)


def test_a_node_that_is_alone_in_lacking_the_data_gives_way_until_another_lacks_it():
    outage = Outage()
    for at, shut_out in ((0, set()), (6, set()), (31, {"a"})):
        assert not outage.fail("a", at).exit_code
        assert outage.shut_out() == shut_out
    assert not outage.fail("spare", 40, has_trained=False).refuse
    assert not outage.shut_out()
    assert [outage.fail("a", at).exit_code for at in (3599, 3601)] == [0, 1]


def test_a_newcomer_without_the_data_is_refused_unless_the_run_needs_it():
    assert Outage().fail("spare", 0, has_trained=False).refuse
    verdict = Outage().fail("spare", 0, has_trained=False, dispensable=False)
    assert (verdict.refuse, verdict.exit_code) == (False, 0)


def test_a_slow_callback_uses_no_restart(text, new_run, unbroken):
    slow = ("callbacks.v.seconds=2.5", "launch.hang_timeout=1", "launch.max_restarts=0")
    run = new_run().train(*text, *STEPS, *slow)
    assert set(run.failures()) == {("hang", 0)}
    assert_identical(run, unbroken(*text))


def test_a_stuck_callback_is_named_and_the_run_ends_saved(text, new_run, unbroken, capsys):
    stuck = ("callbacks.v.seconds=600", "launch.hang_timeout=1", "checkpoint.retry_seconds=1")
    run = new_run().train(*text, *STEPS, *SNAPSHOT, "task.rank=0", *stuck, code=1)
    assert run.failures() == [("hang", 0)] * 3
    last = capsys.readouterr().err.splitlines()[-1]
    assert "on_step of the callback v has not returned from" in last
    assert f"since the checkpoint of step {assert_saved_as(run, unbroken(*text))} are lost" in last


def test_a_callbacks_lack_of_memory_leaves_the_micro_batch_alone(text, new_run, unbroken, capsys):
    run = new_run().train(*text, *vandal("hog"), *SNAPSHOT, "task.rank=0", code=1)
    assert "MemoryError (raised in on_step of the callback v)" in capsys.readouterr().err
    assert (causes(run), run.events("micro_batch_reduced")) == (["oom"] * 2, [])
    assert_saved_as(run, unbroken(*text))
    assert_identical(run.train(*text, *STEPS), unbroken(*text))


def test_a_micro_batch_that_has_not_helped_is_not_kept(text, new_run, unbroken):
    cramped = (*text, *STEPS, "task._target_=testbed.faults.Cramped", "launch.max_restarts=0")
    run = new_run().train(*cramped, "task.room=0", code=1)
    assert run.events("micro_batch_reduced")[-1]["now"] == 1
    assert_identical(run.train(*cramped, "task.room=7"), unbroken(*text))
    assert re.findall(r"micro-batch (\d+)", run.log())[-1] == "7"


class Greedy(Points):
    def __getitem__(self, index):
        raise MemoryError


@pytest.mark.parametrize("workers", [0, 1])
def test_a_data_sets_lack_of_memory_is_put_down_to_no_pass(workers):
    cpu = torch.device("cpu")
    loader = Loader(MapSource(Greedy()), None, BatchSplit(0, 1, 2), len, 0, cpu, workers)
    with pytest.raises(MemoryError) as raised:
        next(loader.batches(0, 2, 2))
    failure = from_exception(0, 3, raised.value)
    assert (failure.cause, failure.between_steps) == ("oom", True)
