"""Runs Pitstop as users do, with real ranks, and reads what it leaves behind."""

import contextlib
import hashlib
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from launch import cli
from testbed.waiting import until

ROOT = Path(__file__).parents[2]
PITSTOP = str(Path(sys.executable).with_name("pitstop"))
TINY = ("model.layers=2", "model.heads=4", "model.width=16", "model.context=12")
DEFAULTS = ("log.every=1", "wandb.mode=disabled", "train.device=cpu")


class Run:
    def __init__(self, path):
        self.path = Path(path)

    def train(self, *overrides, ranks=1, code=0):
        """`pitstop train` in this process, whose fork server starts ranks without new imports."""
        assert cli.main(self.arguments(*overrides, ranks=ranks)) == code
        return self

    def stop(self):
        assert cli.main(["stop", str(self.path)]) == 0

    def arguments(self, *overrides, ranks=1):
        own = [f"launch.nproc={ranks}", f"run.dir={self.path}"]
        return ["train", *DEFAULTS, *own, *map(str, overrides)]

    def config(self):
        return yaml.safe_load((self.path / "config.yaml").read_text())

    def lines(self, name):
        file = self.path / name
        return [json.loads(x) for x in file.read_text().split("\n")[:-1]] if file.exists() else []

    @property
    def step(self):
        return ([{"step": 0}, *self.lines("metrics.jsonl")])[-1]["step"]

    def advance(self, steps=2):
        """Waits until the latest attempt has logged so many more rows, and gives its ranks."""
        seen = len(self.lines("metrics.jsonl"))

        def moved():
            rows = [row for row in self.lines("metrics.jsonl")[seen:] if "attempt" in row]
            latest = json.loads((self.path / "run.json").read_text())["attempt"] if rows else None
            return sum(row["attempt"] == latest for row in rows) >= steps

        until(moved)
        return self.workers()

    def workers(self):
        starts = self.events("worker_start")
        return starts[-starts[-1]["rank"] - 1 :]

    def failures(self):
        return [(event["cause"], event["rank"]) for event in self.events("failure")]

    def rows(self, key="loss"):
        """The last row of each step that has `key`."""
        return list({r["step"]: r for r in self.lines("metrics.jsonl") if key in r}.values())

    def column(self, key):
        """Never empty, since two empty columns are equal. `rows` may be."""
        values = [row[key] for row in self.rows(key)]
        assert values, f"{self.path} has logged no {key}"
        return values

    def events(self, name):
        return [event for event in self.lines("events.jsonl") if event["event"] == name]

    def log(self):
        """What rank 0 has said, in all attempts."""
        said = "".join(f.read_text() for f in sorted(self.path.glob("logs/attempt*_rank0.log")))
        assert said, f"{self.path} has no log"
        return said

    def checkpoints(self):
        return sorted((self.path / "checkpoints").glob("step_*"))

    def state(self, checkpoint=-1):
        """A checkpoint's tensors, as stock DCP reads them."""
        reader = dcp.FileSystemReader(self.checkpoints()[checkpoint])
        entries = reader.read_metadata().state_dict_metadata
        assert entries, f"{self.path} has saved no tensor"
        state = {k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items()}
        dcp.load(state, storage_reader=reader, no_dist=True)
        return state

    def fingerprint(self):
        files = {
            str(path): (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest())
            for path in self.path.rglob("*")
            if path.is_file()
        }
        assert files, f"{self.path} has no file"
        return files

    def assert_resumed_at(self, *steps):
        """A run that ignored its stop, or began anew, would end on the right curve too."""
        assert [event["step"] for event in self.events("resume")] == list(steps)


class HeldRun(Run):
    """A run for a scheduler. It crawls until `release` is called, and then runs to its end."""

    def __init__(self, folder, text, name="run"):
        super().__init__(folder / name)
        self._release = folder / "release"
        task = ("task._target_=testbed.faults.Held", f"task.release={self._release}")
        self.recipe = (*text, *task, "train.steps=200", "eval.every=0", "optimizer.lr=2e-4")
        quick = ("launch.node_timeout=3", "checkpoint.every=5", f"run.dir={self.path}")
        self.overrides = (*DEFAULTS, *self.recipe, *quick)

    def release(self):
        self._release.touch()

    def hosts(self):
        """Those that take the next steps, in the order of their ranks."""
        return list(dict.fromkeys(worker["host"] for worker in self.advance()))

    def assert_saved(self):
        assert int(self.checkpoints()[-1].name[5:]) == self.step < 200

    def assert_as_if_unbroken(self):
        assert self.events("finish")[-1]["complete"]
        unbroken = Run(self._release.with_name("unbroken")).train(*self.recipe)
        assert self.column("loss") == pytest.approx(unbroken.column("loss"), abs=1e-4)


@contextlib.contextmanager
def meanwhile(function):
    with ThreadPoolExecutor() as pool:
        future = pool.submit(function)
        yield
        future.result()


@contextlib.contextmanager
def started(*arguments, log, env=None, **options):
    """A process that is ended, with all that it has started, when the block is."""
    with Path(log).open("a") as output:
        process = psutil.Popen(
            list(map(str, arguments)),
            env=environment(env),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            **options,
        )
    try:
        yield process
    finally:
        for member in family(process):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        print(f"--- {log}\n{Path(log).read_text()[-3000:]}")


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def forks(supervisor):
    """Its fork server's children, oldest first: the ranks, and on the first node then the store."""
    servers = [p for p in supervisor.children() if "forkserver" in " ".join(p.cmdline())]
    found = []
    for fork in (fork for server in servers for fork in server.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            found.append((fork.create_time(), fork.pid, fork))
    return [fork for *_, fork in sorted(found)]


def gone(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def environment(extra=None):
    base = {
        key: value for key, value in os.environ.items() if not key.startswith(("WANDB_", "GLOO_"))
    }
    paths = os.pathsep.join(filter(None, [str(ROOT / "tests"), base.get("PYTHONPATH")]))
    return base | {"PYTHONPATH": paths, "NETRC": os.devnull} | (extra or {})


def assert_same_curve(run, reference, tolerance=1e-5, evaluated=True):
    """Both runs have validation scores, or, if not `evaluated`, neither has."""
    for key in ("loss", "grad_norm", *["val_loss"] * evaluated):
        assert run.column(key) == pytest.approx(reference.column(key), abs=tolerance), key
    if evaluated:
        assert run.column("val_count") == reference.column("val_count")
    else:
        assert run.rows("val_loss") == reference.rows("val_loss") == []


def assert_near_curve(run, reference, tolerance):
    """For a built-in decoder at a `tolerance` that may exceed all that a few steps learn."""
    assert_same_curve(run, reference, tolerance)
    # This weight starts as ones, and has to end nearer to the reference's than to those.
    ours, theirs = (one.state()["model.norm.weight"] for one in (run, reference))
    assert (ours - theirs).norm() < (ours - 1).norm(), "the weights have not followed"


def assert_identical(run, reference):
    assert run.column("loss") == reference.column("loss")
    assert run.column("grad_norm") == reference.column("grad_norm")
    torch.testing.assert_close(run.state(), reference.state(), rtol=0, atol=0)


def assert_compiled(run):
    """A run on a GPU says so if it does not compile."""
    assert "parameters" in run.log()
    assert not re.search(r"uncompiled|compiling needs", run.log())


def on_ranks(ranks, function, *arguments):
    """The results of `function` on real ranks."""
    from launch.supervisor.ranks import run_ranks
    from trainer.health.failures import Failure

    results = run_ranks(ranks, function, *arguments)
    assert not isinstance(results, Failure), results.traceback or results.reason
    return results


def command(*arguments, cwd, code=0, env=None):
    """A new process, which can import `testbed`."""
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env=environment(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=840,
        check=False,
    )
    assert done.returncode == code, done.stdout + done.stderr
    return done


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}", *arguments]


def the_error(capsys):
    """The one line on standard error."""
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("pitstop: error: ")
    return line
