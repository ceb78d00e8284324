"""Makes a request until it succeeds, is refused, or has failed for too long."""

import contextlib
import random
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

from trainer.config.secrets import scrub
from trainer.data import waiting
from trainer.utils.errors import FatalError, Unavailable, brief

T = TypeVar("T")

_TICK = 0.1
_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
# What is allowed for a try that begins just before the time is up.
_LAST_TRY = 60.0
# After so many seconds, trouble is worth a warning, and a run that has to stop gives up.
_NOTICEABLE = 2.0
_WARNING_SECONDS = 60.0
_warn_at = 0.0


class Missing(Unavailable):
    """The store has no such object."""


class Denied(Unavailable):
    """The store does not accept the credentials, or there are none."""


def persist(
    request: Callable[[], T],
    url: str,
    seconds: float,
    timeout: float,
    gets_on: Callable[[], bool] = lambda: True,
) -> T:
    """Calls `request`, with back-off and jitter for up to `seconds`. Messages name `url`.

    The first try may take `timeout` seconds, and one that follows a time-out twice as long.
    The wait is no hang for as long as the request `gets_on`.
    """
    began = time.monotonic()
    pause = _FIRST_PAUSE
    waiting.allow(seconds + _LAST_TRY)

    def wait(done: threading.Event, limit: float, reason: str) -> bool:
        deadline = time.monotonic() + limit
        while not done.wait(max(0, min(_TICK, deadline - time.monotonic()))):
            if gets_on():
                waiting.still_waiting()
            if waiting.is_stopping() and time.monotonic() - began > _NOTICEABLE:
                raise Unavailable(f"cannot read {url} before the run has to stop: {reason}")
            if time.monotonic() >= deadline:
                return False
        waiting.still_waiting()
        return True

    while True:
        outcome, done = _started(request)
        reason = "the store does not answer"
        if not wait(done, timeout, reason):
            timeout *= 2
        elif error := outcome.exception():
            reason = _passing_reason(error, url)
        else:
            return outcome.result()
        if (spent := time.monotonic() - began) >= seconds:
            raise Unavailable(f"cannot read {url} after data.retry_seconds={seconds:g}: {reason}")
        if spent > _NOTICEABLE:
            _warn(f"cannot read {url}: {reason}; trying again for up to {seconds - spent:.0f} s")
        wait(
            threading.Event(), min(random.SystemRandom().uniform(0, pause), seconds - spent), reason
        )
        pause = min(2 * pause, _LONGEST_PAUSE)


def _started(request: Callable[[], T]) -> tuple[Future[T], threading.Event]:
    """Runs `request` in a thread that can be left behind, as not every library has time-outs."""
    outcome: Future[T] = Future()
    done = threading.Event()

    def run() -> None:
        try:
            outcome.set_result(request())
        except BaseException as error:
            outcome.set_exception(error)
        done.set()

    threading.Thread(target=run, daemon=True).start()
    return outcome, done


def _passing_reason(error: BaseException, url: str) -> str:
    """Describes an error that may pass, and raises any other as one of ours."""
    if isinstance(error, FatalError):
        raise error from None
    # Libraries quote the URL, with its signature.
    reason = scrub(re.sub(r", url=.*|\?\S+", "", brief(error)))
    status = status_of(error)
    if status == 404:
        raise Missing(f"{url} does not exist") from None
    if status in (401, 403):
        raise Denied(
            f"cannot read {url}: access is denied ({reason}); check the credentials or signature"
        ) from None
    if status:
        # S3 reports an idle connection as 400.
        may_pass = status in (408, 429) or status >= 500 or isinstance(error, TimeoutError)
    else:
        # A certificate that is refused is a ValueError too.
        lasting = (ValueError, TypeError, LookupError, ImportError, NotImplementedError)
        may_pass = not isinstance(error, lasting)
    if not may_pass:
        raise Unavailable(f"cannot read {url}: {reason}") from None
    return reason


def status_of(error: BaseException) -> int | None:
    """The HTTP status that `error` stands for. Each library keeps it in another place."""
    for one in _causes(error):
        response: Any = getattr(one, "response", None)
        if isinstance(response, dict):  # botocore
            return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        # The hub and Azure, aiohttp, and gcsfs. A `code` of aiohttp's is no reply's.
        code = getattr(one, "code", None) if type(one).__name__ == "HttpError" else None
        for status in (getattr(response, "status_code", None), getattr(one, "status", None), code):
            if isinstance(status, int) and status >= 300:
                return status
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return 404
    lacks_credentials = re.search("NoCredentials|Authentication", type(error).__name__)
    is_forbidden = str(error).startswith("Forbidden")  # gcsfs raises a bare OSError.
    return 403 if isinstance(error, PermissionError) or lacks_credentials or is_forbidden else None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def _warn(line: str) -> None:
    global _warn_at
    if time.monotonic() >= _warn_at:
        _warn_at = time.monotonic() + _WARNING_SECONDS
        with contextlib.suppress(OSError):
            print(f"warning: {line}", file=sys.stderr, flush=True)
