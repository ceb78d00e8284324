"""Recognises a command that is a Python script, and works out what it would import."""

import ast
import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trainer.run import user_code
from trainer.run.user_code import SourceFile, Sources

# Slow to import, and safe to fork afterwards.
LIBRARIES = frozenset(
    {"torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "timm", "diffusers"}
    | {"transformers", "accelerate", "datasets", "peft", "trl", "lightning", "pytorch_lightning"}
    | {"numpy", "scipy", "pandas", "sklearn", "sympy", "deepspeed", "trainer"}
)
_OPTIONS = ("-u", "-B", "-O", "-OO", "-s")
_ENVIRONMENT_CALLS = ("putenv", "unsetenv", "load_dotenv")
_CHANGING_METHODS = ("update", "setdefault", "pop")
MAIN = "__main__"


@dataclass(frozen=True)
class Script:
    """A file or a module, to be run by the Python that we run on."""

    command: list[str]
    options: list[str]
    target: str
    is_module: bool
    arguments: list[str]

    @classmethod
    def of(cls, command: list[str]) -> "Script | None":
        """None for any other command."""
        found = Path(shutil.which(command[0]) or command[0]).absolute()
        ours = Path(sys.executable)
        # Environments share their interpreter, and differ in the folder that links to it.
        if not (found.exists() and found.samefile(ours) and found.parent.samefile(ours.parent)):
            return None
        rest = command[1:]
        options = []
        while rest and rest[0] in _OPTIONS:
            options.append(rest.pop(0))
        if len(rest) > 1 and rest[0] == "-m":
            return cls(command, options, rest[1], True, rest[2:])
        is_file = rest and rest[0].endswith(".py") and Path(rest[0]).is_file()
        return cls(command, options, rest[0], False, rest[1:]) if is_file else None

    @property
    def folder(self) -> str:
        """What Python puts first on the path."""
        return str(Path.cwd() if self.is_module else Path(self.target).resolve().parent)

    def read(self) -> Sources:
        """Its own file, and those of the user's modules that it imports."""
        if self.is_module:
            return user_code.read_modules([f"{self.target}.{MAIN}"], self.folder)
        main = SourceFile(str(Path.cwd() / self.target), Path(self.target).read_bytes())
        names = user_code.imported_names(main.content, "")
        return {MAIN: main} | user_code.read_modules(names, self.folder)


class Imports:
    """Goes through a script's start as Python would, for as long as its effects are known.

    Libraries read the environment as they are imported, so the order matters.
    """

    def __init__(self, script: Script, sources: Sources) -> None:
        self.sources = sources
        self._seen: set[str] = set()
        self._replayed = 0
        # Variables to set, as a name and a value, and imports, as a module and a list of names.
        self.steps: list[tuple[str, str | list[str]]] = []
        with contextlib.suppress(_Unknown):
            self._import(f"{script.target}.{MAIN}" if script.is_module else MAIN, [])
        writes = sum(map(_writes, (n for s in sources.values() for n in ast.walk(_parse(s)))))
        # Whether a library may be imported that the script's start does not import.
        self.is_complete = writes == self._replayed
        mains = (MAIN, script.target, f"{script.target}.{MAIN}") if self.is_complete else ()
        for name in filter(sources.__contains__, mains):
            for node in ast.walk(_parse(sources[name])):  # Its functions may import too.
                if isinstance(node, ast.Import | ast.ImportFrom):
                    self._take(node, name.split(".")[:-1])

    def _import(self, module: str, names: list[str]) -> None:
        parts = module.split(".")
        if (
            parts[0] in LIBRARIES
            and parts[0] not in self.sources
            and (module, names) not in self.steps
        ):
            self.steps.append((module, names))
        parents = [".".join(parts[:depth]) for depth in range(1, len(parts) + 1)]
        for name in (*parents, *(f"{module}.{one}" for one in names)):
            if name in self.sources and name not in self._seen:
                self._seen.add(name)
                is_package = self.sources[name].path.endswith("__init__.py")
                package = name.split(".")[: None if is_package else -1]
                for node in _executed(_parse(self.sources[name])):
                    self._take(node, package)

    def _take(self, node: ast.AST, package: list[str]) -> None:
        match node:
            case ast.Import(aliases):
                for alias in aliases:
                    self._import(alias.name, [])
            case ast.ImportFrom(module, aliases, level):
                base = package[: len(package) - level + 1] if level else []
                self._import(".".join(filter(None, [*base, module])), [a.name for a in aliases])
            case ast.Assign(
                [ast.Subscript(owner, ast.Constant(str(key)))], ast.Constant(str(value))
            ):
                if _is_environ(owner):
                    self._set(node, key, value)
            case ast.Expr(
                ast.Call(
                    ast.Attribute(owner, "setdefault"),
                    [ast.Constant(str(key)), ast.Constant(str(value))],
                )
            ):
                if _is_environ(owner):
                    self._set(node, key, os.environ.get(key, value))
            case ast.stmt() if not hasattr(node, "body") and any(map(_writes, ast.walk(node))):
                raise _Unknown

    def _set(self, node: ast.stmt, key: str, value: str) -> None:
        if node.col_offset:  # It depends on a condition.
            raise _Unknown
        self._replayed += 1
        self.steps.append((key, value))


class _Unknown(Exception):
    """The script changes its environment in a way that only running it would show."""


def _parse(source: SourceFile) -> ast.AST:
    with contextlib.suppress(SyntaxError, ValueError):  # Running it will report that.
        return ast.parse(source.content)
    return ast.Module([], [])


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    """The statements that may run on import, in their order."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef | ast.expr):
            yield child
            yield from _executed(child)


def _is_environ(node: ast.AST) -> bool:
    return ast.unparse(node) in ("environ", "os.environ")


def _writes(node: ast.AST) -> bool:
    """Whether it changes the environment."""
    match node:
        case ast.Subscript(owner, _, ast.Store() | ast.Del()):
            return _is_environ(owner)
        case ast.Call(ast.Attribute(owner, name)) if name in _CHANGING_METHODS:
            return _is_environ(owner)
        case ast.Call(ast.Attribute(_, name) | ast.Name(name)):
            return name in _ENVIRONMENT_CALLS
    return False
