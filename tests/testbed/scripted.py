"""Runs the scripts in `scripts/`: under `pitstop exec` with faults, and with no Pitstop at all."""

import json
import os
import socket
import sys
from pathlib import Path
from unittest import mock

import torch

from launch import cli
from testbed.helpers import Run, command

SCRIPTS = Path(__file__).with_name("scripts")
# Starts two ranks as torchrun would, from one process that has done their imports.
PLAIN_RANKS = """
import importlib, os, runpy, sys
heavy, *sys.argv = sys.argv[1:]
sys.path[0] = os.path.dirname(sys.argv[0])
importlib.import_module(heavy)
second = os.fork()
os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(int(not second))
runpy.run_path(sys.argv[0], run_name="__main__")
if second:
    sys.exit(os.waitpid(second, 0)[1] != 0)
"""
HEAVY = {"hf_trainer.py": "transformers.trainer"}


class ScriptRun(Run):
    def __init__(self, folder, script, plan=None):
        """`script` is its file's name and its arguments, and `plan` says what happens when."""
        super().__init__(folder / "run")
        self.folder = folder
        folder.mkdir(exist_ok=True)
        self.file, *self.words = script.split()
        self.env = {"SCRIPT_FOLDER": str(folder), "SCRIPT_PLAN": json.dumps(plan or {})}

    def arguments(self, *overrides, ranks=1):
        settings = ("wandb.mode=disabled", f"launch.nproc={ranks}", f"run.dir={self.path}")
        script = (sys.executable, SCRIPTS / self.file, *self.words)
        return list(map(str, ["exec", *settings, *overrides, "--", *script]))

    def execute(self, *overrides, ranks=2, code=0):
        with mock.patch.dict(os.environ, self.env):
            assert cli.main(self.arguments(*overrides, ranks=ranks)) == code
        return self

    def is_held(self, step):
        return (self.folder / f"{step}.held").exists()

    def release(self, step):
        (self.folder / f"{step}.done").touch()

    def result(self):
        return torch.load(self.folder / "result.pt")

    def undisturbed(self):
        """The result of the same script on two ranks, with neither faults nor a supervisor."""
        folder = self.folder / "undisturbed"
        folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        env |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GROUP_RANK": "0"}
        env |= {"TORCHELASTIC_RUN_ID": "plain", "SCRIPT_FOLDER": str(folder)}
        heavy = HEAVY.get(self.file, "torch._dynamo")
        line = (sys.executable, "-c", PLAIN_RANKS, heavy, SCRIPTS / self.file, *self.words)
        command(*line, cwd=folder, env=env)
        return torch.load(folder / "result.pt")

    def assert_ends_as_undisturbed(self, tolerance=0):
        torch.testing.assert_close(self.result(), self.undisturbed(), rtol=0, atol=tolerance)

    def sources(self):
        return [event["source"] for event in self.events("resume")]
