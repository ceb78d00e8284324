"""Gives an adapter a base with the run's settings, whose weights are links to the real base.

peft and `pipeline` take the classes, the stop tokens and all other settings from the base alone.
"""

import shutil
from pathlib import Path

import torch

from trainer.checkpoint.export.hf_files import Description
from trainer.models.hf import weights

FOLDER = "pitstop_base"
_OPENING = "Pitstop has trained these LoRA adapters for"


def write(description: Description, adapter: Path) -> Path:
    """Makes that folder inside the folder `adapter`, and returns it."""
    folder = adapter / FOLDER
    if folder.exists():  # Nothing may be written through the links of an earlier export.
        shutil.rmtree(folder)
    folder.mkdir()
    description.write(folder)
    files = weights.weight_files(description.config)
    model = description.empty_model()
    head = {name: model.get_parameter(name).shape for name in weights.head_names(model)}
    for file in files:
        shapes = weights.shapes_in(file)
        if resized := [name for name in head if shapes.get(name, head[name]) != head[name]]:
            _copy_with(file, {name: torch.zeros(head[name]) for name in resized}, folder)
        else:
            (folder / file.name).symlink_to(file.resolve())
    for index in files[0].parent.glob(f"*{files[0].suffix}.index.json"):
        shutil.copyfile(index, folder / index.name)
    card = adapter / "README.md"
    if not card.exists() or card.read_bytes().startswith(_OPENING.encode()):  # Else the user's.
        card.write_text(_card(description), encoding="utf-8")
    return folder.absolute()


def _copy_with(file: Path, changes: dict[str, torch.Tensor], folder: Path) -> None:
    """Replaces a head for other classes, on which `from_pretrained` would fail."""
    from safetensors.torch import save_file

    tensors = dict(weights.tensors_in(file)) | changes
    if file.suffix == ".safetensors":
        save_file(tensors, folder / file.name, {"format": "pt"})
    else:
        torch.save(tensors, folder / file.name)


def _card(description: Description) -> str:
    """A model card, since `adapter_config.json` no longer names the real base."""
    text = (
        f"{_OPENING} `{description.config.path}`. They need the settings in "
        f"`{FOLDER}/`,\nwhose weights are links to that model's files.\n"
    )
    if description.auto_class.endswith("Classification"):
        names = description.settings.id2label
        text += "\nThe classes are:\n\n" + "".join(f"- {n}: {names[n]}\n" for n in sorted(names))
    return text
