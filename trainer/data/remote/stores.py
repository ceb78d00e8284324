"""Lists, describes and reads objects through each store's own fsspec library.

fsspec's `cat_file` does not say which version it has read, so the large stores are asked directly.
Nothing here retries.
"""

import os
import re
from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec
from fsspec.asyn import sync

from trainer.data.remote.retry import status_of
from trainer.utils import extras, urls
from trainer.utils.errors import InputError, brief

# The requests that one process has in flight.
IN_FLIGHT = 64
# A library drops a connection that is silent for so long.
_SILENCE = 30
# A server that ignores Range sends the whole object for each read.
_LARGEST_WITHOUT_RANGES = 1 << 22
_VERSIONS = ("generation", "ETag", "etag", "mtime", "LastModified", "last_modified", "created")


class Found(NamedTuple):
    """An object, as a listing or a reply describes it."""

    size: int
    version: str


class Store:
    """Any file system of fsspec. It takes whole URLs."""

    # Whether one paged listing gives all the objects below a folder.
    is_flat = False

    def __init__(self, url: str) -> None:
        self.fs, _ = fsspec.url_to_fs(url, skip_instance_cache=True, **self._options(url))

    def _options(self, url: str) -> dict[str, Any]:
        return {"use_listings_cache": False}

    def _path(self, url: str) -> str:
        return self.fs._strip_protocol(url)

    def _found(self, info: dict[str, Any]) -> Found:
        version = next((info[key] for key in _VERSIONS if info.get(key)), None)
        if isinstance(version, datetime):  # A listing may give the same time as a number.
            version = version.timestamp()
        return Found(info["size"], _tag(version or fsspec.utils.tokenize(info)))

    def describe(self, url: str) -> Found | None:
        """The object at `url`, or None for a folder."""
        info = self.fs.info(self._path(url))
        return None if info["type"] == "directory" else self._found(info)

    def below(self, url: str, deep: bool) -> dict[str, Found | None]:
        """The objects in a folder, by their relative names. None is one yet to be described."""
        root = self._path(url).rstrip("/")
        entries = self.fs.find(root, detail=True).values() if deep and self.is_flat else None
        return {
            info["name"].removeprefix(root).lstrip("/"): self._found(info)
            for info in (self._walk(root, deep) if entries is None else entries)
            # Consoles mark a folder with an empty object.
            if info["type"] != "directory" and not info["name"].endswith("/")
        }

    def _walk(self, folder: str, deep: bool) -> Iterator[dict[str, Any]]:
        """Unlike fsspec's `walk`, it does not pass over a folder that cannot be listed."""
        for info in self.fs.ls(folder, detail=True):
            if info["type"] != "directory":
                yield info
            elif deep and info["name"].rstrip("/") != folder:
                yield from self._walk(info["name"].rstrip("/"), deep)

    def child(self, url: str, name: str) -> str:
        """The URL of `name` in the folder `url`."""
        base, query = urls.split_query(url)
        return f"{base.rstrip('/')}/{name}{query}"

    def read(self, url: str, begin: int, end: int) -> tuple[bytes, Found | None]:
        """A range of an object, and what that object was when it was read."""
        return self.fs.cat_file(self._path(url), start=begin, end=end), self.describe(url)


class _S3(Store):
    is_flat = True

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.fs.retries = 1

    def _options(self, url: str) -> dict[str, Any]:
        ours = {
            "max_pool_connections": IN_FLIGHT,
            "read_timeout": _SILENCE,
            # A second try is what follows a redirect to the bucket's region.
            "retries": {"total_max_attempts": 2, "mode": "standard"},
        }
        return super()._options(url) | _configured("s3", "config_kwargs", ours)

    def read(self, url: str, begin: int, end: int) -> tuple[bytes, Found | None]:
        bucket, key, _ = self.fs.split_path(url)

        async def get() -> tuple[bytes, Found]:
            asked = {"Bucket": bucket, "Key": key, "Range": _range(begin, end), **self.fs.req_kw}
            reply = await self.fs._call_s3("get_object", self.fs.kwargs, **asked)
            try:
                size = _total(reply.get("ContentRange")) or reply["ContentLength"]
                return await reply["Body"].read(), Found(size, _tag(reply["ETag"]))
            finally:
                reply["Body"].close()

        return sync(self.fs.loop, get)


class _Google(Store):
    is_flat = True

    def read(self, url: str, begin: int, end: int) -> tuple[bytes, Found | None]:
        address = self.fs.url(self._path(url))
        headers, content = self.fs.call("GET", address, headers={"Range": _range(begin, end)})
        size = _total(headers.get("Content-Range")) or len(content)
        return content, Found(size, headers.get("X-Goog-Generation", ""))


class _Azure(Store):
    is_flat = True

    def read(self, url: str, begin: int, end: int) -> tuple[bytes, Found | None]:
        container, blob, _ = self.fs.split_path(url)

        async def get() -> tuple[bytes, Found]:
            async with self.fs.service_client.get_blob_client(container, blob) as client:
                reply = await client.download_blob(begin, end - begin)
                found = Found(_total(reply.properties.content_range), _tag(reply.properties.etag))
                return await reply.readall(), found

        return sync(self.fs.loop, get)


class _Web(Store):
    """fsspec's own calls take a 503 for a missing file, and a whole file for the range."""

    def _options(self, url: str) -> dict[str, Any]:
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_SILENCE, sock_read=_SILENCE)
        # Without `encoded`, aiohttp quotes a URL anew, which breaks its signature.
        client = _configured(
            urls.protocol_of(url), "client_kwargs", {"trust_env": True, "timeout": timeout}
        )
        return {"encoded": True, "simple_links": False} | client

    def describe(self, url: str) -> Found | None:
        # A URL that is signed for GET refuses HEAD.
        _, size, replies = self.get(url, 0, 1)
        is_page = replies[-1].get("Content-Type", "").startswith("text/html")
        if is_page and not urls.split_query(url)[0].endswith((".html", ".htm")):
            return None
        if not (version := self._version(replies)):
            raise InputError(
                f"the server of {urls.public(url)} gives neither ETag nor Last-Modified, "
                "so a change would go unnoticed; download the file"
            )
        return Found(size, version)

    def _version(self, replies: list[Mapping[str, str]]) -> str:
        return _tag(replies[-1].get("ETag") or replies[-1].get("Last-Modified", ""))

    def below(self, url: str, deep: bool) -> dict[str, Found | None]:
        """Follows the links of the server's index pages."""
        base, query = urls.split_query(url)
        folder = _quoted(base).rstrip("/") + "/"
        found: dict[str, Found | None] = {}
        for link in self.fs.ls(folder + query, detail=False):
            name = link.removeprefix((folder + query).rstrip("/") + "/").removeprefix("./")
            # Such as a link that sorts the page.
            if not re.fullmatch(r"(?!mailto:|javascript:)[^/?#.][^/?#]*/?", name):
                continue
            if not (name := unquote(name)).endswith("/"):
                found[name] = None
            elif deep:
                found |= {name + inner: None for inner in self.below(self.child(url, name), deep)}
        return found

    def child(self, url: str, name: str) -> str:
        return super().child(url, quote(name))

    def read(self, url: str, begin: int, end: int) -> tuple[bytes, Found | None]:
        content, size, replies = self.get(url, begin, end)
        return content, Found(size, self._version(replies))

    def get(
        self, url: str, begin: int, end: int, headers: dict[str, str] | None = None
    ) -> tuple[bytes, int, list[Mapping[str, str]]]:
        """A range, the object's size, and the headers of each redirect and of the last reply."""
        ours = {"Range": _range(begin, end), "Accept-Encoding": "identity"}
        sent = dict(self.fs.kwargs.get("headers", {})) | (headers or {}) | ours

        async def get() -> tuple[bytes, int, list[Mapping[str, str]]]:
            session = await self.fs.set_session()
            address = self.fs.encode_url(_quoted(url))
            # A .gz file may be served as "Content-Encoding: gzip", and is still read as it lies.
            asked = self.fs.kwargs | {"headers": sent, "auto_decompress": False}
            async with session.get(address, **asked) as reply:
                replies = [one.headers for one in (*reply.history, reply)]
                if reply.status == 416:  # The object ends before `begin`.
                    return b"", _total(reply.headers.get("Content-Range")), replies
                reply.raise_for_status()
                if reply.status == 206:
                    return await reply.read(), _total(reply.headers["Content-Range"]), replies
                whole = bytearray()
                async for chunk in reply.content.iter_any():
                    whole += chunk
                    if len(whole) > max(_LARGEST_WITHOUT_RANGES, 0 if begin else end):
                        raise InputError(
                            f"the server of {urls.public(url)} ignores Range requests, "
                            "which a file over 4 MiB needs; download the file"
                        )
                return bytes(whole[begin:end]), len(whole), replies

        return sync(self.fs.loop, get)


class _Hub(Store):
    """Its library lists and signs in. Its own reads would not say what they have read."""

    is_flat = True

    def __init__(self, url: str) -> None:
        super().__init__(url)
        self._web = _Web(self.fs.endpoint)

    def _options(self, url: str) -> dict[str, Any]:
        return {}  # It needs its cache of listings, or each read would list the folder.

    def _path(self, url: str) -> str:
        return self.fs.resolve_path(url).unresolve()

    def _found(self, info: dict[str, Any]) -> Found:
        version = info["lfs"]["sha256"] if info.get("lfs") else info.get("blob_id")
        return Found(info["size"], version) if version else super()._found(info)

    def below(self, url: str, deep: bool) -> dict[str, Found | None]:
        self.fs.invalidate_cache()
        return super().below(url, deep)

    def read(self, url: str, begin: int, end: int) -> tuple[bytes, Found | None]:
        from huggingface_hub.utils import build_hf_headers

        headers = build_hf_headers(token=self.fs.token)
        content, size, replies = self._web.get(self.fs.url(url), begin, end, headers)
        version = replies[0].get("X-Linked-ETag") or replies[0].get("ETag", "")
        # A bucket's objects have no hash of Git's.
        return content, Found(size, "" if url.startswith("hf://buckets/") else _tag(version))


_KINDS: dict[str, tuple[type[Store], str]] = {
    **dict.fromkeys(("s3", "s3a"), (_S3, "s3fs")),
    **dict.fromkeys(("gs", "gcs"), (_Google, "gcsfs")),
    **dict.fromkeys(("az", "abfs", "abfss"), (_Azure, "adlfs")),
    **dict.fromkeys(urls.WEB, (_Web, "aiohttp")),
    "hf": (_Hub, "huggingface_hub"),
}
# A fork cannot use its parent's stores. It keeps them, as their end would close shared sockets.
_stores: dict[tuple[int, str], Store] = {}


def require_library(key: str, url: str) -> None:
    """Refuses a URL that no installed library reads."""
    protocol = urls.protocol_of(url)
    named = f"{key}={urls.public(url)}"
    if re.search(r"::\w+://", urls.split_query(url)[0]):
        raise InputError(f"{named} is a chain of file systems; name the files in the store itself")
    if protocol in _KINDS:
        extras.check(_KINDS[protocol][1], named)
    if protocol == "hf":
        extras.check("aiohttp", named)
    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(f"{named} has an unknown protocol; use s3, gs, az, https or hf") from None
    except ImportError as error:
        raise InputError(f"{named} needs a library: {brief(error)}") from None


def store_of(url: str) -> Store:
    """This process's connection to the store that has `url`."""
    key = (os.getpid(), "/".join(url.split("/")[:3]))
    if key not in _stores:
        kind, _ = _KINDS.get(urls.protocol_of(url), (Store, ""))
        _stores.setdefault(key, kind(url))
    return _stores[key]


def read(url: str, begin: int, end: int) -> tuple[bytes, Found | None]:
    """Calls `Store.read`. An object that ends before `begin` is described as None."""
    try:
        content, found = store_of(url).read(url, begin, end)
    except Exception as error:
        if status_of(error) == 416:
            return b"", None
        raise
    if found and not found.version and (now := store_of(url).describe(url)):
        found = found._replace(version=now.version)  # Mirrors and emulators leave it out.
    return content, found


def _configured(protocol: str, option: str, ours: dict[str, Any]) -> dict[str, Any]:
    """Our settings under the user's own for fsspec, which an argument would otherwise replace."""
    return {option: ours | fsspec.config.conf.get(protocol, {}).get(option, {})}


def _range(begin: int, end: int) -> str:
    return f"bytes={begin}-{end - 1}"


def _total(content_range: str | None) -> int:
    return int(content_range.rpartition("/")[2]) if content_range else 0


def _tag(version: object) -> str:
    return str(version).removeprefix("W/").strip('"')


def _quoted(url: str) -> str:
    """Quotes what cannot stand in a URL, such as a space, and leaves the rest as it is."""
    return quote(url, safe="%/:?&=@+,;~!$'()*[]")
