"""Any torchvision classifier, with torchvision's own initialisation and parameter names."""

from torch import Tensor, nn
from torchvision import models

from trainer.config.schema.model import TorchvisionModelConfig
from trainer.data import DataInfo
from trainer.models import output_size
from trainer.models.spec import ModelSpec, declare
from trainer.utils.errors import InputError, suggest


def build(config: TorchvisionModelConfig, info: DataInfo) -> nn.Module:
    """Builds the classifier for the data's classes. Greyscale inputs are expanded to RGB."""
    names = models.list_models(module=models)
    if config.arch not in names:
        raise InputError(f"model.arch={config.arch} is not known; {suggest(config.arch, names)}")
    arguments = {"num_classes": output_size("model.classes", config.classes, info.classes)}
    if config.arch in ("googlenet", "inception_v3"):
        arguments |= {"aux_logits": False, "init_weights": True}
    if config.arch.startswith("vit_") and info.shape:
        arguments["image_size"] = info.shape[-1]
    try:
        model = models.get_model(config.arch, **arguments | config.options)
    except (TypeError, ValueError, KeyError, AssertionError) as error:
        raise InputError(f"cannot build model.arch={config.arch}: {error}") from None
    if info.shape and info.shape[0] == 1:
        model.register_forward_pre_hook(_grey_to_colour)
    declare(model, ModelSpec())
    return model


def _grey_to_colour(model: nn.Module, inputs: tuple[Tensor]) -> tuple[Tensor]:
    return (inputs[0].expand(-1, 3, -1, -1),)
