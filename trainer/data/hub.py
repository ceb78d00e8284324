"""Finds a Hugging Face model's or tokenizer's files, in a folder or on the hub."""

import contextlib
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from trainer.data import cache
from trainer.utils import extras
from trainer.utils.errors import InputError, Unavailable, brief

DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken")
WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


@dataclass
class _Pins:
    """What holds for the run that this process works on."""

    # By `NAME@REVISION`.
    commits: dict[str, str]
    # A folder that all nodes see, if there are several.
    shared: Path | None = None
    # By config key and value, where the descriptions of a model or a tokenizer are read instead.
    stand_ins: dict[tuple[str, str], str] = field(default_factory=dict)


_pins = _Pins({})


def pin(commits: dict[str, str], shared: Path | None = None) -> None:
    """Makes `folder` give these commits, and fetch what a node lacks once into `shared`."""
    _pins.commits = commits
    _pins.shared = shared


@contextlib.contextmanager
def standing_in(places: dict[tuple[str, str], str]) -> Iterator[None]:
    """Within the block, `folder` takes the `DESCRIPTIONS` of these names from other places."""
    _pins.stand_ins = places
    try:
        yield
    finally:
        _pins.stand_ins = {}


def commits(name: str, revision: str | None, known: str | None = None) -> dict[str, str]:
    """The commit of a model on the hub, as `pin` takes it. A local folder has none."""
    if Path(name).expanduser().exists():
        return {}
    # A snapshot's folder is named for its commit.
    return {
        _label(name, revision): known or folder("model.path", name, revision, DESCRIPTIONS).name
    }


def pinned(name: str, revision: str | None) -> str | None:
    """The run's commit of a model on the hub, or else `revision`."""
    return _pins.commits.get(_label(name, revision), revision)


def is_name(name: str) -> bool:
    """Whether `name` is to be looked for on the hub, and not on this machine."""
    is_path = name.startswith((".", "/", "~")) or name.count("/") > 1
    return not is_path and not Path(name).exists()


def _label(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"


def folder(key: str, name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """The local folder of a model or tokenizer, with the files that match `patterns`."""
    place = _pins.stand_ins.get((key, name), name) if patterns == DESCRIPTIONS else name
    return original(key, place, revision, patterns)


def original(key: str, name: str, revision: str | None, patterns: tuple[str, ...]) -> Path:
    """As `folder`, but never a stand-in.

    The hub is asked only once, so that restarts need no network and all see one version.
    """
    local = Path(name).expanduser()
    if local.exists():
        return local
    if not is_name(name):
        raise Unavailable(f"{key}={name} does not exist")
    hub = extras.require("huggingface_hub", f"{key}={name}")
    commit = _pins.commits.get(_label(name, revision))
    for asked in (revision, commit or revision):
        listing = cache.entry(None, "hub", [name, asked, patterns]) / "files.json"
        known = cache.try_read_json(listing)
        is_whole = known and all(Path(file).exists() for file in known)
        if is_whole and commit in (None, Path(known[0]).name):
            return Path(known[0])
    if commit and _pins.shared:
        # Without a network, the download below still finds what this node's cache has.
        with contextlib.suppress(Exception):
            return _cached_weights(hub, name, commit, patterns) or _fetched_once(
                hub, name, commit, patterns, _pins.shared
            )
    if patterns != DESCRIPTIONS and not commit:
        commit = original(key, name, revision, DESCRIPTIONS).name
    try:
        found = hub.snapshot_download(
            name, revision=commit or revision, allow_patterns=list(patterns)
        )
    except Exception as error:  # Its errors, and those of its HTTP client, have no common base.
        raise Unavailable(
            f"{key}={name} is no folder, and the Hugging Face hub does not give it: {brief(error)}"
        ) from None
    # The listing is the snapshot's folder, and then its files.
    cache.try_write_json(listing, [found, *map(str, Path(found).glob("*"))])
    return Path(found)


def _cached_weights(hub: Any, name: str, commit: str, patterns: tuple[str, ...]) -> Path | None:
    """The snapshot in this node's own Hugging Face cache, if that has all the weights."""
    config = hub.try_to_load_from_cache(name, "config.json", revision=commit)
    if patterns != WEIGHTS or not isinstance(config, str):
        return None
    snapshot = Path(config).parent
    index = cache.try_read_json(snapshot / "model.safetensors.index.json")
    files = index["weight_map"].values() if index else ["model.safetensors"]
    return snapshot if all((snapshot / file).exists() for file in set(files)) else None


def _fetched_once(
    hub: Any, name: str, commit: str, patterns: tuple[str, ...], shared: Path
) -> Path:
    """Has one process of all nodes download the files, under our lease and not the hub's locks."""

    def download(_: int, draft: Path, __: Any) -> dict[str, Any]:
        wanted = [*patterns, *DESCRIPTIONS]
        hub.snapshot_download(
            name, revision=commit, allow_patterns=wanted, ignore_patterns="*/*", local_dir=draft
        )
        shutil.rmtree(draft / ".cache", ignore_errors=True)
        return {}

    part = cache.entry(str(shared), "hub", [name, commit, patterns]) / commit
    cache.build([part], [1], download, f"fetching {name}", lambda: None)
    return part


@contextlib.contextmanager
def transformers(key: str, name: str) -> Iterator[Any]:
    """Yields the `transformers` module, and turns errors in the block into one `InputError`."""
    library = extras.require("transformers", f"{key}={name}")
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        yield library
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Its Rust parts raise plain `Exception`.
        raise InputError(f"cannot load {key}={name}: {brief(error)}") from error
