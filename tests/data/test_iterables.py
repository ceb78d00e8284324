"""Users' iterable data sets resume on the samples that plain iteration gives, or are refused."""

import json
import os
import random
import threading
import time
import types

import datasets
import numpy as np
import pytest
import torch
from testbed import iterables
from testbed.helpers import DEFAULTS, Run, the_error
from testbed.hosts import Network
from testbed.iterables import Continuing, Noted, Plain, Stateful, noted, numbers, plainly, sample
from testbed.nodes import QUICK, Cluster

import trainer
from launch import cli
from trainer import InputError
from trainer.checkpoint.format import Manifest
from trainer.data.iterables import states
from trainer.data.iterables.cursor import Cursor, Place
from trainer.data.iterables.stream import Stream
from trainer.distributed.world import World
from trainer.run.directory import RunDir

ALONE = World(0, 1, 0, 1, torch.device("cpu"))
ON_RANKS = (
    *("model._target_=torch.nn.Linear", "model.in_features=1", "model.out_features=1"),
    *("task._target_=testbed.iterables.Noted", "train.global_batch=10", "eval.every=0"),
)


@pytest.fixture
def every_state(monkeypatch):
    """States are taken at each batch, however long the clock says that they take."""
    monkeypatch.setattr(states, "_SHARE", 1e9)


@pytest.fixture(scope="module")
def tars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tars")
    iterables.write_tars(folder)
    return folder


def train(folder, data, *overrides, **options):
    """The samples that a launch in this process trains on."""
    task = Noted(**options)
    settings = (*DEFAULTS, "train.global_batch=10", "train.steps=14", f"run.dir={folder}")
    trainer.train(*settings, *overrides, model=torch.nn.Linear(1, 1), data=data, task=task)
    return task.seen


def resumed(make, taken, later=None):
    """A new cursor at the place of one that has taken so many samples."""
    first = Cursor(make(), 0)
    for _ in range(taken // 5):
        first.take(5)
        place = first.place()
    second = Cursor(later or make(), 0)
    assert second.seek(Place(*json.loads(json.dumps(place))))
    return second


class Drawn(torch.utils.data.IterableDataset):
    """Draws its order from the global generator, and has only the position in its state."""

    position = 0

    def __iter__(self):
        for number in torch.randperm(50)[self.position :].tolist():
            self.position += 1
            yield sample(number)
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Lossy(Stateful):
    """Reads ahead of what it yields, so its state is past its samples."""

    def __iter__(self):
        held = []
        for one in super().__iter__():
            held.append(one)
            if len(held) > 3:
                yield held.pop(0)
        yield from held


class Unstorable(Stateful):
    def state_dict(self):
        return {"draw": self.draw}


def peeked():
    next(iter(rows := iterables.of_datasets(buffer=20)))
    return rows


KINDS = {
    "plain": Plain,
    "continuing": Continuing,
    "stateful": Stateful,
    "shorter than the probe": lambda: Stateful(3),
    "lossy": Lossy,
    "unstorable": Unstorable,
    "datasets": iterables.of_datasets,
    "datasets, shuffled": lambda: iterables.of_datasets(buffer=20),
    "datasets, looked at before": peeked,
    "torchdata": iterables.of_torchdata,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.usefixtures("every_state")
def test_a_place_is_found_again_anywhere_around_the_end_of_an_epoch(kind):
    expected = plainly(KINDS[kind](), 240)
    for taken in (5, 30, 50, 55, 60, 100, 120):
        assert numbers(resumed(KINDS[kind], taken).take(120)) == expected[taken : taken + 120]


@pytest.mark.usefixtures("every_state")
def test_a_state_spares_the_reading_also_if_the_order_is_drawn_in_iter():
    far = Stateful(10_000)
    assert numbers(resumed(lambda: Stateful(10_000), 5000, far).take(1)) == [5000]
    assert far.reads < 25
    cursor = resumed(Drawn, 90)
    assert numbers(cursor.take(60)) == numbers(Cursor(Drawn(), 0).take(150))[90:]


def test_a_shuffle_of_datasets_without_a_seed_is_found_out_at_the_start():
    rows = datasets.Dataset.from_dict({"number": range(50)}).to_iterable_dataset()
    assert Cursor(rows.shuffle(seed=1), 0, compare=True).can_resume()
    assert not Cursor(rows.shuffle(), 0, compare=True).can_resume()


class Noisy(torch.utils.data.IterableDataset):
    """Its order is fixed, and its samples are objects that `collate` changes in place."""

    def __init__(self, noise=0.0):
        self.noise = noise
        self.draw = np.random.default_rng()

    def __iter__(self):
        for number in range(60):
            yield types.SimpleNamespace(x=[self.noise * self.draw.normal()], y=[number - 1.0])

    def collate(self, rows):
        for row in rows:
            row.y[0] += 1
        return torch.tensor([row.x for row in rows]), torch.tensor([row.y for row in rows])


def test_samples_that_are_objects_are_compared_unless_the_user_vouches_for_their_order(tmp_path):
    assert train(tmp_path, Noisy(1), "train.stop_at=2") == list(range(20))
    with pytest.raises(InputError, match=r"only its values vary, set checkpoint\.check_samples"):
        train(tmp_path, Noisy(1), "train.stop_at=4")
    unchecked = ("train.stop_at=4", "checkpoint.check_samples=false")
    assert train(tmp_path, Noisy(1), *unchecked) == list(range(20, 40))


def test_the_trial_in_a_fork_moves_no_open_file_and_allows_for_its_single_thread(tmp_path):
    (tmp_path / "lines").write_text("".join(f"{number:<999}\n" for number in range(100)))

    class Lines(torch.utils.data.IterableDataset):
        def __iter__(self):
            file.seek(0)
            return ((torch.tensor(os.getpid() == parent), sample(int(line))[1]) for line in file)

    parent = os.getpid()
    with (tmp_path / "lines").open("rb") as file:
        cursor = Cursor(Lines(), 0, compare=True)
        assert cursor.can_resume()
        assert numbers(cursor.take(100)) == list(range(100))


@pytest.mark.usefixtures("every_state")
def test_states_that_are_too_large_for_all_shards_together_are_left_out():
    def stream():
        return Stream(Cursor(Stateful(100, ballast=200_000), 0), 0, list(range(512)))

    first, second = stream(), stream()
    first.begin()
    first.take(0, 512 * 30, 30)
    place = first.cursor.place()
    assert len(json.dumps(place)) < 1000
    assert "64 MiB" in first.cursor.obstacle
    assert second.cursor.seek(place)
    assert numbers(second.cursor.take(1)) == [30]


def test_a_slow_state_is_taken_seldom(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    class Slow(Stateful):
        def state_dict(self):
            now[0] += 1
            return super().state_dict()

    cursor = Cursor(Slow(), 0)
    for _ in range(1000):
        cursor.take(10)
        now[0] += 1
    assert 1010 < now[0] < 1025


def test_the_place_is_that_of_the_batch_trained_and_not_of_one_loaded_ahead():
    first, second = (Stream(Cursor(Stateful(), 0), 0, [0]) for _ in "ab")
    for start in (0, 10, 20, 30):
        first.take(start, 10, 10)
    first.trained(20)
    second.resume(first.record(ALONE), 2)
    assert (second.stop, numbers(second.take(20, 10, 10))) == (20, list(range(20, 30)))


@pytest.mark.usefixtures("every_state")
def test_a_loaded_position_that_holds_for_every_epoch_is_refused():
    class Sticky(Drawn):
        start = 0

        def __iter__(self):
            for number in range(self.start, 50):
                self.position = number + 1
                yield sample(number)

        def load_state_dict(self, state):
            self.start = state["position"]

    cursor = resumed(Sticky, 30)
    cursor.take(20)
    with pytest.raises(InputError, match="begins each epoch where load_state_dict has put it"):
        cursor.take(10)


@pytest.mark.usefixtures("every_state")
def test_a_state_goes_through_checkpoints_stages_and_forks_and_looking_costs_no_sample(tmp_path):
    def data():
        return Stateful(100, ballast=200_000), {"a": Stateful(30), "b": Continuing(30)}

    settings = ("train.stages=[{step: 4, global_batch: 20}]", "eval.every=3", "eval.samples=12")
    expected = plainly(Stateful(100), 250)
    assert train(tmp_path / "run", data(), *settings, "train.stop_at=6") == expected[:90]
    assert "iterables.train" in Run(tmp_path / "run").state()
    fork = (f"train.fork_from={tmp_path}/run", "train.stop_at=8")
    assert train(tmp_path / "fork", data(), *settings, *fork) == expected[90:130]
    again = data()
    assert train(tmp_path / "run", again, *settings) == expected[90:]
    assert again[0].reads == 8 + 20 + 160
    for name in "ab":
        assert Run(tmp_path / "run").column(f"val_loss/{name}") == [5.5] * 5


@pytest.mark.parametrize("kind", [Plain, Continuing, Stateful])
def test_a_rollback_goes_back_in_the_stream_and_jumps_and_resumes(kind, tmp_path):
    def launch(*overrides):
        settings = ("train.steps=30", "checkpoint.every=4")
        train(tmp_path, kind(1000), *settings, *overrides, poison=expected[100:200])

    expected = plainly(kind(1000), 500)
    launch("train.stop_at=25")
    launch()
    (rollback,) = Run(tmp_path).events("rollback")
    start, stop = rollback["skipped"]
    kept = torch.tensor(expected[:start] + expected[stop:])[:300].view(30, 10)
    assert Run(tmp_path).column("loss") == pytest.approx(kept.double().mean(1).tolist())


@pytest.mark.parametrize("kind", [Plain, Stateful])
def test_data_that_has_changed_is_refused_and_costs_nothing(kind, tmp_path):
    class Changed(kind):
        def __iter__(self):
            return (one for one in super().__iter__() if numbers([one])[0] % 7)

    train(tmp_path, kind(), "train.stop_at=7")
    before = Run(tmp_path).state()
    with pytest.raises(InputError, match="step 7: the data set does not give the samples"):
        train(tmp_path, Changed())
    torch.testing.assert_close(Run(tmp_path).state(), before)
    assert train(tmp_path, kind()) == plainly(kind(), 140)[70:]


def test_a_stream_that_cannot_be_copied_and_varies_is_refused_at_its_resume(tmp_path):
    class Locked(Plain):
        def __iter__(self):
            self.draw.seed()
            return super().__iter__()

    def data():
        vars(made := Locked())["lock"] = threading.Lock()
        return made

    train(tmp_path, data(), "train.stop_at=2")
    with pytest.raises(InputError, match="does not give the samples that it gave before"):
        train(tmp_path, data())


def test_a_seed_from_the_system_is_fine_if_the_state_has_it(tmp_path):
    class Seeded(Drawn):
        seed = None

        def __iter__(self):
            self.seed = self.seed or random.SystemRandom().getrandbits(60)
            for number in random.Random(self.seed).sample(range(140), 140)[self.position :]:
                self.position += 1
                yield sample(number)

        def state_dict(self):
            return {"position": self.position, "seed": self.seed}

        def load_state_dict(self, state):
            vars(self).update(state)

    seen = train(tmp_path, Seeded(), "train.stop_at=5") + train(tmp_path, Seeded())
    assert sorted(seen) == list(range(140))


def test_a_checkpoint_without_a_place_goes_on_as_the_release_that_wrote_it_would(tmp_path):
    train(tmp_path, Continuing(200), "train.stop_at=3")
    file = Run(tmp_path).checkpoints()[-1] / "manifest.json"
    manifest = Manifest.decode(file.read_bytes())
    del manifest.values["iterables.train"]
    file.write_bytes(manifest.encode())
    # Its probe took 8 samples.
    assert train(tmp_path, Continuing(200), "train.stop_at=5") == list(range(38, 58))
    assert "an earlier release has saved this state" in Run(tmp_path).log()
    assert train(tmp_path, Continuing(200)) == list(range(58, 148))


def test_a_plan_takes_a_stream(capsys):
    assert cli.main(["plan", *ON_RANKS, "data._target_=testbed.iterables.Stateful", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)


def kill(folder, step):
    where = (f"task.folder={folder}", f"task.marker={folder}/killed")
    return (*ON_RANKS, *where, "task.how=kill", f"task.at={step}")


def test_torchdata_goes_on_from_a_replica_and_on_other_ranks(new_run, tmp_path):
    data = ("data._target_=testbed.iterables.of_torchdata", "train.steps=14", "checkpoint.every=0")
    run = new_run().train(*kill(tmp_path, 8), *data, "train.stop_at=10", ranks=2)
    expected = torch.tensor(plainly(iterables.of_torchdata(), 140)).view(14, 2, 5)
    assert [event["source"] for event in run.events("resume")] == ["replica"]
    for rank in (0, 1):
        assert noted(tmp_path, rank) == expected[:10, rank].flatten().tolist()
    run.train(*kill(tmp_path, 8), *data)
    assert noted(tmp_path, 0)[50:] == expected[10:].flatten().tolist()


def test_a_restart_that_finds_other_samples_saves_before_it_refuses(new_run, tmp_path, capsys):
    data = ("data._target_=testbed.iterables.changing", f"data.marker={tmp_path}/killed")
    run = new_run().train(*kill(tmp_path, 8), *data, "train.steps=14", ranks=2, code=2)
    assert "; the run is saved at step 7" in capsys.readouterr().err
    (tmp_path / "killed").unlink()
    run.train(*ON_RANKS, *data, "train.steps=14")
    means = torch.tensor(plainly(Plain(), 140)).view(14, 10).double().mean(1)
    assert run.column("loss") == pytest.approx(means.tolist())


def test_a_stream_that_keeps_its_position_loses_no_sample_to_the_probe(tmp_path):
    again = Stateful(1000)
    assert train(tmp_path, Stateful(1000), "train.stop_at=12") == list(range(120))
    assert train(tmp_path, again) == list(range(120, 140))


def test_the_next_launch_knows_that_one_rank_may_not_grow(new_run):
    data = ("data._target_=testbed.iterables.Stateful", "task.seconds=0.1", "train.steps=8")
    assert RunDir(new_run().train(*ON_RANKS, *data).path).restarts()["sizes"] == [1]


def test_webdataset_that_shuffles_by_the_time_is_refused_at_the_start(new_run, tars, capsys):
    data = ("data._target_=testbed.iterables.of_webdataset", f"data.folder={tars}")
    run = new_run().train(
        *ON_RANKS, *data, "data.shuffle=by time", "train.steps=9", ranks=2, code=2
    )
    assert "shuffle(n, seed=0) or detshuffle" in the_error(capsys)
    assert not run.path.exists()


def test_seeded_webdataset_shards_outlive_a_kill(new_run, tars, tmp_path, monkeypatch):
    data = ("data._target_=testbed.iterables.of_webdataset", f"data.folder={tars}")
    run = new_run().train(*kill(tmp_path, 46), *data, "train.steps=60", ranks=2)
    assert [event["source"] for event in run.events("resume")] == ["replica"]
    assert sorted(noted(tmp_path, 0)[:200] + noted(tmp_path, 1)[:200]) == list(range(400))
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1):
        monkeypatch.setenv("RANK", str(rank))
        assert noted(tmp_path, rank) == plainly(iterables.of_webdataset(tars), 300)


def test_shuffled_shards_of_datasets_outlive_a_kill_and_keep_their_ranks(new_run, tmp_path, capsys):
    data = ("data._target_=testbed.iterables.of_datasets", "data.size=400", "data.split=true")
    line = (*kill(tmp_path, 25), *data, "data.buffer=40", "train.steps=40", "strategy=fsdp")
    run = new_run().train(*line, "task.seconds=0.03", "train.stop_at=30", ranks=2)
    assert run.failures() == [("crash", 1)]
    assert "since the shuffle buffer of `datasets` is not in its state" in run.log()
    capsys.readouterr()
    run.train(*line, "task.seconds=0.03", code=2)
    assert "positions of 2 data-parallel rank(s) cannot be carried to 1" in the_error(capsys)
    run.train(*line, "task.seconds=0.03", ranks=2)
    for rank in (0, 1):
        assert noted(tmp_path, rank) == numbers(iterables.of_datasets(400, 40, True, (rank, 2)))


@pytest.mark.cluster
def test_a_run_on_shards_waits_for_a_spare_and_does_not_shrink(new_run, tmp_path):
    data = ("data._target_=testbed.iterables.Stateful", "data.size=100000", "data.sharded=true")
    settings = (*QUICK, "launch.nodes=2", "launch.min_nodes=1")
    with Network(tmp_path) as network:
        nodes = Cluster(network, new_run(), (*ON_RANKS, *data, "train.steps=5000"), settings)
        nodes.join()
        nodes.join()
        nodes.power_off(nodes.training_on(2)[1])
        nodes.after(failures=1)
        nodes.join()
        nodes.training_on(2)
        nodes.stop()
    run = nodes.run
    assert "keeps its 2 rank(s), since each rank reads its own shard" in run.log()
    assert [len(event["hosts"]) for event in run.events("nodes")] == [2]
    assert run.column("loss") == pytest.approx([10 * step + 4.5 for step in range(run.step)])


def test_one_rank_grows_to_two_only_if_both_read_the_same():
    def stream(rank, digests):
        return Stream(Cursor(Stateful(), 0), rank, digests)

    alone = stream(0, [7])
    alone.take(0, 10, 10)
    alone.trained(10)
    assert "cannot tell" in alone.fixed_by
    with pytest.raises(InputError, match=r"1 data-parallel rank\(s\) cannot be carried to 2"):
        stream(0, [7, 8]).resume(alone.record(ALONE), 1)
    grown, shrunk = stream(1, [7, 7]), stream(0, [7])
    grown.resume(alone.record(ALONE), 1)
    shrunk.resume(grown.record(ALONE), 1)
    assert (grown.fixed_by, shrunk.fixed_by) == ("", "")
