"""Finds a data set's files, in a folder or a store, and opens them, compressed or not."""

import contextlib
import functools
import glob
import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from trainer.config.schema.data import FilesConfig
from trainer.config.targets import describe_user_error
from trainer.data import LoadContext
from trainer.data.broken import first_few
from trainer.data.remote import RemoteFile, listing
from trainer.data.remote.file import RangeReader
from trainer.data.remote.retry import Missing
from trainer.data.splits import by_name
from trainer.utils import extras, urls
from trainer.utils.errors import InputError, Stale, Unavailable
from trainer.utils.errors import changed as changed
from trainer.utils.textfile import encoding_of

File = Path | RemoteFile

# How much a reader of a remote file fetches at once, unless it is told otherwise.
BUFFER = 1 << 22
_SYSTEM = ("__macosx", "@eadir", "$recycle.bin", "lost+found", "thumbs.db", "desktop.ini")
_MAX_NUMBERED = 1_000_000


def is_stray(name: str) -> bool:
    """Whether `name` is that of a hidden or system file, such as macOS's `._name.txt`."""
    return name.startswith(".") or name.lower() in _SYSTEM


def find(
    key: str,
    place: str,
    patterns: tuple[str, ...],
    load_context: LoadContext,
    otherwise: tuple[str, ...] = (),
    config: FilesConfig | None = None,
) -> list[File]:
    """Lists the files that `place` names, in name order.

    `place` is a file, a folder, a glob or a range such as `{000..127}`. `patterns` choose among the
    files of a folder, in either letter case. In a folder where they match nothing, those of
    `otherwise` do. If there are several, each begins with `**/`. `key` is the config key for
    messages, and `config` says how a store is read.
    """

    def choose(folder: object, names: list[str]) -> list[str]:
        names = [name for name in names if not any(map(is_stray, name.split("/")))]
        names.sort(key=lambda name: name.split("/"))
        if not (chosen := _matching(names, patterns) or _matching(names, otherwise)):
            raise Unavailable(  # As a mount point looks while nothing is mounted.
                f"{key}={folder} has no file that matches {' or '.join(patterns + otherwise)}"
            )
        others = [name for name in names if name not in chosen]
        # A narrower pattern says itself what is not wanted.
        if others and patterns[0].startswith("**/"):
            load_context.note(f"ignored in {folder}, as files of another kind: {first_few(others)}")
        return [name for name in names if name in chosen]

    if urls.protocol_of(place):
        root = listing.at(key, place, config or FilesConfig())
        listed = load_context.listed.get(place, ())
        below = {name: file for file in listed if (name := file.url.partition(f"{root}/")[2])}
        if below:  # It is a folder, and no file or pattern.
            return [below[name] for name in choose(root, list(below))]
        try:
            return [*_find_remote(key, root, choose)]
        except Missing as error:
            raise Missing(f"{key}={error}") from None
    path = Path(urls.as_path(place)).expanduser()
    if os.path.isfile(path):  # noqa: PTH113
        return [path]
    if os.path.isdir(path):  # noqa: PTH112
        return [path / name for name in choose(place, list(_walk(path, patterns[0])))]
    if numbered := _numbered(key, place):
        return [
            file for name in numbered for file in find(key, name, patterns, load_context, otherwise)
        ]
    found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
    if files := sorted(file for file in found if file.is_file() and not is_stray(file.name)):
        return [*files]
    reason = "is not a file or a folder" if os.path.exists(path) else "does not exist"  # noqa: PTH110
    raise Unavailable(f"{key}={place} {reason}")


def _numbered(key: str, place: str) -> list[str]:
    """What the first range such as `{000..127}` in `place` stands for, if it has one."""
    if not (numbers := re.search(r"\{(\d+)\.\.(\d+)\}", place)):
        return []
    first, last = numbers.groups()
    span = range(int(first), int(last) + 1)
    if not 0 < len(span) <= _MAX_NUMBERED:
        raise InputError(
            f"{key}={urls.public(place)} must count upwards, to at most a million files"
        )
    return [place.replace(numbers[0], f"{number:0{len(first)}}", 1) for number in span]


def _matching(names: list[str], patterns: Sequence[str]) -> set[str]:
    return {name for pattern in patterns for name in listing.matching(names, _any_case(pattern))}


def _any_case(pattern: str) -> str:
    """Letters in brackets keep their case, so that a range means what it does in a shell."""
    return re.sub(
        r"\[[^]]*]|([a-zA-Z])", lambda m: f"[{m[1]}{m[1].swapcase()}]" if m[1] else m[0], pattern
    )


def _find_remote(
    key: str, root: RemoteFile, choose: Callable[[RemoteFile, list[str]], list[str]]
) -> list[RemoteFile]:
    if numbered := _numbered(key, root.source):
        places = [RemoteFile(url, root.access) for url in numbered]
        is_plain = not re.search(r"[*?[{]", places[0].url)
        found = listing.described(places) if is_plain else [None] * len(places)
        return [
            one
            for place, file in zip(places, found, strict=True)
            for one in ([file] if file else _find_remote(key, place, choose))
        ]
    if (matches := listing.glob(root)) is not None:
        if matches := [file for file in matches if not is_stray(file.name)]:
            return matches
        raise Missing(f"{root} does not exist")
    # A policy may allow what lies below a prefix, and deny the question what that itself is.
    file = None if urls.split_query(root.source)[0].endswith("/") else root.described()
    return [file] if file else list(listing.below(root, functools.partial(choose, root)).values())


def _walk(folder: Path, pattern: str) -> Iterator[str]:
    """The relative names of all files in those folders below `folder` that `pattern` can reach."""
    steps = pattern.split("/")
    roots = [folder.resolve()]
    for name, folders, files in os.walk(folder, followlinks=True):
        here = Path(name)
        parts = here.relative_to(folder).parts
        is_deep = "**" in steps[: len(parts) + 1]
        wanted = folders if is_deep else _matching(folders, steps[len(parts) : -1][:1])
        folders[:] = sorted(child for child in wanted if not is_stray(child))
        for link in [here / child for child in folders if (here / child).is_symlink()]:
            target = link.resolve()
            is_met = any(target.is_relative_to(one) or one.is_relative_to(target) for one in roots)
            if is_deep and is_met:  # `**` follows only the links that lead somewhere new.
                folders.remove(link.name)
            else:
                roots.append(target)
        yield from ("/".join((*parts, file)) for file in files)


def splits(
    config: FilesConfig,
    load_context: LoadContext,
    patterns: tuple[str, ...],
    otherwise: tuple[str, ...] = (),
) -> list[list[File]]:
    """Lists the training files and the validation files.

    A `val.bin` beside a `train.bin` is not for training.
    """
    train = find("data.path", config.path, patterns, load_context, otherwise, config)
    all_files = train
    paths = dict(zip(names(train), train, strict=True))
    named = by_name(list(paths), config.split_names)
    val = [paths[name] for name in named["val"]]
    if apart := {*val, *(paths[name] for name in named["test"])}:
        train = sorted(set(train) - apart)
    if not train:
        raise InputError("data.split_names leaves no file of data.path to train on")
    if val and not config.val_path:
        load_context.note(f"for validation, by name: {first_few(named['val'])}")
    if config.val_path:
        val = find("data.val_path", config.val_path, patterns, load_context, otherwise, config)
        taken = {file.resolve() for file in val}
        if not (train := [file for file in train if file.resolve() not in taken]):
            raise InputError("data.val_path names every file of data.path")
    used = {file.resolve() for file in val}
    if unused := [f.name for f in sorted(set(all_files) - set(train)) if f.resolve() not in used]:
        load_context.note(
            f"ignored, as neither the training nor the validation split: {first_few(unused)}"
        )
    return [train, val]


def names(files: Sequence[File]) -> list[str]:
    """The files' paths without the folder that they share, so that the data may move."""
    paths = [file.absolute() if isinstance(file, Path) else Path("/", file.url) for file in files]
    root = os.path.commonpath([path.parent for path in paths] or [Path("/")])
    return [os.path.relpath(path, root) for path in paths]


def stat(file: Path) -> os.stat_result:
    """Calls `file.stat()`, and raises `Unavailable` if that fails."""
    try:
        return file.stat()
    except OSError as error:
        raise Unavailable(f"cannot read {file}: {error.strerror}") from None


def size(file: File) -> int:
    """The file's length in bytes."""
    return file.size if isinstance(file, RemoteFile) else stat(file).st_size


def version(file: File) -> str:
    """What a write changes: an object's ETag or the like, or a local file's mtime."""
    return file.version if isinstance(file, RemoteFile) else str(stat(file).st_mtime_ns)


def stamp(file: File) -> list[Any]:
    """A cache key that changes whenever the file does.

    It includes the ctime, which no tool can preserve, unlike the time of modification.
    """
    if isinstance(file, RemoteFile):
        return [file.url, file.size, file.version]
    status = stat(file)
    return [str(file.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns]


@contextlib.contextmanager
def reaching(what: str) -> Iterator[None]:
    """Raises `Unavailable` if the system fails the user's code, or a library, in the block."""
    try:
        yield
    except OSError as error:
        # Libraries such as Pillow raise one without a number for a file that is damaged.
        if error.errno or isinstance(error, FileNotFoundError | ConnectionError | TimeoutError):
            raise Unavailable(f"cannot read {what}: {describe_user_error(error)}") from error
        raise


@contextlib.contextmanager
def open_binary(file: File, buffer: int = BUFFER) -> Iterator[io.BufferedReader]:
    """Opens a file for reading and seeking. Each thread needs a reader of its own.

    Of a remote file it fetches what is read and at most `buffer` bytes more, and each request
    raises `Stale` if the object has changed. A local file is checked as the block ends. A read that
    fails raises `Unavailable`.
    """
    if isinstance(file, RemoteFile):
        ranges: Any = RangeReader(file)
        with io.BufferedReader(ranges, max(1, min(buffer, file.size))) as reader:
            yield reader
        return
    try:
        with file.open("rb") as raw:
            modified = os.fstat(raw.fileno()).st_mtime_ns
            yield raw
            if not raw.closed and os.fstat(raw.fileno()).st_mtime_ns != modified:
                raise Stale(f"{file} has changed while it was read")
    except OSError as error:
        if not error.errno:  # gzip and Arrow raise one without a number for a damaged file.
            raise
        raise Unavailable(f"cannot read {file}: {error.strerror}") from None


@contextlib.contextmanager
def open_text(
    file: File, encoding: str = "utf-8", buffer: int = BUFFER
) -> Iterator[tuple[io.TextIOWrapper, Any]]:
    """Opens a plain, gzip or zstd file, and yields its text and the raw file.

    The text has LF line ends, and bytes that are not valid text become surrogates.
    """
    damage: tuple[type[Exception], ...] = (EOFError, zlib.error, gzip.BadGzipFile)
    try:
        # The text closes the raw file, and so has to outlast its check.
        with contextlib.ExitStack() as outer, open_binary(file, buffer) as raw:
            stream: Any = raw
            if (magic := raw.peek(4)[:4]).startswith(b"\x1f\x8b"):
                stream = gzip.GzipFile(fileobj=raw)
            elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":
                package = "compression" if sys.version_info >= (3, 14) else "backports"
                zstd = extras.require(f"{package}.zstd", str(file))
                # The Pile and its kin were packed with windows of 2 GiB.
                options = {zstd.DecompressionParameter.window_log_max: 31}
                stream = zstd.ZstdFile(raw, options=options)
                damage = (*damage, zstd.ZstdError)
            encoding = encoding_of(stream.peek(4), encoding)
            yield outer.enter_context(io.TextIOWrapper(stream, encoding, "surrogateescape")), raw
    except damage as error:
        raise InputError(f"{file} is cut short or damaged: {error}") from None
    except UnicodeError:
        raise InputError(f"{file} is not valid {encoding} text; save it as UTF-8") from None
