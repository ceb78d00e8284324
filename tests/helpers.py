"""Runs Pitstop as users do, with real ranks, and reads what it leaves behind."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from launch import cli

ROOT = Path(__file__).parents[1]
PITSTOP = str(Path(sys.executable).with_name("pitstop"))
TINY = ("model.layers=2", "model.heads=4", "model.width=16", "model.context=12")
DEFAULTS = ("log.every=1", "wandb.mode=disabled", "train.device=cpu")


class Run:
    def __init__(self, path):
        self.path = Path(path)

    def train(self, *overrides, ranks=1, code=0):
        """`pitstop train` in this process, whose fork server starts ranks without new imports."""
        arguments = ["train", *DEFAULTS, f"launch.nproc={ranks}", f"run.dir={self.path}"]
        assert cli.main([*arguments, *map(str, overrides)]) == code
        return self

    def lines(self, name):
        return [json.loads(line) for line in (self.path / name).read_text().splitlines()]

    def rows(self, key="loss"):
        """The last row of each step that has `key`."""
        return list({r["step"]: r for r in self.lines("metrics.jsonl") if key in r}.values())

    def column(self, key):
        return [row[key] for row in self.rows(key)]

    def events(self, name):
        return [event for event in self.lines("events.jsonl") if event["event"] == name]

    def checkpoints(self):
        return sorted((self.path / "checkpoints").glob("step_*"))

    def state(self, checkpoint=-1):
        """A checkpoint's tensors, as stock DCP reads them."""
        reader = dcp.FileSystemReader(self.checkpoints()[checkpoint])
        entries = reader.read_metadata().state_dict_metadata
        state = {k: torch.empty(e.size, dtype=e.properties.dtype) for k, e in entries.items()}
        dcp.load(state, storage_reader=reader, no_dist=True)
        return state

    def fingerprint(self):
        return {
            str(path): (path.stat().st_mtime_ns, hashlib.sha256(path.read_bytes()).digest())
            for path in self.path.rglob("*")
            if path.is_file()
        }


def assert_same_curve(run, reference, tolerance=1e-5):
    for key in ("loss", "grad_norm", "val_loss"):
        assert run.column(key) == pytest.approx(reference.column(key), abs=tolerance), key
    assert run.column("val_count") == reference.column("val_count")


def assert_identical(run, reference):
    assert run.column("loss") == reference.column("loss")
    assert run.column("grad_norm") == reference.column("grad_norm")
    torch.testing.assert_close(run.state(), reference.state(), rtol=0, atol=0)


def on_ranks(ranks, function, *arguments):
    """The results of `function` on real ranks."""
    from launch.supervisor.agent import Failure, run_ranks

    results = run_ranks(ranks, function, *arguments)
    assert not isinstance(results, Failure), results.traceback or results.reason
    return results


def command(*arguments, cwd, code=0, env=None):
    """A new process, which can import the tests' `user_code`."""
    base = {key: value for key, value in os.environ.items() if not key.startswith("WANDB_")}
    base |= {"PYTHONPATH": str(ROOT / "tests"), "NETRC": os.devnull}
    done = subprocess.run(
        list(map(str, arguments)),
        cwd=cwd,
        env=base | (env or {}),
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
