"""Attaches a `Trainer` of transformers, or one of TRL's.

The state is kept in `on_step_begin`, when the step before has been logged and evaluated. A resumed
epoch takes the Trainer's own way past the batches that it has trained on.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from trainer.scripts.link import Link
from trainer.scripts.replay import Replay
from trainer.scripts.rows import loggable
from trainer.scripts.session import Session
from trainer.utils.errors import InputError

# Those of `TrainerState` that training changes, and the sums that the Trainer and TRL's keep.
_STATE_FIELDS = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_SUMS = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"),
    *("current_flos", "_total_train_tokens"),
)
_OVERRIDDEN = ("_run_epoch", "_load_rng_state", "get_resumed_dataloader")


def attach(trainer: Any, link: Link, open_session: Callable[[dict[str, Any]], Session]) -> None:
    """Hooks into `trainer`, which calls `open_session` with its objects as training begins."""
    _refuse_what_cannot_be_restored(trainer)
    _Hooks(trainer, link, open_session)


def _refuse_what_cannot_be_restored(trainer: Any) -> None:
    args = trainer.args
    plugin = getattr(trainer.accelerator.state, "fsdp_plugin", None)
    refusals = {
        "a Trainer of this version; upgrade transformers": not all(
            hasattr(trainer, name) for name in _OVERRIDDEN
        ),
        "deepspeed; use DDP or FSDP2": trainer.is_deepspeed_enabled,
        "FSDP1; set the version in fsdp_config to 2": plugin and plugin.fsdp_version != 2,
        "auto_find_batch_size; set the batch size": args.auto_find_batch_size,
        "dataloader_persistent_workers; leave it out": args.dataloader_persistent_workers,
        "enable_jit_checkpoint; a signal saves without it": getattr(
            args, "enable_jit_checkpoint", False
        ),
        f"{type(trainer).__name__}, which keeps generated samples from step to step": hasattr(
            trainer, "_buffered_inputs"
        ),
    }
    for setting in (setting for setting, applies in refusals.items() if applies):
        raise InputError(f"attach cannot restore {setting}")


class _Position:
    """Where the Trainer is, and what it and its callbacks have added up."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        # The epoch, and how many of its steps have been taken.
        self.epoch = 0
        self.steps = 0

    def state_dict(self) -> dict[str, Any]:
        trainer = self.trainer
        metrics = getattr(trainer, "_metrics", {})
        return {
            "position": [self.epoch, self.steps],
            "state": {name: getattr(trainer.state, name) for name in _STATE_FIELDS},
            # It is long, and differs between the ranks only in its timings.
            "history": trainer.state.log_history if trainer.is_world_process_zero() else [],
            "sums": {name: getattr(trainer, name) for name in _SUMS if hasattr(trainer, name)},
            "metrics": {mode: dict(lists) for mode, lists in metrics.items()},
            "callbacks": {
                name: one.state_dict() if hasattr(one, "state_dict") else one.state()["attributes"]
                for name, one in self._stateful_callbacks().items()
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        self.epoch, self.steps = state["position"]
        vars(trainer.state).update(state["state"], log_history=state["history"])
        vars(trainer).update(copy.deepcopy(state["sums"]))
        for mode, lists in state["metrics"].items():
            trainer._metrics[mode].update(lists)
        for name, one in self._stateful_callbacks().items():
            if name in state["callbacks"]:
                getattr(one, "load_state_dict", vars(one).update)(state["callbacks"][name])

    def _stateful_callbacks(self) -> dict[str, Any]:
        from transformers.trainer_callback import ExportableState

        found: dict[str, Any] = {}
        for one in self.trainer.callback_handler.callbacks:
            if isinstance(one, ExportableState) or hasattr(one, "state_dict"):
                name = type(one).__name__
                found[f"{name}{len(found)}" if name in found else name] = one
        return found


class _Hooks:
    """Our callback, and the methods of the Trainer that a resume has to change."""

    session: Session

    def __init__(
        self, trainer: Any, link: Link, open_session: Callable[[dict[str, Any]], Session]
    ) -> None:
        from transformers import TrainerCallback

        self.trainer = trainer
        self.link = link
        self.open_session = open_session
        self.position = _Position(trainer)
        self.is_resuming = False
        self.is_over = False
        self.callback = type("PitstopCallback", (TrainerCallback,), {})()
        vars(self.callback).update({n: getattr(self, n) for n in dir(self) if n.startswith("on_")})
        for name in ("train", "_run_epoch"):
            own = getattr(self, name)
            setattr(trainer, name, functools.partial(own, getattr(trainer, name)))
        handler = trainer.callback_handler
        handler.on_epoch_begin = functools.partial(self._begin_epoch, handler.on_epoch_begin)

    def train(
        self, train: Any, resume_from_checkpoint: Any = None, *more: Any, **named: Any
    ) -> Any:
        """A checkpoint of the Trainer's own counts only while the run has no state."""
        self.trainer.add_callback(self.callback)  # Last, so that it sees what the others have done.
        # It may be later than our state, or half written.
        if self.link.has_state:
            resume_from_checkpoint = None
        return train(resume_from_checkpoint, *more, **named)

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        trainer = self.trainer
        loader = given["train_dataloader"]
        # This kind loads every rank's batches on rank 0, and joins them.
        dispatches = type(loader).__name__ == "DataLoaderDispatcher"
        kept = (2 * args.gradient_accumulation_steps + 2) * (args.world_size if dispatches else 1)
        self.replay = Replay(args.device, kept, may_skip=not dispatches)
        self.replay.wrap(getattr(loader, "base_dataloader", loader))
        objects = {
            "model": trainer.model,
            "optimizer": getattr(trainer.optimizer, "optimizer", trainer.optimizer),
            "scheduler": trainer.lr_scheduler,
            "scaler": trainer.accelerator.scaler,
            "ref_model": trainer.ref_model if getattr(args, "sync_ref_model", False) else None,
            "position": self.position,
            "loader": self.replay,
        }
        self.session = session = self.open_session(
            {k: v for k, v in objects.items() if v is not None}
        )
        self.is_resuming = session.state.loaded_data is not None
        session.progress.step = state.global_step
        data = {
            "the batch size": args.train_batch_size,
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "the loader's length": len(loader) if _has_length(loader) else None,
        }
        batch = trainer.get_total_train_batch_size(args)
        session.enter(None, batch, data, "the Trainer's batches depend on the number of ranks")
        if not self.is_resuming:
            session.check_samples(self.replay.require_repeatable)
        session.announce(state.max_steps)
        if self.is_resuming:
            state.log_history = session.world.broadcast_object(state.log_history)
            args.eval_on_start = args.ignore_data_skip = False
            self.is_over = state.global_step >= state.max_steps or bool(session.progress.stopped_at)

    def _begin_epoch(self, begin: Any, args: Any, state: Any, control: Any) -> Any:
        """While resuming, `_run_epoch` tells the callbacks, once it is at the right epoch."""
        self._begin = begin
        return control if self.is_resuming else begin(args, state, control)

    def _run_epoch(self, run_epoch: Any, **given: Any) -> None:
        trainer = self.trainer
        position = self.position
        epoch = given["epoch"]
        if self.is_over:
            trainer.control.should_training_stop = True
        elif self.is_resuming and epoch < position.epoch:
            return
        else:
            if self.is_resuming:
                given |= self._resume(epoch)
            else:
                resumes = given["resume_from_checkpoint"] and epoch == given["epochs_trained"]
                skipped = given["steps_trained_in_current_epoch"] if resumes else 0
                position.epoch = epoch
                position.steps = skipped // trainer.args.gradient_accumulation_steps
            self._epoch_began_at = trainer.state.global_step - position.steps
            run_epoch(**given)
        if trainer.control.should_training_stop or epoch + 1 == trainer.state.num_train_epochs:
            self._finish(given["num_update_steps_per_epoch"], given["train_dataloader"])

    def _resume(self, epoch: int) -> dict[str, Any]:
        """Returns the arguments with which the Trainer skips what it has trained on."""
        trainer = self.trainer
        trainer.control = self._begin(trainer.args, trainer.state, trainer.control)
        history = trainer.state.log_history
        self.session.state.apply()
        trainer.state.log_history = history
        self.replay.resume_at = 0
        trainer._load_rng_state = lambda _: None
        trainer.get_resumed_dataloader = self._skipping
        return {
            "resume_from_checkpoint": "pitstop",
            "epochs_trained": epoch,
            "steps_trained_in_current_epoch": (
                self.position.steps * trainer.args.gradient_accumulation_steps
            ),
        }

    def _skipping(self, loader: Any, batches: int) -> Any:
        """The Trainer would make a new loader, which has not recorded the epoch."""
        loader.skip_batches = batches
        return loader

    def _finish(self, steps_per_epoch: int, loader: Any) -> None:
        state = self.trainer.state
        session = self.session
        if not self.is_over:
            steps = state.global_step - self._epoch_began_at
            if not _has_length(loader):  # The Trainer takes `max_steps` for an epoch's length.
                steps_per_epoch = max(1, steps + (not loader.end_of_dataloader))
            self.position.epoch += steps // steps_per_epoch
            self.position.steps = steps % steps_per_epoch
            self.replay.close(in_epoch=bool(self.position.steps))
        if state.global_step < state.max_steps:
            session.stop()
        session.finish(state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        session = self.session
        if self.is_resuming:
            self.is_resuming = False
            given["train_dataloader"].skip_batches = 0
            session.check_samples(self.replay.require_same_batch)
        elif state.global_step > session.progress.step:
            session.after_step(state.global_step)
        self.position.steps = state.global_step - self._epoch_began_at
        session.before_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if control.should_save:
            self.link.heartbeat.beat("save")

    on_epoch_end = on_step_end

    def on_substep_end(self, *_: Any, **__: Any) -> None:
        self.link.heartbeat.pass_counter.mark()

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self.link.heartbeat.beat("eval")

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.link.heartbeat.beat("save")  # One may follow.

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **_: Any) -> None:
        renamed = {_our_name(name): value for name, value in logs.items()}
        self.session.log(loggable(renamed), always=True)


def _our_name(name: str) -> str:
    if name.startswith("eval_"):
        return f"val_{name.removeprefix('eval_')}"
    return "lr" if name == "learning_rate" else name


def _has_length(loader: Any) -> bool:
    from transformers.trainer_utils import has_length

    return has_length(loader)
