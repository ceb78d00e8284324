"""The keys of the section `data` that keep an earlier release's samples as they were."""

from typing import Any

from trainer.config.schema.data import PixelsConfig

_Json = dict[str, Any]
_VAL = "val|valid|validation|eval|dev"
_SPLITS = {"train": "train", "val": _VAL, "test": "test"}
_AS_WORDS = {split: f"(?<![a-z])({words})(?![a-z])" for split, words in _SPLITS.items()}
_AS_NAMES = {split: f"^({words})$" for split, words in _SPLITS.items()}
_FILES = {"split_names": _AS_WORDS}
_RECORDS = {"val_from": "end", "ignore_class_names": True}
_PIXELS = {"val_from": "stride", "ignore_processor": True, "background": "none"}
_OBJECTS = _RECORDS | {"split_names": _AS_NAMES}
_BY_FORMAT: dict[str, _Json] = {
    "text": {"val_from": "end", "split_names": {"train": "."}},
    "tokens": _FILES,
    "jsonl": _FILES | {"val_from": "end"},
    "parquet": _FILES | _RECORDS,
    "hf": _OBJECTS | {"infer_types": True},
    "images": _PIXELS | {"split_names": _AS_NAMES},
    "webdataset": _PIXELS | _FILES,
    "torchvision": _PIXELS | {"ignore_class_names": True},
}


def choices(manifest: _Json) -> _Json:
    """Those that follow from the fields of a manifest."""
    data = manifest["config"]["data"]
    if "_target_" in data:
        # Only the records of a `datasets` object give a user's data a tokenizer or padding.
        info = manifest["data"]
        has_records = info.get("tokenizer") or info.get("pad_token") is not None
        return {"_target_": data["_target_"]} | _OBJECTS if has_records else {}
    if data.get("name") == "mixture":
        return {"sources": {str(label): _of_source(one) for label, one in data["sources"].items()}}
    # These were written out with their defaults, which are null now.
    normalisation = {key: data[key] for key in ("mean", "std") if key in data}
    return _BY_FORMAT[data.get("name", "text")] | normalisation


def _of_source(source: _Json) -> _Json:
    if "_target_" in source:
        return {}
    name = source.get("name", "text")
    # Each folder of images numbered its own classes.
    return _BY_FORMAT[name] | ({"ignore_class_names": True} if name == "images" else {})


def facts(manifest: _Json) -> _Json:
    """The fields of `DataInfo` that a manifest lacks, and that follow from its config."""
    config = manifest["config"]
    data = config["data"]
    if config["model"].get("name") != "hf" or "mean" not in data or "_target_" in data:
        return {}
    pixels = PixelsConfig(mean=data["mean"], std=data["std"])
    return {"pixels": pixels.as_processor(data["image_size"], manifest["data"]["shape"][0])}
