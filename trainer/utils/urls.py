"""Tells a URL from a path, and takes the credentials off it."""

import re

_PROTOCOL = re.compile(r"([a-zA-Z][\w+.-]*)(?:://|::\w+://)")
_LOCAL = re.compile(r"\A(?:file|local)://(?:localhost(?=/))?")
WEB = ("http", "https")


def protocol_of(place: str) -> str:
    """The protocol of a URL. That of a path is empty, even if it is written as `file://`."""
    found = _PROTOCOL.match(as_path(place))
    return found[1].lower() if found else ""


def as_path(place: str) -> str:
    """`place` without a leading `file://`."""
    return _LOCAL.sub("", place)


def split_query(url: str) -> tuple[str, str]:
    """The URL up to its query, and that with its `?`. In a bucket, a `?` may also be a glob's."""
    found = re.search(r"\?" if protocol_of(url) in WEB else r"\?[\w-]+=", url)
    return (url[: found.start()], url[found.start() :]) if found else (url, "")


def public(place: str) -> str:
    """A URL without its password and its query, any part of which may be a signature."""
    if not (protocol := protocol_of(place)):
        return place
    # In abfs://container@account, the part before the @ is no secret.
    user = r"[^/]*" if protocol in WEB else r"[^/]*:[^/]*"
    return re.sub(rf"://{user}@", "://", split_query(place)[0], count=1)
