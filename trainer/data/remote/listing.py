"""Finds the objects that a URL names."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fsspec.utils import glob_translate

from trainer.config.schema.data import FilesConfig
from trainer.data.remote import stores
from trainer.data.remote.file import Access, RemoteFile
from trainer.data.remote.retry import Denied, Missing
from trainer.utils import urls

T = TypeVar("T")
U = TypeVar("U")

# A listing has a page for each 1,000 objects. The libraries time each page out by themselves.
_TIMEOUT = 3600.0


def at(key: str, url: str, config: FilesConfig) -> RemoteFile:
    """The place that the config's `key` names. Nothing is asked of the store yet."""
    stores.require_library(key, url)
    return RemoteFile(url, Access(config.retry_seconds, config.node_cache, config.node_cache_gib))


def in_parallel(function: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Maps a function that waits for a store. The first error cancels what has not begun."""
    with ThreadPoolExecutor(stores.IN_FLIGHT) as pool:
        return list(pool.map(function, items))


def lookup(place: RemoteFile) -> RemoteFile | None:
    """The object at `place`, if there is one. Without the right to list, a store denies others."""
    with contextlib.suppress(Missing, Denied):
        return place.described()
    return None


def below(
    folder: RemoteFile, choose: Callable[[list[str]], Iterable[str]], deep: bool = True
) -> dict[str, RemoteFile]:
    """The objects in `folder` that `choose` picks from all relative names, in name order."""
    listed = folder.ask("below", deep, timeout=_TIMEOUT)
    names = sorted(choose(list(listed)), key=lambda name: name.split("/"))

    def describe(name: str) -> RemoteFile | None:
        return (folder / name).described(listed[name])

    # A web server's index has only the names.
    found = (map if all(listed.values()) else in_parallel)(describe, names)
    return {name: file for name, file in zip(names, found, strict=True) if file}


def matching(names: Iterable[str], pattern: str) -> list[str]:
    """The names that match a glob."""
    return list(filter(re.compile(glob_translate(pattern)).match, names))


def glob(place: RemoteFile) -> list[RemoteFile] | None:
    """The objects that match, or None if `place` is no glob."""
    base, query = urls.split_query(place.source)
    if not (parts := re.fullmatch(r"(\w+://[^/]*/(?:[^*?[]*/)?)([^/]*[*?[].*)", base)):
        return None
    root, pattern = parts.groups()
    deep = "/" in pattern or "**" in pattern
    folder = RemoteFile(root + query, place.access)

    def choose(names: list[str]) -> list[str]:
        """As in a folder, no wildcard stands for a hidden name."""
        spelt = set(pattern.split("/"))
        hidden = (n for n in names if any(p[:1] == "." for p in set(n.split("/")) - spelt))
        return matching(set(names).difference(hidden), pattern)

    return list(below(folder, choose, deep).values())


def described(
    places: list[RemoteFile],
    otherwise: Callable[[RemoteFile], RemoteFile | None] = RemoteFile.described,
) -> list[RemoteFile | None]:
    """Describes each place from a listing of its folder if that pays, or else `otherwise`."""
    folders = defaultdict(list)
    for place in places:
        folders[place.parts[:-1]].append(place)

    def in_folder(group: list[RemoteFile]) -> Iterable[RemoteFile]:
        if len(group) > 1 and urls.protocol_of(group[0].url) not in urls.WEB:
            with contextlib.suppress(Missing, Denied):
                names = {place.name for place in group}
                return below(group[0].parent, names.intersection, deep=False).values()
        return ()

    listed = {
        file.url: file for found in in_parallel(in_folder, folders.values()) for file in found
    }
    return in_parallel(lambda place: listed.get(place.url) or otherwise(place), places)
