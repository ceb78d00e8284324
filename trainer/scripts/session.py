"""A supervised script's way through its steps, on the recovery that our own loop uses."""

import atexit
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainer.checkpoint.store import folder_name, open_store
from trainer.distributed import cpu, devices
from trainer.distributed.world import World, control_group
from trainer.run.directory import RunDir
from trainer.run.records import Row
from trainer.scripts.link import Link
from trainer.scripts.objects import Attached
from trainer.scripts.rows import Rows
from trainer.scripts.state import ScriptState
from trainer.telemetry import trackers
from trainer.telemetry.console import MessageConsole
from trainer.telemetry.logs import logging_to
from trainer.telemetry.profiler import Tracer
from trainer.telemetry.reporter import LeadReporter, Reporter
from trainer.telemetry.speed import SpeedMeter
from trainer.training.course import Course, open_accounts
from trainer.training.recovery.checkpointer import Checkpointer
from trainer.training.recovery.compile_caches import CompileCaches
from trainer.training.recovery.newest import NewestState
from trainer.training.recovery.salvage import Salvage
from trainer.training.supervision import as_an_outage
from trainer.utils.errors import EXIT_INTERRUPTED, InputError, using_storage
from trainer.utils.pass_counter import PassCounter


class Session(Course):
    """Restores a script's state, and keeps it between its steps. All ranks use it together.

    A loop calls `enter`, and then `before_step` and `after_step` in turn until the first says no.
    """

    state: ScriptState

    def __init__(self, link: Link, attached: list[Attached]) -> None:
        self.link = link
        self.config = config = link.config
        supervision = link.supervision
        world = _join(link, attached)
        state = ScriptState(attached, world, config.checkpoint.check_samples)
        self._run_dir = run_dir = RunDir(config.run.dir or "")
        with link.heartbeat.watching(), link.heartbeat.unhurried(), as_an_outage(supervision):
            with world.sync_errors():
                store = open_store(config.checkpoint, run_dir)
            on_host = world.device.type == "cpu"
            start = NewestState(config.checkpoint, run_dir, store, supervision, world, on_host)
            self._start = start
            self._salvage = Salvage(start)
            self._salvage.save_if_wanted()
            with self._salvage.saving_before_a_refusal():
                start.load_own(state)
            if config.checkpoint.check_samples and not supervision.proven:
                with world.sync_errors():
                    state.loaders.check()
            CompileCaches(supervision, world).fetch()
        self._salvage.prepare(config, state)
        self._stack = contextlib.ExitStack()
        reporter = self._open_reporter(world)
        accounts = open_accounts(run_dir, supervision, world)
        super().__init__(state, reporter, link.attempt, supervision, accounts)
        self._start.announce_damage(reporter)
        self._start.announce(reporter, self.progress.step, accounts.totals.step)
        self.heartbeat.pass_counter = PassCounter(world.device)
        self._rows = Rows(world, reporter)
        self._tracer = Tracer(config.log, run_dir, world.rank)
        self._checkpointer: Checkpointer | None = None
        self._global_batch = 0
        self._has_passed_a_loop = False
        self._in_loop = False
        self._is_abandoned = False
        self._steps_taken = 0
        self._fixed_by: str | None = None
        self._has_stepped = True
        register_optimizer_step_post_hook(lambda *_: setattr(self, "_has_stepped", True))
        atexit.register(self._close)

    def _open_reporter(self, world: World) -> Reporter:
        config = self.config
        run_dir = self._run_dir
        fence = self.link.supervision.fence
        number = self.link.attempt.number
        names = trackers.enabled_trackers(config.log, config.wandb)
        self._stack.enter_context(logging_to(run_dir.log(f"rank{world.rank}", number)))
        if world.rank:
            return Reporter()
        self._start.take_over_store(self._stack)
        with using_storage(run_dir.path):
            followers = trackers.Trackers(names, run_dir, number)
        return LeadReporter(run_dir, fence, MessageConsole(), followers, config.log.tracker_timeout)

    def enter(
        self,
        steps: int | None,
        global_batch: int,
        data: dict[str, Any],
        fixed_by: str = "",
        open_stream: Callable[[], object] = lambda: None,
    ) -> bool:
        """Begins a loop up to `steps`, unless the restored state is from a later one.

        `data` has all that decides the order of the data. `fixed_by` says why the number of ranks
        cannot change; such a loop's `global_batch` is 0 if it is not known. `open_stream` is called
        once the state is final.
        """
        state = self.state
        if not self._checkpointer and steps is not None and steps < self.progress.step:
            self._has_passed_a_loop = True
            return False
        if not self._checkpointer:
            self._resume(data)
        with self._saving_before_a_refusal():
            open_stream()
        if steps is not None and steps > self.progress.step:
            with self.checking():
                state.end_epochs()
        state.data = data
        state.fixed_by_loop = fixed_by
        self._global_batch = global_batch
        self._fixed_by = None
        self._tell_sizes()
        self.last_step = sys.maxsize if steps is None else steps
        self.speed = SpeedMeter(self.progress.samples, None, None, self.heartbeat.running)
        return True

    def _saving_before_a_refusal(self) -> contextlib.AbstractContextManager[None]:
        if self._steps_taken:  # An earlier loop has ended with a save.
            return contextlib.nullcontext()
        return self._salvage.saving_before_a_refusal()

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """Before the first step: one rank's refusal is that of all, and loses no snapshot."""
        with self._saving_before_a_refusal(), self.world.sync_errors():
            yield

    def check_samples(self, check: Callable[[], None]) -> None:
        """Calls `check` on all ranks, unless the user vouches for the data's order."""
        if self.config.checkpoint.check_samples:
            with self.checking():
                check()

    def announce(self, steps: int | None) -> None:
        """Records how far the loop means to go, for `pitstop status`."""
        self.reporter.event("loop", steps=steps, global_batch=self._global_batch or None)

    def _resume(self, data: dict[str, Any]) -> None:
        state = self.state
        if (before := state.loaded_data) is not None:
            with self.checking():
                for name in filter(lambda name: data.get(name) != before.get(name), data | before):
                    raise InputError(
                        f"the script does not fit the state of step {self.progress.step}: {name} "
                        f"is {data.get(name)} here and {before.get(name)} there"
                    )
            # What the script does between its loops, or to load weights, has been done again.
            if state.is_overwritten() or self._has_passed_a_loop:
                self._start.load_own(state)
        else:  # A framework may have loaded a checkpoint of its own.
            self.save_requested = bool(self.progress.step)
        needs_best = bool(self.config.checkpoint.keep_best)
        self._checkpointer = Checkpointer(self.config, self, self._start, needs_best)

    def _tell_sizes(self) -> None:
        """Tells the supervisor with which numbers of ranks the run can go on."""
        fixed_by = self.state.fixed_by or self.state.stream_state.fixed_by
        if fixed_by == self._fixed_by:
            return
        self._fixed_by = fixed_by
        batch = self._global_batch
        divisors = [n for n in range(1, min(batch, 1 << 16) + 1) if batch % n == 0]
        self.link.supervision.tell("sizes", [self.world.size] if fixed_by else divisors)
        launch = self.config.launch
        if fixed_by and launch.fewest_nodes < launch.nodes:
            self.reporter.say(f"the run keeps its {self.world.size} rank(s), since {fixed_by}")

    def before_step(self) -> bool:
        """Saves, takes a snapshot or stops if that is due, and says whether the loop goes on."""
        assert self._checkpointer
        if not self._in_loop:
            # No sooner, or a launch that is refused would count as one that has trained.
            self.heartbeat.step = self.progress.step
            self._in_loop = self.link.heartbeat.is_watched = True
            self.state.restore_generators()
        step = self.progress.step
        is_over = step == self.last_step or bool(self.progress.stopped_at)
        if self.save_requested:  # So that no restart has to know where the script began.
            self._checkpointer.save_and_wait()
        if (is_over or not self._accumulates()) and self._checkpointer.after_step():
            self._leave()
            if not is_over:
                self._exit()
            return False
        self._tell_sizes()
        self.scores = {}
        self._has_stepped = False
        self.heartbeat.beat("step")
        self._tracer.before(step + 1)
        return True

    def _accumulates(self) -> bool:
        """Whether gradients wait for a later step of an optimizer. No state would hold them."""
        optimized = (one for one in self.state.attached if not one.is_module)
        parameters = (parameter for one in optimized for parameter in one.parameters)
        return not self._has_stepped and any(one.grad is not None for one in parameters)

    def after_step(self, step: int, data_wait: float = 0.0, is_last: bool = False) -> None:
        """Takes note that the script has reached `step`."""
        progress = self.progress
        every = self.config.log.every
        is_last = is_last or step == self.last_step or bool(progress.stopped_at)
        is_due = is_last or step // every > progress.step // every
        progress.samples += (step - progress.step) * self._global_batch
        progress.step = self.heartbeat.step = step
        self.heartbeat.pass_counter.mark()
        self._tracer.after(step)
        self._rows.end_step(step, self._own_values() if is_due else None)
        if is_due or self.config.checkpoint.keep_best:
            self.settle()
        self.accounts.step(step, data_wait)
        self.reporter.ledger(self.accounts.row(None))
        self._steps_taken += 1
        if self._steps_taken == 1 and self.state.loaded_data is not None:
            self.state.loaders.after_first_step()
        if self._steps_taken == 1 and not self.world.local_rank:
            self.link.supervision.tell("modules", list(sys.modules))

    def _own_values(self) -> Row:
        speed = self.speed.read(self.progress.samples) if self._global_batch else {}
        memory = {"memory_gib": devices.peak_memory(self.world.device) / 2**30}
        return speed | memory | {"world_size": self.world.size, "attempt": self.attempt.number}

    def finish(self, step: int) -> None:
        """Ends a loop at `step`, which `enter` was not told, and saves."""
        if step > self.progress.step:
            self.after_step(step, is_last=True)
        self.last_step = step
        self.before_step()

    def log(self, values: Row, always: bool = False) -> None:
        """Adds to the row of the step under way, or outside a loop writes one at once."""
        self.heartbeat.beat_in_callback()
        if self._in_loop:
            (self._rows.rare if always else self._rows.frequent).update(values)
        else:
            self._rows.write_alone(self.progress.step, values)

    def settle(self) -> None:
        """Writes the rows that wait."""
        self.scores |= self._rows.flush().get(self.progress.step, {})
        if self.config.checkpoint.keep_best:
            self.scores = self.world.broadcast_object(self.scores)

    def _leave(self) -> None:
        """After the loop's last save."""
        step = self.progress.step
        if self._steps_taken:
            self.reporter.say(f"saved step {step} in {self._start.store.url}/{folder_name(step)}")
        self.wait_for_records(self.config.checkpoint.retry_seconds)
        self.reporter.ledger(self.accounts.row(None, closed=True))
        self.link.supervision.tell("step", step)
        self.world.barrier()
        self._stop_watching()

    def _stop_watching(self) -> None:
        self._tracer.close()
        self.heartbeat.beat("start")
        self._in_loop = self.link.heartbeat.is_watched = False

    def abandon(self) -> None:
        """After `break` or an exception, which a loop cannot tell apart. Nothing is saved."""
        self._is_abandoned = self._in_loop
        if self._in_loop:
            self._stop_watching()

    def _exit(self) -> NoReturn:
        """Ends the script after a signal or `pitstop stop`. What follows its loop must not run."""
        assert self._checkpointer
        if not self._checkpointer.flags.asked_to_stop:
            self.reporter.event("interrupted", step=self.progress.step)
        self._close()
        self.link.supervision.tell("interrupted", None)
        raise SystemExit(EXIT_INTERRUPTED)

    def _close(self) -> None:
        atexit.unregister(self._close)
        self.heartbeat.pass_counter.forget()
        if self.link.has_failed:
            return
        if self._has_passed_a_loop:  # It may have entered none.
            self.link.supervision.tell("step", self.progress.step)
        if self._checkpointer and (self._in_loop or self._is_abandoned):
            self.reporter.say(
                f"warning: the script has left its loop after step {self.progress.step}, and is "
                f"saved up to step {self._checkpointer.settled_step()}; to end early with a save, "
                "use run.stop()"
            )
        if self.reporter.exit_code != EXIT_INTERRUPTED:
            self.reporter.exit_code = 0
        self.reporter.close(patient=True)
        self._stack.close()


def _join(link: Link, attached: list[Attached]) -> World:
    """This rank among the script's, with a group of our own for small messages."""
    rank, size, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if size > 1 and not (dist.is_initialized() and dist.get_world_size() == size):
        raise InputError(
            f"pitstop exec has started {size} ranks, and the script has no process group of them; "
            "call init_process_group before attach, or set launch.nproc=1"
        )
    found = (parameter.device for one in attached for parameter in one.parameters)
    device = next((one for one in found if one.type == "cuda"), torch.device("cpu"))
    if device.type == "cpu" and torch.cuda.is_initialized():  # The weights may be offloaded.
        device = torch.device("cuda", torch.cuda.current_device())
    if uuid := devices.gpu_uuid(device):
        link.supervision.tell("gpu", uuid)
    if device.type == "cpu" and size > 1:
        cpu.stop_preempting()
    control = control_group() if size > 1 else None
    return World(rank, size, local_rank, local_size, device, control, link.secret)
