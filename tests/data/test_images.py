"""An image reaches the model as a viewer shows it, prepared as the model's own processor does."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from testbed.corpora import load
from testbed.hf_models import make_tiny

from trainer.utils.errors import InputError

IMAGES = "AutoModelForImageClassification"
RAW = ("model=cnn", "data.mean=0", "data.std=1")
FORMATS = {
    "images": ["data=images"],
    "torchvision": ["data=torchvision", "data.dataset=ImageFolder"],
}
DRAWN = np.tri(6, 4, dtype=bool)


def prepared(root, image, *overrides, name="0.png", **saving):
    """The data, and the image as training and as validation get it."""
    for split in ("train", "test"):
        (root / "data" / split / "a").mkdir(parents=True, exist_ok=True)
        image.save(root / "data" / split / "a" / name, **saving)
    data = load(*overrides, f"data.path={root}/data")
    return data, *(one.batch(np.arange(1), 0, 0)[0][0] for one in (data.train, data.val))


def drawing(mode, level=0):
    """A triangle on a ground that is stored as nearly black, and the arguments to save it with."""
    if mode in ("RGBA", "LA"):
        return Image.fromarray(np.dstack([DRAWN * level, DRAWN * 255]).astype("u1")).convert(
            mode
        ), {}
    image = Image.fromarray((~DRAWN).astype("u2" if mode == "I;16" else "u1"))
    return image.convert(mode), {"transparency": (1, 1, 1) if mode == "RGB" else 1}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "L", "RGB", "I;16"])
def test_what_is_transparent_is_white(tmp_path, kind, mode):
    image, saving = drawing(mode)
    _, train, _ = prepared(tmp_path, image, *RAW, *FORMATS[kind], **saving)
    assert torch.equal(train, torch.tensor(~DRAWN).float().expand(3, -1, -1))


def test_a_white_drawing_needs_another_background(tmp_path):
    image, _ = drawing("RGBA", 255)
    with pytest.raises(InputError, match=r"0\.png: it has transparency.*data\.background"):
        prepared(tmp_path, image, *RAW, "data=images")
    _, train, _ = prepared(tmp_path, image, *RAW, "data=images", "data.background=blue")
    assert (train[0].bool().tolist(), train[2].min()) == (DRAWN.tolist(), 1)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_photo_is_upright_and_16_bits_keep_their_levels(tmp_path, kind):
    levels = np.arange(24, dtype="u2").reshape(4, 6) * 1000
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was turned clockwise.
    _, train, _ = prepared(tmp_path, Image.fromarray(levels), *RAW, *FORMATS[kind], exif=exif)
    np.testing.assert_allclose(train[0], np.rot90(levels, -1) / 65535, rtol=1e-6)


PHOTO = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 41, 3), dtype="u1"))
COLOURS = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.4, 0.5, 0.6]}
CROP = {"size": {"shortest_edge": 20}, "crop_size": {"height": 16, "width": 16}}
PROCESSORS = {
    "ViT": {"size": {"height": 16, "width": 16}, **COLOURS},
    "ConvNext": {"size": {"shortest_edge": 16}, **COLOURS},
    "Bit": CROP | COLOURS,
    "MobileViT": CROP,
}


def model(folder, processor=None, **options):
    make_tiny(folder / "model", "vit", IMAGES, image_size=16, patch_size=4, **options)
    if processor:
        made = getattr(transformers, f"{processor}ImageProcessor")(**PROCESSORS[processor])
        made.save_pretrained(folder / "model")
    return ("model=hf", f"model.path={folder}/model", "data=images")


def by_processor(folder, **changes):
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    return processor(PHOTO, return_tensors="pt", **changes)["pixel_values"][0]


@pytest.mark.parametrize("processor", PROCESSORS)
def test_a_models_own_processor_is_the_default(tmp_path, processor):
    _, train, val = prepared(tmp_path, PHOTO, *model(tmp_path, processor))
    torch.testing.assert_close((train, val), (by_processor(tmp_path / "model"),) * 2)


@pytest.mark.parametrize(
    "override",
    ["data.augment=true", "data.transforms=[{_target_: torchvision.transforms.v2.RandomInvert}]"],
)
def test_augmented_images_have_the_models_size_and_normalisation(tmp_path, override):
    grey = Image.new("RGB", (30, 41), (127, 127, 127))
    _, train, _ = prepared(tmp_path, grey, *model(tmp_path, "ViT"), override)
    expected = torch.tensor([0.4 / 0.4, 0.3 / 0.5, 0.2 / 0.6]).view(3, 1, 1).expand(3, 16, 16)
    torch.testing.assert_close(train, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize(
    ("processor", "overrides", "shape"),
    [
        ("ConvNext", ["data.image_size=8", "data.mean=0"], (8, 8)),
        ("MobileViT", ["model.options.image_size=8"], (8, 8)),
        ("ConvNext", ["data.ignore_processor=true"], (30, 41)),
        ("ViT", ["data.ignore_processor=true", "data.image_size=12", "data.std=2"], (12, 12)),
        (None, [], (16, 16)),
    ],
)
def test_the_recorded_settings_do_what_the_run_does(tmp_path, processor, overrides, shape):
    data, _, val = prepared(tmp_path, PHOTO, *model(tmp_path, processor), *overrides)
    assert val.shape[1:] == shape
    if "data.mean=0" in overrides:
        changes = {"size": {"shortest_edge": 8}, "image_mean": [0.0] * 3}
        torch.testing.assert_close(val, by_processor(tmp_path / "model", **changes))
    (tmp_path / "model/preprocessor_config.json").write_text(json.dumps(data.info.pixels))
    torch.testing.assert_close(val, by_processor(tmp_path / "model"))


def test_grey_arrays_get_the_models_three_channels(tmp_path, idx_folder):
    data = load(*model(tmp_path, "ViT"), "data=torchvision", f"data.path={idx_folder}")
    assert (data.info.shape, data.info.labels[1]) == ([3, 16, 16], "Trouser")


def test_a_timm_model_has_its_processor_in_its_config(tmp_path):
    settings = {"input_size": [3, 16, 16], "mean": [0.1, 0.2, 0.3], "crop_pct": 0.9}
    config = {"architecture": "resnet18", "num_classes": 2, "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    overrides = ("model=hf", f"model.path={tmp_path}", f"model.auto_class={IMAGES}", "data=images")
    _, _, val = prepared(tmp_path, PHOTO, *overrides)
    torch.testing.assert_close(val, by_processor(tmp_path))
    data, train, val = prepared(
        tmp_path, PHOTO, *overrides, "data.image_size=8", "data.augment=true"
    )
    (tmp_path / "config.json").write_text(json.dumps(config | data.info.pixels))
    torch.testing.assert_close(val, by_processor(tmp_path))
    assert train.shape == val.shape == (3, 8, 8)
