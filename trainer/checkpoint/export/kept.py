"""Keeps a model's settings and its tokenizer with the run, which then needs no other files."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from trainer.checkpoint.format import Manifest
from trainer.config.schema.model import HFModelConfig, ModelConfig
from trainer.config.tree import Tree
from trainer.data import DataInfo, hub
from trainer.run.directory import RunDir
from trainer.utils.errors import Unavailable
from trainer.utils.files import write_atomically

_MODEL = "model.path"
_TOKENIZER = "data.tokenizer"
# Narrower than `hub.DESCRIPTIONS`, since a user's folder may also hold data or credentials.
_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json", "tokenizer*.json"),
    *("special_tokens_map.json", "added_tokens.json", "normalizer.json", "tekken.json"),
    *("*vocab*.json", "vocab.txt", "merges.txt", "*.model", "*.spm", "*.tiktoken"),
    *("chat_template.j*", "additional_chat_templates/*.jinja"),
)


def keep(run: RunDir, model: ModelConfig, info: DataInfo) -> None:
    """Copies the small files of a Hugging Face model and tokenizer into the run directory."""
    folder = None
    if isinstance(model, HFModelConfig):
        folder = hub.folder(_MODEL, model.path, model.revision, hub.DESCRIPTIONS)
        _mirror(folder, run.kept_model)
    if info.tokenizer and (name := info.tokenizer.get("path")):
        place = hub.folder(_TOKENIZER, name, info.tokenizer["revision"] or None, hub.DESCRIPTIONS)
        if not folder or not place.samefile(folder):
            _mirror(place, run.kept_tokenizer)


def _mirror(source: Path, copy: Path) -> None:
    if source.is_file():
        files = {copy: source}
    else:
        found = (file for pattern in _FILES for file in source.glob(pattern))
        files = {copy / file.relative_to(source): file for file in found if file.is_file()}
    for target, file in files.items():
        target.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(target, file.read_bytes())
    for stale in set(filter(Path.is_file, copy.rglob("*"))) - files.keys():
        stale.unlink()


@contextlib.contextmanager
def in_use(run: RunDir | None, manifest: Manifest, config: Tree) -> Iterator[None]:
    """Within the block, the run's copies are read, unless `config` names other places than it."""
    stored = run.config() if run else manifest.config
    model, model_place = stored["model"].get("path"), config["model"].get("path")
    if run and model_place == model and run.kept_model.exists():
        model_place = str(run.kept_model.absolute())
    places = {(_MODEL, model): model_place}
    if path := (manifest.data.tokenizer or {}).get("path"):
        name, named_now = stored["data"].get("tokenizer"), config["data"].get("tokenizer")
        place = named_now if named_now != name else None
        place = place or _tokenizer_place(run, path, name, model, model_place)
        places |= {(_TOKENIZER, one): place for one in (path, name or model)}
    try:
        with hub.standing_in(places):
            yield
    except Unavailable as error:
        if (key := str(error).partition("=")[0]) not in (_MODEL, _TOKENIZER):
            raise
        raise Unavailable(f"{error}; if it has moved, add {key}=ITS_NEW_PLACE") from None


def _tokenizer_place(
    run: RunDir | None, path: str, name: str | None, model: str | None, model_place: str
) -> str:
    """Where to read the tokenizer that the config has called `name`, and that lay in `path`."""
    if run and run.kept_tokenizer.exists():
        return str(run.kept_tokenizer.absolute())
    has_copies = run and run.kept_model.exists()
    if has_copies or (model and name in (None, model) and Path(model).name == Path(path).name):
        return model_place
    return name if name and not Path(path).exists() else path
