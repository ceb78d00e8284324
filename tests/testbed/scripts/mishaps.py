"""What the scripts share: the faults that a test orders, and where the result goes."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import torch

FOLDER = Path(os.environ["SCRIPT_FOLDER"])
# What happens before which step: "kill", "late kill", "late freeze" or "hang" once, and "raise"
# each time. Until a test lets go, "hold" waits there, and "crawl" takes the later steps slowly.
PLAN = {int(step): what for step, what in json.loads(os.environ.get("SCRIPT_PLAN", "{}")).items()}
ATTACHES = "SCRIPT_PLAN" in os.environ
IS_LAST = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1


def before_step(taken):
    """The steps up to the last fault are slow, so that snapshots are taken among them."""
    pending = [step for step in PLAN if not (FOLDER / f"{step}.done").exists()]
    if pending:
        time.sleep(0.15)
    for step in (step for step in pending if PLAN[step] == "crawl" and taken >= step):
        (FOLDER / f"{step}.held").touch()
        time.sleep(0.5 * 1.5 ** (taken - step))
        return
    if taken not in pending or not IS_LAST:
        return
    done = FOLDER / f"{taken}.done"
    if PLAN[taken] == "hold":
        done.with_suffix(".held").touch()
        while not done.exists():
            time.sleep(0.02)
        return
    if PLAN[taken] == "raise":
        raise ZeroDivisionError("every time")
    done.touch()
    if PLAN[taken] == "hang":
        time.sleep(600)
    freezes = PLAN[taken] == "late freeze"
    if PLAN[taken].startswith("late"):  # The others fail before the exit code has been passed on.
        os.kill(os.getppid(), signal.SIGSTOP)
        thaw = f"sleep {7 if freezes else 1}; kill -CONT {os.getppid()}"
        subprocess.Popen(["sh", "-c", thaw], process_group=0)
    os.kill(os.getpid(), signal.SIGSTOP if freezes else signal.SIGKILL)


def keep(weights, **more):
    """All ranks call it."""
    whole = {
        k: (v.full_tensor() if hasattr(v, "full_tensor") else v).cpu() for k, v in weights.items()
    }
    if not int(os.environ.get("RANK", 0)):
        torch.save(whole | more, FOLDER / "result.pt")
    # gloo's thread needs the GIL to free the last tensors, and aborts if Python is shutting down.
    time.sleep(0.3)
