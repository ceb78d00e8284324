"""What a run writes to its directory, its trackers and the terminal."""

import json
import os
import pty
import socket
import struct
import subprocess
import sys

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from testbed.helpers import DEFAULTS, PITSTOP, Run, command
from testbed.user_code import REGRESSION
from wandb.proto.wandb_internal_pb2 import Record


def test_a_run_directory_holds_what_the_docs_say(text, new_run):
    run = new_run().train(*text, "train.steps=5", "log.every=2", "eval.every=3", ranks=2)
    assert [row["step"] for row in run.rows()] == [2, 4, 5]
    assert [row["step"] for row in run.rows("val_loss")] == [3, 5]
    assert set(run.rows()[0]) == {
        "epoch",
        *("step", "time", "loss", "grad_norm", "lr", "world_size", "attempt"),
        *("samples_per_s", "tokens_per_s", "mfu", "memory_gib"),
    }
    assert set(run.rows("val_loss")[0]) == {"step", "time", "val_loss", "val_count", "val_accuracy"}
    events = [event["event"] for event in run.lines("events.jsonl")]
    assert events == ["attempt", "worker_start", "worker_start", "checkpoint", "finish"]
    assert yaml.safe_load((run.path / "config.yaml").read_text())["model"]["width"] == 16
    assert json.loads((run.path / "environment.json").read_text())["hardware"]["world_size"] == 2
    logs = sorted(log.name for log in (run.path / "logs").iterdir())
    assert logs == ["attempt0_rank0.log", "attempt0_rank1.log"]


def test_evaluation_can_be_turned_off_or_cut_short(text, new_run):
    assert new_run().train(*text, "train.steps=1", "eval.every=0").rows("val_loss") == []
    assert new_run().train(*text, "train.steps=1", "eval.samples=3").column("val_count") == [36]


def wandb_records(file):
    """The file is a LevelDB log behind a 7-byte header: 32 KiB blocks of record fragments."""
    raw = file.read_bytes()
    at = 7
    pending = b""
    while at + 7 <= len(raw):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", raw, at)
        pending += raw[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_wandb_and_tensorboard_record_both_parts_of_a_run(text, new_run):
    overrides = (*text, "train.steps=8", "wandb.mode=offline", "log.tensorboard=true")
    run = new_run().train(*overrides, "train.stop_at=3", ranks=3).train(*overrides, ranks=3)
    files = sorted(run.path.glob("wandb/offline-run-*/*.wandb"))
    records = [record for file in files for record in wandb_records(file)]
    assert len(files) == 2
    ids = {record.run.run_id for record in records if record.HasField("run")}
    assert ids == {json.loads((run.path / "run.json").read_text())["id"]}
    rows = [
        {
            item.key or item.nested_key[0]: json.loads(item.value_json)
            for item in record.history.item
        }
        for record in records
    ]
    expected = list(enumerate(run.column("loss"), start=1))
    assert [(row["step"], row["loss"]) for row in rows if "loss" in row] == expected
    assert len(expected) == 8
    scalars = EventAccumulator(str(run.path / "tensorboard")).Reload().Scalars("loss")
    assert {scalar.step: scalar.value for scalar in scalars} == pytest.approx(dict(expected))


@pytest.mark.slow
def test_a_silent_wandb_server_neither_stalls_nor_fails_training(text, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "WANDB_BASE_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "WANDB_API_KEY": "0" * 40,
            "WANDB_ERROR_REPORTING": "false",
        }
        overrides = (*text, *DEFAULTS, "wandb.mode=auto", "log.tracker_timeout=3", "train.steps=5")
        done = command(PITSTOP, "train", *overrides, "run.dir=run", cwd=tmp_path, env=env)
    assert len(Run(tmp_path / "run").rows()) == 5
    assert "the wandb tracker did not finish in time" in done.stdout


def test_a_tracker_that_dies_does_not_fail_training(text, new_run):
    run = new_run().train(*text, "train.steps=2", "train.stop_at=1")
    (run.path / "tensorboard").write_text("a file where its folder should be")
    run.train(*text, "train.steps=2", "log.tensorboard=true")
    assert len(run.rows()) == 2
    assert "tensorboard tracker stopped" in (run.path / "logs" / "attempt1_rank0.log").read_text()


def test_no_secret_is_written_or_printed(tmp_path):
    overrides = (
        *REGRESSION,
        *DEFAULTS,
        "data._target_=testbed.user_code.with_token",
        "data.token=swordfish-one",
        "data.url='https://me:swordfish-two@host/${oc.env:MY_API_KEY}?sig=swordfish-three'",
        "wandb.mode=offline",
        "train.steps=1",
    )
    env = {"MY_API_KEY": "swordfish-four"}
    done = command(
        sys.executable, "-m", "trainer", *overrides, "run.dir=run", cwd=tmp_path, env=env
    )
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert {"config.yaml", "manifest.json"} < {file.name for file in files}
    assert [file for file in files if b"swordfish" in file.read_bytes()] == []
    assert "swordfish" not in done.stdout + done.stderr


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_and_a_log_gets_plain_lines(text, tmp_path):
    arguments = [PITSTOP, "train", *text, *DEFAULTS, "train.steps=3"]
    plain = command(*arguments, cwd=tmp_path).stdout
    assert "\x1b" not in plain
    assert all(
        word in plain
        for word in ("step 3/3", "loss", "grad_norm", "lr 0.0001", "tokens/s", "MFU", "GiB", "left")
    )
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(arguments, cwd=tmp_path, stdout=theirs, env=env, check=True, timeout=300)
    live = os.read(ours, 1 << 16).decode(errors="replace")
    assert all(word in live for word in ("━", "3/3", "tokens/s"))
    assert "step 3/3" not in live
