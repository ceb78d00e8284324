"""Attaches a `Trainer` of Lightning.

The state is kept in `on_train_batch_start` after each optimizer step, when validation and the
schedulers have had their turn. Lightning's own restart would lose the position in the data, so its
counters are set instead, and it goes on as if it had never stopped.
"""

import functools
import importlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from trainer.scripts.link import Link
from trainer.scripts.replay import Replay
from trainer.scripts.rows import loggable
from trainer.scripts.session import Session
from trainer.utils.errors import InputError

_STRATEGIES = ("SingleDeviceStrategy", "DDPStrategy")
# These change the optimizers, the loader or the model's structure as training goes.
_REFUSED_CALLBACKS = (
    *("BaseFinetuning", "BatchSizeFinder", "LearningRateFinder"),
    *("ModelPruning", "StochasticWeightAveraging"),
)
# The entries of Lightning's checkpoint that are attached by themselves, or that the script sets.
_LEFT_OUT = ("optimizer_states", "lr_schedulers", "loops")
_HYPERPARAMETERS = ("hyper_parameters", "hparams_type", "hparams_name")


def attach(trainer: Any, link: Link, open_session: Callable[[dict[str, Any]], Session]) -> None:
    """Hooks into `trainer`, which calls `open_session` with its objects as training begins."""
    if (strategy := type(trainer.strategy).__name__) not in _STRATEGIES:
        raise InputError(f"attach cannot restore Lightning's {strategy}; use strategy='ddp'")
    if trainer.reload_dataloaders_every_n_epochs > 1:
        raise InputError("attach cannot restore reload_dataloaders_every_n_epochs above 1")
    _refuse_callbacks(trainer)
    _Hooks(trainer, link, open_session)


def _refuse_callbacks(trainer: Any) -> None:
    for callback in trainer.callbacks:
        if any(kind.__name__ in _REFUSED_CALLBACKS for kind in type(callback).__mro__):
            raise InputError(f"attach cannot restore the callback {type(callback).__name__}")


class _Position:
    """Lightning's counters, all else that its own checkpoint holds, and the epoch's metrics."""

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.in_epoch = False
        # Lightning ends an epoch at `max_steps`. A stream's next one leaves out so many batches.
        self.skipped = 0
        # The epoch's sums of what the module logs, until it has logged each name again.
        self.sums: dict[str, list[Tensor]] = {}

    def state_dict(self) -> dict[str, Any]:
        trainer = self.trainer
        module = trainer.lightning_module
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        rest = {
            key: value
            for key, value in checkpoint.items()
            if key not in _LEFT_OUT and not key.endswith(_HYPERPARAMETERS)
        }
        if _addresses(rest["state_dict"]) == _addresses(module.state_dict()):
            del rest["state_dict"]  # A callback may have put an average there.
        results = trainer.fit_loop.epoch_loop._results.items()
        return {
            "in_epoch": self.in_epoch,
            "skipped": self.skipped,
            "loops": trainer.fit_loop.state_dict(),
            "checkpoint": rest,
            "latest": dict(trainer._logger_connector._callback_metrics),
            "sums": self.sums | {key: _sums(one) for key, one in results if _adds_up(one)},
            "metrics": {
                name: {key: getattr(one, key) for key in (*one._defaults, "_update_count")}
                for name, one in _metrics(module)
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        trainer = self.trainer
        module = trainer.lightning_module
        state = tree_map_only(Tensor, Tensor.clone, state)  # It is loaded twice.
        self.in_epoch = state["in_epoch"]
        self.skipped = state.get("skipped", 0)
        self.sums = state["sums"] if self.in_epoch else {}
        connector = trainer._checkpoint_connector
        checkpoint = {"state_dict": module.state_dict()} | state["checkpoint"]
        connector._loaded_checkpoint = checkpoint
        module.on_load_checkpoint(checkpoint)
        connector.restore_datamodule()
        connector.restore_callbacks()
        connector.restore_precision_plugin_state()
        connector._loaded_checkpoint = {}
        trainer.fit_loop.load_state_dict(state["loops"])
        for loop in _loops(trainer.fit_loop):
            loop.on_iteration_done()  # So that it does not take itself to be restarting.
        trainer._logger_connector._callback_metrics.update(state["latest"])
        for name, metric in _metrics(module):
            for key, value in state["metrics"].get(name, {}).items():
                setattr(metric, key, value)

    def add_sums(self) -> None:
        """Adds the sums from before the restart to those that the module has begun since."""
        results = self.trainer.fit_loop.epoch_loop._results
        for key in self.sums.keys() & results.keys():
            result = results[key]
            value, *count = (one.to(result.value.device) for one in self.sums.pop(key))
            meta = result.meta
            combine = {meta.is_max_reduction: torch.max, meta.is_min_reduction: torch.min}
            result.value = combine.get(True, torch.add)(result.value, value)
            if count:
                result.cumulated_batch_size = result.cumulated_batch_size + count[0]


class _Hooks:
    """Our callback, and the methods of Lightning's loops that a resume has to change."""

    session: Session

    def __init__(
        self, trainer: Any, link: Link, open_session: Callable[[dict[str, Any]], Session]
    ) -> None:
        self.trainer = trainer
        self.link = link
        self.open_session = open_session
        self.position = _Position(trainer)
        self.replay = Replay(trainer.strategy.root_device, kept=3)
        self.is_open = False
        self.is_resuming = False
        # Whether this process has begun an epoch, and whether a resumed batch awaits its check.
        self._has_begun = False
        self._is_unchecked = False
        self._loss: Any = None
        package = type(trainer.fit_loop).__module__.partition(".loops")[0]
        callback = type("PitstopCallback", (importlib.import_module(package).Callback,), {})()
        vars(callback).update({n: getattr(self, n) for n in dir(self) if n.startswith("on_")})
        trainer.callbacks.append(callback)
        fit = trainer.fit_loop
        for owner, name, own in (
            (trainer.strategy, "process_dataloader", self._process_loader),
            (trainer._logger_connector, "log_metrics", self._log),
            (fit, "on_run_start", self._begin_fit),
            (fit, "setup_data", self._set_up_data),
            (fit.epoch_loop, "on_run_start", self._begin_epoch),
            (fit, "on_run_end", self._end_fit),
        ):
            setattr(owner, name, functools.partial(own, getattr(owner, name)))
        self._setting_up = False

    def _set_up_data(self, set_up: Any) -> None:
        self._setting_up = True
        set_up()
        self._setting_up = False

    def _process_loader(self, process: Any, loader: Any) -> Any:
        loader = process(loader)
        if self._setting_up:
            self.replay.wrap(loader)
        return loader

    def _begin_fit(self, begin: Any) -> None:
        begin()
        trainer = self.trainer
        fit = trainer.fit_loop
        _refuse_callbacks(trainer)  # The module may have added some.
        loader, *others = fit._combined_loader.flattened
        if others or "IterDataFetcher" in type(fit._data_fetcher).__name__:
            raise InputError("attach cannot resume several training loaders, or dataloader_iter")
        self.link.take_signals()  # Lightning's own handler would end the script without a save.
        objects = {"model": trainer.lightning_module, "position": self.position}
        objects |= {f"optimizer{n}": one for n, one in enumerate(trainer.optimizers)}
        objects |= {
            f"scheduler{n}": c.scheduler for n, c in enumerate(trainer.lr_scheduler_configs)
        }
        self.session = session = self.open_session(objects | {"loader": self.replay})
        self.is_open = True
        session.progress.step = trainer.global_step
        self.is_resuming = session.state.loaded_data is not None and self.position.in_epoch
        if self.is_resuming:  # The epoch is about to be counted as begun once more.
            for tracker in (fit.epoch_progress.total, fit.epoch_progress.current):
                tracker.ready -= 1
                tracker.started -= 1
        trainer.should_stop = bool(session.progress.stopped_at)
        batch = (loader.batch_size or 0) * trainer.accumulate_grad_batches * trainer.world_size
        data = {"the batch size": loader.batch_size}
        if not trainer.reload_dataloaders_every_n_epochs and math.isfinite(fit.max_batches):
            data["the loader's length"] = fit.max_batches
        session.enter(None, batch, data, "Lightning's batches depend on the number of ranks")
        if not self.is_resuming:
            session.check_samples(self.replay.require_repeatable)
        steps = trainer.estimated_stepping_batches
        session.announce(steps if 0 <= steps < math.inf else None)
        if not self.is_resuming:
            session.state.restore_generators()

    def _begin_epoch(self, begin: Any, fetcher: Any) -> None:
        if self.is_resuming:
            self.session.state.apply()
            batches = self.trainer.fit_loop.epoch_loop.batch_progress
            batches.total.ready -= 1
            batches.current.ready -= 1
            batches.is_last_batch = False
            self._resume_loader(fetcher, batches.current.ready)
        elif self._has_begun:
            self.position.skipped = 0
        elif self.replay.is_stream and self.session.state.loaded_data is not None:
            self._resume_loader(fetcher, 0)
        self._has_begun = True
        begin(fetcher)

    def _resume_loader(self, fetcher: Any, batches: int) -> None:
        self.replay.resume_at = self.position.skipped + batches
        self._is_unchecked = self.is_resuming or bool(self.position.skipped)
        if not self.trainer.current_epoch:  # Its iterator is from before the state was loaded.
            iter(fetcher)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        session = self.session
        is_first = not self.position.in_epoch
        self.position.in_epoch = True
        if self._is_unchecked:
            self._is_unchecked = False
            session.check_samples(self.replay.require_same_batch)
        if self.is_resuming:
            self.is_resuming = False
        elif trainer.global_step > session.progress.step:
            self._log_loss()
            session.after_step(trainer.global_step)
        elif not is_first:
            self.link.heartbeat.pass_counter.mark()
            return
        session.before_step()

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        self.position.add_sums()
        if isinstance(outputs, dict) and isinstance(loss := outputs.get("loss"), Tensor):
            # Lightning has divided it by the number of batches in a step.
            self._loss = loss.detach().mean() + (0 if self._loss is None else self._loss)

    def _log_loss(self) -> None:
        if self._loss is not None:
            self.session.log({"loss": self._loss})
        self._loss = None

    def on_validation_batch_start(self, *_: Any, **__: Any) -> None:
        self.link.heartbeat.beat("eval")

    def on_validation_end(self, *_: Any) -> None:
        self.link.heartbeat.beat("save")  # One may follow.

    on_train_epoch_end = on_validation_end

    def _log(self, log: Any, metrics: dict[str, Any], step: int | None = None) -> None:
        if self.is_open:
            self.session.log(loggable(metrics), always=True)
        log(metrics, step)

    def _end_fit(self, end: Any) -> None:
        trainer = self.trainer
        session = self.session
        self.position.in_epoch = False
        if self.replay.is_stream and self._has_begun:
            loop = trainer.fit_loop.epoch_loop
            trained = self.position.skipped + loop.batch_progress.current.ready
            self.position.skipped = 0 if loop._num_ready_batches_reached() else trained
            self.replay.close(in_epoch=bool(self.position.skipped))
        if trainer.should_stop:
            session.stop()
        self._log_loss()
        session.finish(trainer.global_step)
        end()


def _loops(loop: Any) -> Iterator[Any]:
    yield loop
    for inner in vars(loop).values():
        if hasattr(inner, "on_iteration_done"):
            yield from _loops(inner)


def _metrics(module: Any) -> list[tuple[str, Any]]:
    """The module's torchmetrics, whose sums no `state_dict` has."""
    return [(name, one) for name, one in module.named_modules() if hasattr(one, "_update_count")]


def _adds_up(result: Any) -> bool:
    return result.is_tensor and result.meta.on_epoch and not result.has_reset


def _sums(result: Any) -> list[Tensor]:
    return [result.value, *([result.cumulated_batch_size] if result.meta.is_mean_reduction else [])]


def _addresses(state: dict[str, Any]) -> dict[str, int]:
    return {name: one.data_ptr() for name, one in state.items() if isinstance(one, Tensor)}
