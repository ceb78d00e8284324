"""Plug-ins that slow, kill or corrupt a rank on cue."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from testbed.user_code import Points, Regressor
from testbed.waiting import until
from trainer.tasks.cross_entropy import CrossEntropy


class Fault:
    """Strikes `rank` at its `at`-th call; only once if it can leave a `marker`."""

    def __init__(self, how=None, at=0, rank=1, marker=None):
        self.how = how
        self.at = at
        self.rank = rank
        self.marker = marker
        self.calls = 0

    def due(self):
        self.calls += 1
        if self.calls != self.at or int(os.environ["RANK"]) != self.rank:
            return False
        if self.marker:
            if Path(self.marker).exists():
                return False
            Path(self.marker).touch()
        return True

    def __call__(self):
        if not self.due():
            return
        if self.how in ("kill", "freeze"):
            os.kill(os.getpid(), signal.SIGKILL if self.how == "kill" else signal.SIGSTOP)
        elif self.how == "stall":  # The GPU, while the host runs ahead.
            torch.cuda._sleep(1 << 50)
        elif self.how == "lose_gpu":  # As NCCL's watchdog ends a rank whose GPU has gone.
            Path(os.environ["EMULATED_GPU_LOST"]).touch()
            os.abort()
        elif self.how == "oom":
            torch.empty(1 << 50)
        elif self.how == "raise":
            raise ValueError("flat tyre")
        else:
            time.sleep(self.how)


class Paced(CrossEntropy):
    """Takes `seconds` a pass, or `scoring` in evaluation, and may have a `Fault`."""

    def __init__(self, seconds=0.0, scoring=0.0, **fault):
        self.seconds = seconds
        self.scoring = scoring
        self.fault = Fault(**fault)

    def loss(self, outputs, targets):
        if outputs.requires_grad:
            self.fault()
        time.sleep(self.seconds if outputs.requires_grad else self.scoring)
        return super().loss(outputs, targets)


class Held(Paced):
    """Slow until the file `release` exists, so that a test has time to break things."""

    def __init__(self, release):
        super().__init__()
        self.release = Path(release)

    def loss(self, outputs, targets):
        self.seconds = 0 if self.release.exists() else 0.5
        return super().loss(outputs, targets)


class Gated(Paced):
    """Its first pass waits until the file `gate` exists."""

    def __init__(self, gate, **options):
        super().__init__(**options)
        self.gate = Path(gate)

    def loss(self, outputs, targets):
        until(self.gate.exists)
        return super().loss(outputs, targets)


class Forking(Paced):
    """Its first start forks a process that stays, as a data set's own loader may.

    A later start raises if that process is still there.
    """

    def __init__(self, pid_file, **options):
        super().__init__(**options)
        if Path(pid_file).exists():
            with contextlib.suppress(psutil.NoSuchProcess):
                status = psutil.Process(int(Path(pid_file).read_text())).status()
                assert status == psutil.STATUS_ZOMBIE, "the fork has outlived its round"
        elif pid := os.fork():
            Path(pid_file).write_text(str(pid))
        else:
            time.sleep(60)
            os._exit(0)


class Cramped(Paced):
    """Has memory for only `room` samples in a training pass."""

    def __init__(self, room):
        super().__init__()
        self.room = room

    def loss(self, outputs, targets):
        if outputs.requires_grad and len(outputs) > self.room:
            outputs.new_empty(1 << 48)
        return super().loss(outputs, targets)


class Starved(Paced):
    """Raises a library's `error` in each training pass, unless the weights are sharded."""

    def __init__(self, error):
        super().__init__()
        self.error = error

    def loss(self, outputs, targets):
        stack = [frame.filename for frame in traceback.extract_stack()]
        if outputs.requires_grad and any(file.endswith("strategies/ddp.py") for file in stack):
            raise dist.DistBackendError(self.error)
        return super().loss(outputs, targets)


class Unread(Paced):
    """Makes the rank's standard output a pipe that is full, and `prints` in the fourth pass."""

    def __init__(self, prints=False):
        super().__init__()
        self.prints = prints
        _, pipe = os.pipe()
        os.write(pipe, bytes(1 << 16))
        os.dup2(pipe, 1)

    def loss(self, outputs, targets):
        loss = super().loss(outputs, targets)
        if self.prints and self.fault.calls == 4:
            print("box, box", flush=True)
        return loss


class SuspendedInASave(Paced):
    """Stops the rank in its first save. `file` gets the longest duration that a save is given."""

    def __init__(self, file, **options):
        from trainer.checkpoint.saver import AsyncSaver

        super().__init__(**options)
        run, commit = AsyncSaver._run, AsyncSaver._commit
        durations = []

        def stop_and_commit(*arguments):
            if not durations:
                os.kill(os.getpid(), signal.SIGSTOP)
            commit(*arguments)

        def run_and_tell(saver, *arguments):
            run(saver, *arguments)
            durations.append(saver.duration)
            Path(file).write_text(str(max(durations)))

        AsyncSaver._commit = stop_and_commit
        AsyncSaver._run = run_and_tell


def send_half(then, when=lambda: True):
    """Makes this rank send only half of a snapshot to another node, and `then` call that."""
    send = socket.socket.sendfile

    def sendfile(connection, file, offset, count):
        if not when():
            return send(connection, file, offset, count)
        send(connection, file, offset, count // 2)
        return then()

    socket.socket.sendfile = sendfile


class HalfSent(Paced):
    """Once the file HOST.cue is in `folder`, that host stalls in the copy of its next snapshot."""

    def __init__(self, folder, **options):
        super().__init__(**options)
        cue = Path(folder, f"{socket.gethostname()}.cue")
        send_half(lambda: (cue.with_suffix(".stalled").touch(), time.sleep(600)), cue.exists)


class CacheHits:
    """A callback that logs how many graphs this rank has compiled, and found in its cache."""

    def on_step(self, run):
        counts = torch._dynamo.utils.counters["inductor"]
        run.log(compiled=counts["fxgraph_cache_miss"], cached=counts["fxgraph_cache_hit"])


class Dawdling:
    """A callback that slows each step down."""

    def __init__(self, seconds=0.1):
        self.seconds = seconds

    def on_step(self, run):
        time.sleep(self.seconds)


class Meeting(Paced):
    """Has a collective of its own, which the faulty rank skips."""

    group = None

    def loss(self, outputs, targets):
        if outputs.requires_grad:
            self.group = self.group or dist.new_group()
            if not self.fault.due():
                dist.barrier(self.group)
        return CrossEntropy.loss(self, outputs, targets)


class Saboteur(Paced):
    """Kills `rank` just `delay` seconds after its `at`-th operation on checkpoints of this run."""

    def __init__(self, at, rank, delay):
        super().__init__()
        self.strike = Fault("kill", at, rank)
        self.delay = delay
        self.armed = False

    def loss(self, outputs, targets):
        if not self.armed:
            self.armed = True
            sys.addaudithook(self.audit)
        return super().loss(outputs, targets)

    def audit(self, event, arguments):
        ours = event.startswith(("open", "os.", "shutil.")) and event != "os.kill"
        if ours and threading.current_thread() is not threading.main_thread() and self.strike.due():
            kill = threading.Timer(self.delay, os.kill, (os.getpid(), signal.SIGKILL))
            kill.start() if self.delay else kill.run()


class Slowed(Paced):
    """From its `after`-th pass on, the first rank `slow` takes half as long again."""

    def __init__(self, seconds, slow, after, marker):
        super().__init__(seconds)
        self.passes = 0
        self.after = after if dist.get_rank() == slow and not Path(marker).exists() else None
        if self.after:
            Path(marker).touch()

    def loss(self, outputs, targets):
        self.passes += 1
        self.seconds *= 1.5 if self.passes == self.after else 1
        return super().loss(outputs, targets)


class OnCard(Paced):
    """Gives each rank the stand-in GPU `RANK.json` in `cards`."""

    def __init__(self, cards, **options):
        from testbed import nvml_stand_in
        from trainer.distributed import devices

        super().__init__(**options)
        nvml_stand_in.install(f"{cards}/{dist.get_rank()}.json")
        devices.gpu_uuid = lambda device: "GPU-0"


class Pothole(Points):
    """One sample can never be loaded."""

    def __getitem__(self, index):
        if index == 17:
            raise ValueError("flat tyre")
        return super().__getitem__(index)


class Irradiated(Regressor):
    """A `Fault` flips one bit of a weight. The rank `late` is slow to react once that is found."""

    def __init__(self, bit=22, late=None, **fault):
        super().__init__()
        if late is not None and late == int(os.environ["RANK"]):
            from trainer.training.recovery.rollback import Rollbacks

            roll_back = Rollbacks.roll_back_corrupted
            Rollbacks.roll_back_corrupted = lambda *given: time.sleep(1) or roll_back(*given)
        self.bit = bit
        self.fault = Fault(**fault)

    def forward(self, x):
        if self.training and torch.is_grad_enabled() and not x.is_meta and self.fault.due():
            self.layers[0].weight.data.view(torch.int32)[1, 2] ^= 1 << self.bit
        return super().forward(x)


def cross_entropy_clipped_per_stage():
    """Breaks the ranks that build it: they report the true norm, and clip by their own."""
    from trainer.optim.update import Updater, squared_norm

    apply = Updater.apply

    def by_own_norm(self, gradients, norm, lr):
        apply(self, gradients, squared_norm(gradients, norm.device).sqrt(), lr)
        return norm

    Updater.apply = by_own_norm
    return CrossEntropy()


class AfterStep:
    """A callback through which a `Fault` strikes after the step `step`."""

    def __init__(self, step, **fault):
        self.step = step
        self.fault = Fault(at=1, **fault)

    def on_step(self, run):
        if run.step == self.step:
            self.fault()


def kill_after(step, folder, rank=1):
    """Overrides under which `rank` is killed once, with a checkpoint before that."""
    settings = {"step": step, "how": "kill", "rank": rank, "marker": f"{folder}/killed"}
    return (
        "checkpoint.every=1",
        "callbacks.kill._target_=testbed.faults.AfterStep",
        *(f"callbacks.kill.{key}={value}" for key, value in settings.items()),
    )


class AtTheEnd:
    """A callback that kills rank 1 once, after the last save and before the run has finished."""

    def __init__(self, marker):
        self.fault = Fault("kill", at=1, marker=marker)

    def on_end(self, run):
        self.fault()


class Mishap:
    """Kills the tracker once it has logged a row, or fails the run, or signals it."""

    def __init__(self, what):
        self.what = what

    def on_step(self, run):
        if run.step != 3:
            return
        if self.what == "kill":
            until((run.dir.parent / "logged").exists, 60)
            (tracker,) = (p for p in psutil.Process().children() if "wandb" in p.cmdline())
            for process in (*tracker.children(recursive=True), tracker):
                process.kill()
            until(lambda: tracker.status() == psutil.STATUS_ZOMBIE)
        elif self.what == "signal":
            psutil.Process().parent().parent().terminate()
        else:
            run.log(loss=0)  # That name is taken.
