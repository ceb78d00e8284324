"""An object in a store, as it was listed, and how to read it."""

import io
import posixpath
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote

from trainer.data.remote import retry, stores
from trainer.utils import urls
from trainer.utils.errors import changed

# A request may take so many seconds, and one more for each MiB.
_TIMEOUT = 10.0


class Access(NamedTuple):
    """The keys of `FilesConfig` that say how a store is read."""

    retry_seconds: float
    node_cache: str | None
    node_cache_gib: float


@dataclass(frozen=True, order=True)
class RemoteFile:
    """An object or a folder in a store. It holds no connection, so it survives forks and pickling.

    Files sort as paths do, and are equal whatever their signatures.
    """

    parts: tuple[str, ...] = field(init=False, repr=False)
    # With any credentials, so it is never shown or stored.
    source: str = field(compare=False, repr=False)
    access: Access = field(compare=False, repr=False)
    url: str = field(init=False)
    size: int = 0
    version: str = ""

    def __post_init__(self) -> None:
        url = urls.public(self.source).removesuffix("/")
        url = unquote(url) if urls.protocol_of(url) in urls.WEB else url
        object.__setattr__(self, "url", url)
        object.__setattr__(self, "parts", tuple(url.split("/")))

    def __str__(self) -> str:
        return self.url

    @property
    def name(self) -> str:
        """The last part of the URL."""
        return self.parts[-1]

    @property
    def suffix(self) -> str:
        """As of a `Path`."""
        return PurePosixPath(self.name).suffix

    @property
    def suffixes(self) -> list[str]:
        """As of a `Path`."""
        return PurePosixPath(self.name).suffixes

    @property
    def parent(self) -> "RemoteFile":
        """The folder, with the same credentials."""
        base, query = urls.split_query(self.source)
        return RemoteFile(f"{base.rstrip('/').rpartition('/')[0]}/{query}", self.access)

    def resolve(self) -> "RemoteFile":
        """Itself, as a store has no links."""
        return self

    def __truediv__(self, name: str) -> "RemoteFile":
        """The place of `name` in this folder, which is yet to be `described`."""
        if (name := posixpath.normpath(name)).startswith("../") and len(self.parts) > 3:
            return self.parent / name.removeprefix("../")
        return RemoteFile(stores.store_of(self.source).child(self.source, name), self.access)

    def ask(self, method: str, *arguments: Any, timeout: float = _TIMEOUT) -> Any:
        """Calls a method of the `Store` for this URL, with retries."""

        def request() -> Any:
            return getattr(stores.store_of(self.source), method)(self.source, *arguments)

        return retry.persist(request, self.url, self.access.retry_seconds, timeout)

    def described(self, found: stores.Found | None = None) -> "RemoteFile | None":
        """A copy with the size and version that the store has now, or None for a folder."""
        found = found or self.ask("describe")
        return replace(self, size=found.size, version=found.version) if found else None

    def read(self, begin: int, end: int) -> bytes:
        """Fetches a range in one request. It raises `Stale` unless the object is the listed one."""
        if begin >= (end := min(end, self.size)):
            return b""

        def request() -> bytes:
            content, found = stores.read(self.source, begin, end)
            if found != (self.size, self.version):
                raise changed(self)
            if len(content) != end - begin:
                raise ConnectionError(f"{len(content):,} of {end - begin:,} bytes came")
            return content

        timeout = _TIMEOUT + (end - begin) / 2**20
        return retry.persist(request, self.url, self.access.retry_seconds, timeout)


class RangeReader(io.RawIOBase):
    """A `RemoteFile` as a raw stream. Each read is one request."""

    def __init__(self, file: RemoteFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        """It always is."""
        return True

    def seekable(self) -> bool:
        """It always is, and a seek takes no request."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Moves the position, and returns it."""
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills `buffer`, unless the object ends first."""
        content = self._next(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def readall(self) -> bytes:
        """The rest of the object, in one request."""
        return self._next(self._file.size)

    def _next(self, count: int) -> bytes:
        content = self._file.read(self._position, self._position + count)
        self._position += len(content)
        return content
