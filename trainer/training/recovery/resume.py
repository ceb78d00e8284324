"""The state that an attempt starts from: a replica or snapshot, a checkpoint, or none."""

from typing import Any

from trainer.checkpoint import compatibility
from trainer.checkpoint.format import BASE, Progress
from trainer.checkpoint.locate import locate
from trainer.checkpoint.reading import Checkpoint
from trainer.checkpoint.saved import SavedState
from trainer.checkpoint.store import CheckpointStore
from trainer.config.schema import Config
from trainer.data import History
from trainer.distributed.world import World
from trainer.optim.checks import require_same_state
from trainer.run.directory import RunDir
from trainer.run.records import has_evaluation
from trainer.telemetry.reporter import Reporter
from trainer.training.recovery import fork
from trainer.training.recovery.newest import NewestState
from trainer.training.setup.components import Components
from trainer.training.setup.train_state import TrainState
from trainer.training.supervision import Supervision
from trainer.utils.errors import using_storage


class ResumePoint(NewestState):
    """Finds the run's newest state, or else that of `train.fork_from` or `init_from`.

    All ranks use it together. It writes nothing.
    """

    def __init__(
        self,
        config: Config,
        run: RunDir,
        store: CheckpointStore,
        supervision: Supervision,
        world: World,
    ) -> None:
        on_host = world.device.type != "cuda" or getattr(config.strategy, "offload", False)
        super().__init__(config.checkpoint, run, store, supervision, world, on_host)
        self.config = config
        # On rank 0: the id and the launches that a new run directory takes from its checkpoints.
        self.inherited: tuple[str, list[str]] | None = None
        self._init_from: Checkpoint | None = None
        self._fork_from: Checkpoint | None = None
        # For a fork, as `Progress.parent` has it.
        self.parent: dict[str, Any] | None = None
        self.notes: list[str] = []
        self.history = History()
        # Whether the model is one that has been trained under this same config.
        self.continues = False
        if self.snapshot:
            self._continue(self.snapshot.progress, self.snapshot.note.labels)
            return
        if checkpoint := self.finder.newest():
            self._continue(checkpoint.progress, checkpoint.manifest.data.labels)
            if config.checkpoint.dir and world.rank == 0:
                self.inherited = store.inheritance(run)
            compatibility.check_config(checkpoint.manifest, self.config)
            fork.refuse_a_late_fork(checkpoint.manifest, config)
            return
        with world.sync_errors(), using_storage(run.path):
            source = locate(config.train.init_from) if config.train.init_from else None
        if source:
            source_store, source_step = source
            self._init_from = source_store.open(source_step, world)
            self.history = History(labels=self._init_from.manifest.data.labels)
            self.config = compatibility.with_choices(config, _shape_only(self._init_from.progress))
        if config.train.fork_from:
            self._fork_from = fork.open_parent(config, run, world)
            manifest = self._fork_from.manifest
            self._continue(manifest.progress, manifest.data.labels)
            self.parent = fork.describe_parent(manifest)
            compatibility.check_config(manifest, self.config, fork=True)

    def _continue(self, progress: Progress, labels: list[str] | None) -> None:
        """Has the run keep what it began with: its parent, its classes and its model."""
        self.continues = True
        self.parent = progress.parent
        self.history = History(labels)
        self.config = compatibility.with_choices(self.config, progress)

    @property
    def saved(self) -> SavedState | None:
        """The state that will be loaded, if there is one."""
        return self.snapshot or self.finder.newest() or self._fork_from or self._init_from

    def require_base_files(self) -> None:
        """Says why, if the state needs a pretrained model that has gone."""
        saved = self.saved
        if saved and BASE in saved.values:
            with self.world.sync_errors():
                compatibility.require_base_files(saved, self.config.model)

    def check(self, components: Components) -> None:
        """Refuses data, a model or an optimizer that does not fit the state to be loaded."""
        info = components.data.info
        if snapshot := self.snapshot:
            with self.world.sync_errors():  # So that all ranks can save before they give up.
                compatibility.check_samples(snapshot.progress.step, snapshot.note.fingerprint, info)
            snapshot.match_base(components.model)
        elif checkpoint := self.finder.newest():
            self.notes = compatibility.check_saved_samples(checkpoint.manifest, info)
            checkpoint.check_fits(components.model)
            require_same_state(checkpoint.manifest.config, self.config, components.model)
        elif self._fork_from:
            self.notes = fork.check(self._fork_from, self.config, components)
        elif self._init_from:
            compatibility.check_vocabulary(self._init_from.manifest, info)
            self._init_from.check_fits(components.model)
            self.notes = compatibility.repeated_batches(self._init_from.manifest, self.config, info)

    def load(self, state: TrainState) -> None:
        """Loads what was found into `state`."""
        if stream := state.stream:
            stream.cursor.beat = self.supervision.heartbeat.beat_in_callback
        if self._init_from:
            state.strategy.load(self._init_from.weights_only())
            state.progress.choices = _shape_only(self._init_from.progress).choices
        elif self._fork_from:
            fork.load(self._fork_from, state)
        else:
            self.load_own(state)
        if self.source == "start" and not self._fork_from:
            state.open_stream()

    def announce_stream(self, state: TrainState, reporter: Reporter) -> None:
        """Says what a resume costs, and tells the supervisor which numbers of ranks suit the data.

        The run directory has to exist, since that is where later launches look for those.
        """
        if not (stream := state.stream):
            return
        world = state.world
        launch = self.config.launch
        if obstacle := stream.cursor.obstacle:
            reporter.say(f"a resume has to read the data set again, since {obstacle}")
        every_size = list(range(1, launch.nodes * world.local_size + 1))
        self.supervision.tell("sizes", [world.size] if stream.fixed_by else every_size)
        if stream.fixed_by and launch.fewest_nodes < launch.nodes:
            reporter.say(f"the run keeps its {world.size} rank(s), since {stream.fixed_by}")

    @property
    def is_new_fork(self) -> bool:
        """Whether the state comes from another run's checkpoint."""
        return self._fork_from is not None

    @property
    def was_evaluated(self) -> bool:
        """Whether the state was saved after an evaluation of its step, if that had one."""
        checkpoint = None if self.snapshot else self._fork_from or self.finder.newest()
        return not checkpoint or has_evaluation(checkpoint.manifest.scores)


def _shape_only(progress: Progress) -> Progress:
    """A new run's progress, with those of a run's choices that decide which weights it has."""
    model = {k: v for k, v in progress.choices.get("model", {}).items() if k != "dropout_keys"}
    return Progress(choices={"model": model} if model else {})
