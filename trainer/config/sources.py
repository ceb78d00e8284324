"""Merges YAML files with Hydra, the user's ahead of ours. All use of Hydra's internals is here."""

import importlib.resources
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.config.hydra_section import tell_of_unused
from trainer.config.limits import require_small_yaml
from trainer.config.tree import Tree
from trainer.utils.errors import InputError, suggest
from trainer.utils.textfile import read_text

_BUILT_IN = Path(str(importlib.resources.files("trainer.configs")))
_SUFFIXES = (".yaml", ".yml")
_ROOT = "_pitstop_root_"
# Our defaults for Hydra's own section. An empty folder is one that the user has not set.
_HYDRA = "_pitstop_hydra_"
_HYDRA_DEFAULTS = {"hydra": {"run": {"dir": ""}, "sweep": {"dir": ""}, "job": {"name": "pitstop"}}}
# `model` comes late, because a model's file may be a recipe with values for the groups before it.
_DEFAULTS = {
    "data": "text",
    "task": "cross_entropy",
    "strategy": "ddp",
    "optimizer": "adamw",
    "cluster": None,
    "model": "gpt",
    "experiment": None,
}
_IN_RECIPES = ("data", "strategy", "optimizer", "cluster")
_COMPOSED: dict[str, DictConfig] = {}


class ConfigSources:
    """The config files to compose from: the user's `--config-dir`, then the built-in ones."""

    # All that the latest `merge` has composed, with the section `hydra`.
    composed: DictConfig

    def __init__(
        self,
        directory: str | None,
        name: str | None,
        strategy: str = "ddp",
        hydra_overrides: Sequence[str] = (),
    ) -> None:
        self.hydra_overrides = list(hydra_overrides)
        self.groups = _DEFAULTS | {"strategy": strategy}
        self.user = Path(directory).expanduser().resolve() if directory else None
        if self.user and not self.user.is_dir():
            raise InputError(f"--config-dir {directory} is not a folder")
        self.primary = _find(self.user, name or "config") if self.user else None
        if name and not self.primary:
            if not self.user:
                raise InputError(f"--config-name {name} needs --config-dir, the folder it is in")
            raise InputError(f"--config-name {name}: {suggest(name, _stems(self.user))}")

    def options(self, group: str) -> list[str]:
        """The names of the files that a config group, such as `model`, offers."""
        folders = [root / group for root in (self.user, _BUILT_IN) if root]
        return [stem for folder in folders for stem in _stems(folder)]

    def is_group(self, key: str) -> bool:
        """Whether an override's `key` names a config group, and so picks a file."""
        return bool(self.options(key.partition("@")[0]))

    def merge(self, choices: dict[str, Any]) -> Tree:
        """The unresolved config for these group choices, with `hydra`. None drops a group."""
        for key, choice in choices.items():
            group = key.partition("@")[0]
            roots = [root for root in (self.user, _BUILT_IN) if root]
            if choice is not None and not any(_find(r, f"{group}/{choice}") for r in roots):
                hint = suggest(str(choice), self.options(group), prefix=f"{group}=")
                raise InputError(f"{group}={choice} is not known; {hint}")
        self.composed = self._compose(self._defaults(choices), choices, self.hydra_overrides)
        tree = _as_tree(self.composed)
        final = tree["hydra"]["runtime"]["choices"]
        if self.user or self.hydra_overrides:
            tell_of_unused(tree["hydra"], _as_tree(self._compose([], {}, []))["hydra"])
        named = [*choices, *self._listed()]
        chosen = [g for g in _IN_RECIPES if g in named or final.get(g) != self.groups[g]]
        if chosen and final.get("model") not in (None, "gpt", "llama"):
            # The model's file may be a recipe that sets other groups. The user's choices win.
            choices = choices | {"model": "gpt"}
            no_recipe = _as_tree(self._compose(self._defaults(choices), choices, []))
            for group in chosen:
                if isinstance(tree.get(group), dict) and isinstance(no_recipe.get(group), dict):
                    tree[group] |= no_recipe[group]
        return tree

    def _compose(self, defaults: list[Any], choices: dict[str, Any], more: list[str]) -> DictConfig:
        """Runs Hydra on a defaults list, with group choices and `more` overrides."""
        picks = [f"~{k}" if choice is None else f"{k}='{choice}'" for k, choice in choices.items()]
        if self.user or self.hydra_overrides:
            return _run_hydra(self.user, defaults, [*picks, *more])
        # Our own files do not change, and the jobs of a sweep mostly pick the same ones.
        key = repr((defaults, picks, Path.cwd()))
        if key not in _COMPOSED:
            _COMPOSED[key] = _run_hydra(None, defaults, picks)
        return _COMPOSED[key]

    def _listed(self) -> list[str]:
        """The groups in the defaults list of the user's primary config."""
        entries = _load(self.primary).get("defaults", []) if self.primary else []
        listed = [str(key) for item in entries if isinstance(item, DictConfig) for key in item]
        return [re.sub(r"^(override )?/", r"\1", key) for key in listed]  # `/model` is `model`.

    def _defaults(self, choices: dict[str, Any]) -> list[Any]:
        """Hydra's defaults list: our groups, the user's primary config, then the experiment."""
        listed = self._listed()
        groups = self.groups | {key: None for key in choices if key not in _DEFAULTS}
        defaults: list[Any] = [{k: value} for k, value in groups.items() if k not in listed]
        if self.user and self.primary:
            experiment_is_last = (
                "override experiment" not in listed and {"experiment": None} in defaults
            )
            place = defaults.index({"experiment": None}) if experiment_is_last else len(defaults)
            defaults.insert(place, str(self.primary.relative_to(self.user).with_suffix("")))
        return defaults


class _UserSource(FileConfigSource):
    """Reads the user's config files for Hydra.

    Hydra's own reader overlooks `.yml` files, and a `# @package` line behind a BOM.
    """

    @staticmethod
    def scheme() -> str:
        """The URL scheme that selects this reader in Hydra's search path."""
        return "pitstop"

    def is_config(self, config_path: str) -> bool:
        """Whether a `.yaml` or `.yml` file exists for `config_path`."""
        return _find(Path(self.path), config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        """Loads one file. Experiments and top-level files default to the global package."""
        file = _find(Path(self.path), config_path)
        assert file is not None
        config = _load(file)
        header = self._get_header_dict(read_text(file))
        if config_path.startswith("experiment/") or file.parent == Path(self.path):
            header["package"] = header["package"] or "_global_"
        return ConfigResult(self.provider, self.full_path(), config, header)


def _run_hydra(user: Path | None, defaults: list[Any], overrides: list[str]) -> DictConfig:
    ConfigStore.instance().store(_HYDRA, _HYDRA_DEFAULTS)
    ConfigStore.instance().store(_ROOT, {"defaults": [_HYDRA, *defaults, "_self_"]})
    search_path = create_config_search_path(None)
    search_path.prepend("pitstop", f"file://{_BUILT_IN}")
    if user:
        SourcesRegistry.instance().register(_UserSource)
        search_path.prepend("user", f"{_UserSource.scheme()}://{user}")
    try:
        return ConfigLoaderImpl(search_path).load_configuration(_ROOT, overrides, RunMode.RUN)
    except (HydraException, OmegaConfBaseException, ValueError) as error:
        reason = str(error.__cause__ or error).split("Config search path")[0]
        raise InputError(f"cannot compose the config: {' '.join(reason.split())}") from None


def _as_tree(config: DictConfig) -> Any:
    return OmegaConf.to_container(config)


def _stems(folder: Path) -> list[str]:
    files = sorted(folder.iterdir()) if folder.is_dir() else []
    return [file.stem for file in files if file.suffix.lower() in _SUFFIXES]


def _find(root: Path, name: str) -> Path | None:
    wanted = root / name
    stem = wanted.stem if wanted.suffix.lower() in _SUFFIXES else wanted.name
    files = sorted(wanted.parent.iterdir()) if wanted.parent.is_dir() else []
    return next((f for f in files if f.stem == stem and f.suffix.lower() in _SUFFIXES), None)


def _load(file: Path) -> DictConfig:
    try:
        config = OmegaConf.create(_with_times_as_text(require_small_yaml(file, read_text(file))))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{file}{line}: {error.problem}") from None
    except (yaml.YAMLError, OmegaConfBaseException, AssertionError, RecursionError) as error:
        reason = str(error).partition("\n")[0] or "it must map keys to values"
        raise InputError(f"{file} is not a valid config: {reason}") from None
    if not isinstance(config, DictConfig):
        raise InputError(f"{file} is not a valid config: it must map keys to values")
    return config


def _with_times_as_text(text: str) -> str:
    """Puts quotes around times.

    YAML reads `time: 4:00:00` as the number 14400, which Slurm would take for minutes.
    """
    if not re.search(r"\d:\d", text):
        return text
    for token in reversed(list(yaml.scan(text))):
        if isinstance(token, yaml.ScalarToken) and re.fullmatch(r"\d+(:\d+)+", token.value):
            assert token.start_mark and token.end_mark
            text = f'{text[: token.start_mark.index]}"{token.value}"{text[token.end_mark.index :]}'
    return text
