"""The typed schema of the config, and the checks that span several sections."""

from dataclasses import dataclass

from trainer.config.schema.custom import Custom
from trainer.config.schema.data import (
    DataConfig,
    DocumentsConfig,
    MixtureConfig,
    PixelsConfig,
    SequenceConfig,
)
from trainer.config.schema.hardware import HardwareConfig
from trainer.config.schema.model import (
    CNNConfig,
    DecoderConfig,
    HFModelConfig,
    ModelConfig,
    TorchvisionModelConfig,
)
from trainer.config.schema.named import CallbacksConfig, ParamGroupsConfig
from trainer.config.schema.placement import PlacementConfig
from trainer.config.schema.strategy import StrategyConfig
from trainer.config.schema.training import (
    CheckpointConfig,
    CrossEntropyConfig,
    EvalConfig,
    HealthConfig,
    LoaderConfig,
    LogConfig,
    OptimizerConfig,
    ScheduleConfig,
    TrainConfig,
    WandbConfig,
)
from trainer.utils.errors import InputError, suggest


@dataclass
class CommandConfig(PlacementConfig):
    """The whole config of `pitstop exec`. Its own sections apply to a script that attaches."""

    log: LogConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig


@dataclass
class Config(PlacementConfig):
    """The whole config of a training run, with one field per section."""

    model: ModelConfig
    data: DataConfig
    task: CrossEntropyConfig | Custom
    strategy: StrategyConfig
    optimizer: OptimizerConfig
    param_groups: ParamGroupsConfig
    schedule: ScheduleConfig | Custom
    train: TrainConfig
    callbacks: CallbacksConfig
    loader: LoaderConfig
    eval: EvalConfig
    log: LogConfig
    checkpoint: CheckpointConfig
    wandb: WandbConfig
    health: HealthConfig
    cluster: HardwareConfig

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_evaluation()
        self._check_stage_weights()
        if not self.train.epochs:  # Otherwise the data has to tell the steps first.
            self.check_steps()
        model = self.model
        data = self.data
        if isinstance(model, HFModelConfig) and not model.path:
            raise InputError("model.path is not set; name a Hugging Face model or its folder")
        if isinstance(data, DocumentsConfig) and not data.tokenizer:
            data.tokenizer = model.path if isinstance(model, HFModelConfig) else "byte"
        self.check_source(data)

    def check_steps(self) -> None:
        """Refuses steps that lie past the end of the run."""
        train = self.train
        end = f"train.steps={train.steps}"
        if train.epochs:
            end = f"step {train.steps}, where train.epochs={train.epochs:g} ends"
        if train.stop_at and train.stop_at > train.steps:
            raise InputError(f"train.stop_at={train.stop_at} is past {end}")
        if (last := train.by_stage.all[-1].first_step) > train.steps:
            raise InputError(f"train.stages has a stage at step {last}, which is past {end}")
        if isinstance(schedule := self.schedule, Custom) or not schedule.decay_steps:
            return
        if schedule.warmup + schedule.decay_steps > train.steps:
            raise InputError(
                f"schedule.warmup={schedule.warmup} and schedule.decay_steps="
                f"{schedule.decay_steps} together go past {end}"
            )

    def _check_evaluation(self) -> None:
        scored = self.checkpoint.best_metric.startswith("val_")
        needing = {
            "checkpoint.keep_best": self.checkpoint.keep_best and scored,
            "eval.patience": self.eval.patience,
            "eval.prompts": self.eval.prompts,
        }
        for key, used in needing.items():
            if used and not self.eval.every:
                raise InputError(f"{key} needs evaluation, and eval.every is 0")

    def _check_stage_weights(self) -> None:
        own = self.data.weights if isinstance(self.data, MixtureConfig) else {}
        for stage in self.train.by_stage.all:
            where = f"the stage at step {stage.first_step} of train.stages"
            if stage.weights and not own:
                raise InputError(f"{where} has weights, which need data=mixture")
            for label in stage.weights.keys() - own.keys():
                hint = suggest(label, own)
                raise InputError(f"{where} weighs {label}, which is not in data.sources; {hint}")
            if own and not any((own | stage.weights).values()):
                raise InputError(f"from step {stage.first_step} on, every source's weight is 0")
        for label, weight in own.items():
            stages = self.train.by_stage.all
            if weight == 0 and not any(stage.weights.get(label) for stage in stages):
                raise InputError(
                    f"in data.sources.{label}: weight=0 must be a number above 0, "
                    "unless one of train.stages gives the source a weight"
                )

    def check_source(self, data: DataConfig) -> None:
        """Refuses data that is incomplete or that the model cannot read.

        `data` is the whole section, or one source of a mixture.
        """
        model = self.model
        decoder = model if isinstance(model, DecoderConfig | HFModelConfig) else None
        is_vision_model = isinstance(model, CNNConfig | TorchvisionModelConfig)
        if (is_vision_model and isinstance(data, SequenceConfig)) or (
            isinstance(model, DecoderConfig) and isinstance(data, PixelsConfig)
        ):
            raise InputError(
                "the model cannot read this data: model=gpt and llama go with text or tokens, "
                "model=cnn and model=torchvision with data=images, webdataset or torchvision"
            )
        if not isinstance(data, Custom | MixtureConfig) and not data.path:
            raise InputError(
                "data.path is not set; add data.path=PATH, "
                "or try experiment=demo, which needs no data"
            )
        if not isinstance(data, SequenceConfig):
            return
        if not (type(context := self.context) is int and context > 0):
            raise InputError("data.context is not set; give the number of tokens in a sample")
        if decoder and context > decoder.context:
            raise InputError(f"data.context={context} exceeds model.context={decoder.context}")

    @property
    def context(self) -> int | None:
        """The number of tokens in a sample of text: the data's setting, else the model's."""
        model = self.model
        settings = model.arguments if isinstance(model, Custom) else vars(model)
        return getattr(self.data, "context", None) or settings.get("context")
