"""A Python script starts from a zygote, and cannot tell that from a plain `python`."""

import json
import os
import sys

import pytest
from testbed.helpers import Run, command, the_error

from launch import cli
from launch.workloads.script import Imports, Script

SELF_PORTRAIT = """
import atexit, json, os, pickle, signal, sys
import launch, trainer

class Own: ...

main = sys.modules["__main__"]
seen = {
    "names": sorted(name for name in vars(main) if name != "main"),
    "file": __file__,
    "spec": __spec__ and __spec__.name,
    "argv": sys.argv,
    "path": sys.path,
    "modules": [launch.WHOSE, trainer.WHOSE],
    "pickles": pickle.loads(pickle.dumps(Own)) is Own,
    "variable": os.environ["SOME_SETTING"],
    "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
}
unclosed = open("seen.json", "w")
atexit.register(lambda: json.dump(seen, unclosed))
"""
EDITS_ITSELF = """
import os, pathlib, sys
import helper
late = __import__("la" + "te")
with open("seen", "a") as seen:
    print("main", helper.WORD, late.WORD, file=seen)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    for name in ("main", "helper", "late"):
        pathlib.Path(f"{name}.py").write_text("raise SystemExit(2)")
    1 / 0
"""


def write(folder, **files):
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)


def execute(*words, code=0):
    assert cli.main(["exec", "run.dir=run", "--", sys.executable, *words]) == code


@pytest.mark.parametrize("words", [("main.py", "-x", "a b"), ("-u", "-m", "main", "--y")])
def test_a_script_sees_what_it_would_under_python(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SOME_SETTING", "mine")
    write(tmp_path, main=SELF_PORTRAIT, launch="WHOSE = 'mine'", trainer="WHOSE = 'mine'")
    execute(*words)
    ours = json.loads((tmp_path / "seen.json").read_text())
    command(sys.executable, *words, cwd=tmp_path, env={"PYTHONPATH": os.getenv("PYTHONPATH", "")})
    assert ours == json.loads((tmp_path / "seen.json").read_text())


def test_a_restart_runs_the_code_that_the_launch_began_with(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, main=EDITS_ITSELF, helper="WORD = 'old'", late="WORD = 'old'")
    execute("main.py")
    lines = (tmp_path / "seen").read_text().splitlines()
    assert [line.split() for line in lines] == [["main", "old", "old"]] * 2
    assert Run(tmp_path / "run").failures() == [("crash", 0)]
    traceback = capfd.readouterr().err
    assert "1 / 0" in traceback
    assert "zygote" not in traceback


def test_a_module_that_hides_attach_is_named(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, main="from trainer import attach", trainer="")
    execute("main.py", code=2)
    assert f"{tmp_path}/trainer.py hides Pitstop's module trainer" in the_error(capfd)


@pytest.mark.parametrize(
    ("main", "steps", "is_complete"),
    [
        ("import os, helper, torch.nn", [("numpy", ["array"]), ("torch.nn", [])], True),
        ("os.environ['A'] = 'b'\nimport torch", [("A", "b"), ("torch", [])], True),
        ("import torch\nos.environ['A'] = sys.argv[1]\nimport peft", [("torch", [])], False),
        ("if x:\n os.environ['A'] = 'b'\nimport torch", [], False),
        ("def main():\n load_dotenv()\n import torch", [], False),
        ("def main():\n import torch", [("torch", [])], True),
        ("import datasets", [], True),
    ],
)
def test_only_what_would_be_imported_the_same_is_imported_ahead(tmp_path, main, steps, is_complete):
    write(tmp_path, main=main, helper="from numpy import array", datasets="")
    script = Script.of([sys.executable, str(tmp_path / "main.py")])
    imports = Imports(script, script.read())
    assert (imports.steps, imports.is_complete) == (steps, is_complete)
