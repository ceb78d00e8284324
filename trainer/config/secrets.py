"""Keeps secrets out of everything that we write."""

import functools
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

import yaml

from trainer.config.schema.placement import PlacementConfig
from trainer.config.tree import Tree, to_tree

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"(^|_)(secret|passphrase|credentials?|authorization|api_?key)(_|$)|(password|passwd)(_|$)"
    r"|(access|private|account|wandb)_?key|(^|(auth|access|api|hf|hub|session|bearer)_?)token$",
    re.IGNORECASE,
)
_SHORT_FOR_PASSWORD = re.compile(r"(^|_)(pass|pwd)$", re.IGNORECASE)
# As in `two_pass` and `forward_pass`.
_OTHER_PASS = re.compile(
    r"(^|_)(n|num|one|two|single|multi|first|second|last|forward|backward|low|high|band|by|per)_pass$",
    re.IGNORECASE,
)
# A colon in a URL's authority starts a password, unless it is a port's or an IPv6 address's.
_USER = r"(?!\[)[^/:\s]*:(?!(?:\d+|\$\{?\w+\}?)(?:[/?#\s]|$)|//)"
# Nobody escapes a password, so it may hold `@` and `/`. It ends at the URL's last `@`.
_URL_USER = re.compile(rf"(?<=://)(?:{_USER}|(?<!ssh://)[^/@\s]+(?=@))(?:(?!://)\S)*(?=@)")
# A value that is just a URL may have spaces in its password too.
_WHOLE_URL_USER = re.compile(rf"\A([\w+.:-]+://){_USER}(?:(?!://).)*(?=@\S*\Z)")
_URL_QUERY = re.compile(
    r"(?<=[?&])[\w-]*(?:token|sig|key|secret|credential)[\w-]*=[^&\s]+", re.IGNORECASE
)
# In a signed URL, even the policy and the key's name are part of the grant.
_SIGNED_QUERY = re.compile(
    r"(://[^\s?]*\?)(?:[^\s&]*&)*?(?:[\w-]*signature|sig|__token__|hmac)=[^\s'\"]*", re.IGNORECASE
)
# As in a query or a connection string, where a password may be short, quoted or in braces.
_PASSWORD = re.compile(
    r"""((?<![\w-])(?:password|passwd|(?-i:[Pp]wd))=|(?<=[?&;])(?:pwd|pass)=|--password[ ]+(?!-)"""
    r"""|authorization["']?:[ ]*["']?(?:bearer|basic|token)[ ]+)"""
    r"""(?!["']?[$`<]|(?:None|null|true|false)\b|[/~])(?:'.*?'|".*?"|\{.*?\}|[^\s&])[^\s&]*""",
    re.IGNORECASE,
)
# As in a shell line or a flag. A value that starts with `$` refers to a secret, as does a path.
_ASSIGNMENT = re.compile(r"""(?<![\w-])([\w-]+)=(?!["']?[$`/~<]|\S+\.json\b)[^\s&]{8,}""")
_SHORTEST_SECRET = 8  # Shorter values of variables are flags such as "true".
_SHORTEST_IN_CONFIG = 4
# The secret values of the configs that this process has seen.
_known_secrets: set[str] = set()


def remember_secrets(value: Any, key: str = "") -> None:
    """Registers a config's secrets, so that `scrub` removes them if an error quotes one."""
    if isinstance(value, dict):
        for name, inner in value.items():
            remember_secrets(inner, key if _is_secret(key) else str(name))
    elif isinstance(value, list):
        for item in value:
            remember_secrets(item, key)
    elif _is_secret(key) and type(value) in (str, int) and len(str(value)) >= _SHORTEST_IN_CONFIG:
        _known_secrets.update({str(value), repr(str(value))[1:-1]})
    elif isinstance(value, str):
        for user in _URL_USER.finditer(value):
            _remember_password(user[0].partition(":")[2], value[user.end() :])


def _remember_password(password: str, rest: str) -> None:
    """Also registers its parts, which a client that splits the URL elsewhere takes for the host."""
    host = re.split(r"[:/?\s]", rest)[0]
    parts = re.split(r"[@/?#]", password)
    forms = [password, unquote(password), *parts, *[parts[-1] + host] * (len(parts) > 1)]
    remember_secrets(forms, "password")


def scrub(text: str) -> str:
    """`text` without credentials in URLs, and without the values of secret keys and variables."""
    # Or taking out a known part would hide from the patterns where the rest of a password ends.
    text = _URL_USER.sub(REDACTED, text)
    for secret in sorted(_known_secrets, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    return _without_credentials(text)


def _without_credentials(text: str) -> str:
    for name in filter(is_secret_variable, os.environ):
        if len(value := os.environ.get(name, "")) >= _SHORTEST_SECRET:
            text = text.replace(value, REDACTED)
    text = _URL_USER.sub(REDACTED, _WHOLE_URL_USER.sub(rf"\1{REDACTED}", text))
    text = _SIGNED_QUERY.sub(rf"\1{REDACTED}", text)
    text = _ASSIGNMENT.sub(_without_secret, _PASSWORD.sub(rf"\1{REDACTED}", text))
    return _URL_QUERY.sub(REDACTED, text)


def _without_secret(assignment: re.Match[str]) -> str:
    """Redacts the value of a `name=value` match if the name is a secret's.

    Lower-case names get the narrower test: too many end in `_key` or `_token` without being secret.
    """
    name = assignment[1]
    secret = is_secret_variable(name) if name.isupper() else _is_secret(name)
    return f"{name}={REDACTED}" if secret else assignment[0]


@functools.cache
def is_secret_variable(name: str) -> bool:
    """Whether an environment variable of this name is taken to hold a secret."""
    if name == "PWD":  # The working folder.
        return False
    return _is_secret(name) or name.upper().endswith(("_TOKEN", "_KEY"))


def redact(value: Any, key: str = "", clean: Callable[[str], str] = scrub) -> Any:
    """`value` without what lies under a secret key. `clean` is applied to all other text."""
    if isinstance(value, dict):
        return {k: redact(v, key if _is_secret(key) else str(k), clean) for k, v in value.items()}
    if isinstance(value, list):
        return [redact(item, key, clean) for item in value]
    # A small number under a key that ends in `pass` is a number of passes, not a password.
    is_pass_count = type(value) is int and value < 1000 and _SHORT_FOR_PASSWORD.search(key)
    if _is_secret(key) and value is not None and not isinstance(value, bool) and not is_pass_count:
        return REDACTED
    return clean(value) if isinstance(value, str) else value


def public_tree(config: PlacementConfig) -> Tree:
    """The config as a tree, with its secrets redacted."""
    return redact_config(to_tree(config))


def redact_config(tree: Tree) -> Tree:
    """Redacts the secrets in a config tree.

    Unlike `scrub`, it does not look for their values under other keys: a weak password may also be
    a word in a path, which the stored config has to keep.
    """
    return redact(tree, clean=_without_credentials)


def public_yaml(config: PlacementConfig) -> str:
    """The config as YAML, with its secrets redacted."""
    return yaml.safe_dump(public_tree(config), sort_keys=False, allow_unicode=True)


@functools.cache
def _is_secret(key: str) -> bool:
    key = re.sub(r"[-.]", "_", key).lstrip("_")
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", key)
    if words.lower().endswith(("_file", "_path", "_dir")):
        return False
    password = _SHORT_FOR_PASSWORD.search(words) and not _OTHER_PASS.search(words)
    return bool(_SECRET_NAME.search(key) or _SECRET_NAME.search(words) or password)
