"""Exports a checkpoint: as one safetensors file, or as a folder that `transformers` loads."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from trainer.checkpoint import writing
from trainer.checkpoint.export import hf_files, kept, linked_base, lora
from trainer.checkpoint.export.weights import (
    count_tensors,
    tensors_of,
    write_in_parts,
    write_safetensors,
)
from trainer.checkpoint.format import DCP_METADATA, Manifest
from trainer.checkpoint.locate import Step, locate
from trainer.checkpoint.reading import Checkpoint
from trainer.config.overrides import parse
from trainer.config.schema.model import HFModelConfig
from trainer.config.tree import Tree, section_from
from trainer.data import hub
from trainer.distributed.devices import DTYPES
from trainer.run.directory import RunDir
from trainer.utils.errors import FatalError, InputError, either
from trainer.utils.files import require_writable

_PLACES = ["model.path", "model.revision", "data.tokenizer"]


class Exported(NamedTuple):
    """What an export has written. The fields are those of `pitstop export --json`."""

    path: str
    step: int
    tensors: int


def export_checkpoint(
    place: str,
    step: Step,
    output: Path | None,
    dtype: str,
    adapter: bool = False,
    overrides: Sequence[str] = (),
) -> Exported:
    """Exports from `place`, a run or a folder of checkpoints, into a file or a folder."""
    store, step = locate(place, step)
    checkpoint = store.open(step).averaged()
    run = _run_of(place, checkpoint.manifest)
    tree = _with_places(checkpoint.manifest, run, overrides)
    is_hf = tree["model"].get("name") == "hf" and "_target_" not in tree["model"]
    hf_config = section_from("model", tree["model"]) if is_hf else None
    commits = run.hub_commits() if run else {}
    hub.pin(commits)
    if adapter:
        lora.require_separable(checkpoint, hf_config)
    home = RunDir(place if RunDir(place).exists() else "")
    usual = home.adapter_export if adapter else home.hf_export if hf_config else home.path
    output = (output or usual).expanduser()
    if whole_folder := output.suffix != ".safetensors":
        output /= lora.WEIGHTS if adapter else "model.safetensors"
    _require_free(output, hf_config)
    try:
        if hf_config:
            with kept.in_use(run, checkpoint.manifest, tree):
                if adapter:
                    lora.write_adapter(checkpoint, hf_config, output, DTYPES[dtype], whole_folder)
                else:
                    output = _write_model(
                        checkpoint, hf_config, output, DTYPES[dtype], whole_folder
                    )
        else:
            output.parent.mkdir(parents=True, exist_ok=True)
            write_safetensors(tensors_of(checkpoint, DTYPES[dtype]), output, checkpoint)
    except OSError as error:
        raise FatalError(f"cannot export to {output}: {error.strerror or error}") from None
    return Exported(str(output), checkpoint.progress.step, count_tensors(output))


def _run_of(place: str, manifest: Manifest) -> RunDir | None:
    """The run that `place` is, or that has these checkpoints in their usual place."""
    if (run := RunDir(place)).exists():
        return run
    around = map(RunDir, Path(place).expanduser().absolute().parents[:2])
    return next((run for run in around if run.id() == manifest.run_id), None)


def _with_places(manifest: Manifest, run: RunDir | None, overrides: Sequence[str]) -> Tree:
    """The checkpoint's config, with the latest places of the model and the tokenizer."""
    # A script has neither section.
    tree: Tree = {"model": {}, "data": {}} | copy.deepcopy(manifest.config)
    latest = run.config() if run else tree
    for section, key in (place.split(".") for place in _PLACES):
        if key in latest.get(section, ()):
            tree[section][key] = latest[section][key]
    for override in map(parse, overrides):
        if override.key not in _PLACES:
            raise InputError(f"export cannot change {override.key}; it takes {either(_PLACES)}")
        override.apply(tree)
    return tree


def _require_free(output: Path, config: HFModelConfig | None) -> None:
    written = {output.parent.resolve(), (output.parent / linked_base.FOLDER).resolve()}
    if config and Path(config.path).expanduser().resolve() in written:
        raise InputError(f"{output.parent} holds the model that the run began from; name another")
    require_writable("--output", output.parent)
    if output.is_dir():
        raise InputError(f"--output={output} is a folder; name a file, or another folder")


def _write_model(
    checkpoint: Checkpoint, config: HFModelConfig, path: Path, dtype: torch.dtype, whole: bool
) -> Path:
    """Writes the weights with any adapters merged, and if `whole` the files around them."""
    weights = lora.with_base(checkpoint, config)
    description = hf_files.Description(config, checkpoint.manifest)
    adapters = lora.factors(checkpoint, description) if config.lora_rank else None
    path.parent.mkdir(parents=True, exist_ok=True)
    model = description.empty_model()
    # What does not train, such as a router's bias, would not outlast rounding as weights do.
    state = model.state_dict(keep_vars=True).items()
    fixed = [name for name, tensor in state if tensor.ndim < 2 and not tensor.requires_grad]
    tensors = tensors_of(
        weights, dtype, adapters, [*fixed, *(model._keep_in_fp32_modules_strict or ())]
    )
    if not whole:
        write_safetensors(tensors, path, checkpoint)
        return path
    written = write_in_parts(hf_files.as_saved(model, tensors), path, checkpoint)
    hf_files.finish(description, model, path.parent, dtype)
    return written


def add_dcp_metadata(place: str, step: Step) -> Exported:
    """Gives a checkpoint the file by which stock DCP reads it, if it was too large to get one."""
    store, step = locate(place, step)
    checkpoint = store.open(step)
    if DCP_METADATA not in checkpoint.manifest.checksums:
        tables = {rank: checkpoint.table(rank) for rank in checkpoint.files}
        content = writing.dcp_metadata(checkpoint.catalog, checkpoint.files, tables)
        store.storage.put(f"{checkpoint.folder.name}/{DCP_METADATA}", content)
    return Exported(checkpoint.name, checkpoint.progress.step, len(checkpoint.tensors))
