"""Keeps the user's Python files as they were when a launch began, for all of its restarts."""

import ast
import contextlib
import functools
import hashlib
import importlib.machinery
import importlib.util
import json
import linecache
import os
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from trainer.run.directory import RunDir
from trainer.utils.files import write_atomically

# These may be installed from a checkout, and are not the user's code even then.
_NOT_USERS = tuple(f"{Path(__file__).parents[2] / name}/" for name in ("trainer", "launch"))
# Past so many, files are kept only once a rank imports them.
_MOST_READ_AHEAD = 500


class SourceFile(NamedTuple):
    """A module's file, and what it held."""

    path: str
    content: bytes


# By the module's name.
Sources = dict[str, SourceFile]


def read_ahead(tree: Any) -> Sources:
    """Reads the user's modules that a config's `_target_`s name, and those that they import."""
    return read_modules(list(_targets(tree)))


def read_modules(names: list[str], first: str | None = None) -> Sources:
    """Reads those of the named modules that are the user's, and all that they import.

    It looks in the folder `first` before the path, and runs none of them.
    """
    importlib.invalidate_caches()
    sources: Sources = {}
    specs: dict[str, ModuleSpec | None] = {}
    pending = list(names)
    while pending and len(sources) < _MOST_READ_AHEAD:
        parts = pending.pop(0).split(".")
        folders = None
        for name in (".".join(parts[:depth]) for depth in range(1, len(parts) + 1)):
            if name not in specs:
                specs[name] = _find(name, folders, first)
                if (found := specs[name]) and (source := _users_source(name, found.origin)):
                    sources[name] = source
                    pending += imported_names(source.content, found.parent)
            spec = specs[name]
            # A namespace package has no file.
            if not (spec and (name in sources or not spec.origin) and (folders := _folders(spec))):
                break
    return sources


def store(run: RunDir, job: str, sources: Sources) -> None:
    """Keeps the files for a scheduler's `job`, which may be requeued. They may hold secrets."""
    files = {name: (path, content.decode("latin-1")) for name, (path, content) in sources.items()}
    write_atomically(run.code_file, json.dumps({"job": job, "files": files}), mode=0o600)


def stored(run: RunDir, job: str) -> Sources:
    """The files that `store` has kept for this job. Those of another user are never run."""
    with contextlib.suppress(FileNotFoundError, PermissionError), run.code_file.open() as file:
        if (
            os.fstat(file.fileno()).st_uid == os.getuid()
            and (kept := json.load(file))["job"] == job
        ):
            files = kept["files"].items()
            return {name: SourceFile(path, text.encode("latin-1")) for name, (path, text) in files}
    return {}


def loaded() -> Sources:
    """The user's modules that this process has imported, or has been given by `pin`."""
    for finder in sys.meta_path:
        if isinstance(finder, _PinningFinder):
            return dict(finder.sources)
    found = {}
    for name, module in list(sys.modules.items()):
        if source := _users_source(name, getattr(module, "__dict__", {}).get("__file__")):
            found[name] = source
    return found


def digests(sources: Sources) -> dict[str, str]:
    """A hash of each file, by its path within its package."""
    named = {}
    for name, source in sorted(sources.items()):
        file = Path(source.path).name
        folders = name.split(".") if file == "__init__.py" else name.split(".")[:-1]
        named["/".join([*folders, file])] = hashlib.sha256(source.content).hexdigest()[:16]
    return named


def differing(ours: dict[str, str], theirs: dict[str, str]) -> list[str]:
    """The files that both have a digest of, and not the same."""
    return [file for file, digest in ours.items() if theirs.get(file, digest) != digest]


def pin(sources: Sources, on_new: Callable[[str, SourceFile], None]) -> None:
    """Makes this process import from `sources`. `on_new` gets each further file of the user's."""
    sys.meta_path.insert(0, _PinningFinder(dict(sources), on_new))


class _PinningFinder:
    def __init__(self, sources: Sources, on_new: Callable[[str, SourceFile], None]) -> None:
        self.sources = sources
        self.on_new = on_new

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Finds a module as the other finders would, unless its file is pinned."""
        if name not in self.sources:
            later = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = _first_spec(later, name, path)
            plain = spec and type(spec.loader) is SourceFileLoader
            if not (spec and plain and (source := _users_source(name, spec.origin))):
                return spec
            self.sources[name] = source
            self.on_new(name, source)
        source = self.sources[name]
        loader = _PinnedLoader(name, source)
        return importlib.util.spec_from_file_location(name, source.path, loader=loader)


class _PinnedLoader(SourceFileLoader):
    def __init__(self, name: str, source: SourceFile) -> None:
        super().__init__(name, source.path)
        self.content = source.content

    def get_code(self, fullname: str) -> CodeType | None:
        """Compiles the pinned text. If the file still holds it, its bytecode serves."""
        # Tracebacks, and compilers that read source such as Triton, must see this text too.
        lines = importlib.util.decode_source(self.content).splitlines(keepends=True)
        linecache.cache[self.path] = (len(self.content), None, lines, self.path)
        with contextlib.suppress(OSError):
            if Path(self.path).read_bytes() == self.content:
                return super().get_code(fullname)
        return self.source_to_code(self.content, self.path)


def _targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if isinstance(target := value.get("_target_"), str):
            yield target
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _targets(item)


def _find(name: str, folders: list[str] | None, first: str | None) -> ModuleSpec | None:
    """Finds a module without importing its package. The working folder is searched last."""
    if not name.rpartition(".")[2].isidentifier() or name in sys.builtin_module_names:
        return None
    search = importlib.machinery.PathFinder.find_spec
    if first and not folders and (spec := search(name, [first])) and spec.origin:
        return spec
    # The finders of editable installs are among these.
    if not folders and (spec := _first_spec(sys.meta_path, name, None)):
        return spec
    # Under its full name, a namespace package would look for its parent in `sys.modules`.
    if spec := search(name.rpartition(".")[2], folders or [first or str(Path.cwd())]):
        spec.name = name
    return spec


def _folders(spec: ModuleSpec) -> list[str]:
    return list(spec.submodule_search_locations or ())


def _first_spec(finders: Sequence[Any], name: str, path: Any) -> ModuleSpec | None:
    specs = (finder.find_spec(name, path) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, specs), None)


def _users_source(name: str, path: Any) -> SourceFile | None:
    """Reads a module's file, unless it is not Python or belongs to an installed library."""
    if not (isinstance(path, str) and path.endswith(".py")) or name.split(".")[0] == "torch":
        return None
    if (
        "/site-packages/" in path
        or "/dist-packages/" in path
        or path.startswith((_stdlib(), *_NOT_USERS))
    ):
        return None
    with contextlib.suppress(OSError):
        return SourceFile(path, Path(path).read_bytes())
    return None


@functools.cache
def _stdlib() -> str:
    return f"{sysconfig.get_path('stdlib')}/"


@functools.lru_cache(_MOST_READ_AHEAD)
def imported_names(content: bytes, package: str) -> list[str]:
    """The dotted names that a module's import statements give, also those inside functions."""
    names = []
    with contextlib.suppress(SyntaxError, ValueError):  # The import itself will report it.
        for node in ast.walk(ast.parse(content)):
            if isinstance(node, ast.Import):
                names += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom):
                with contextlib.suppress(ImportError):
                    written = "." * node.level + (node.module or "")
                    module = importlib.util.resolve_name(written, package)
                    names += [f"{module}.{alias.name}" for alias in node.names]
    return names
