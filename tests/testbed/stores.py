"""Stores on the loopback interface: real S3 servers, a web server, and a proxy that misbehaves.

None needs root or a network namespace. So a `Host`, which has its own loopback, cannot reach them.
"""

import contextlib
import html
import http.client
import http.server
import json
import re
import shutil
import socket
import sys
import threading
import time
import urllib.parse
from collections import deque
from pathlib import Path

import pytest

from testbed.helpers import started, until

USER = "pitstop"
SECRET = "not-a-real-secret"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        free = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in free]


def seaweedfs(home):
    """Its command, its port and what it says once it is ready."""
    weed = shutil.which("weed") or Path(sys.prefix, "seaweedfs", "bin", "weed")
    roles = ("master", "volume", "filer", "s3")
    flags = [f"-{role}.port{kind}" for role in roles for kind in ("", ".grpc")]
    ports = dict(zip(flags, free_ports(len(flags)), strict=True))
    keys = {"accessKey": USER, "secretKey": SECRET}
    user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (home / "users.json").write_text(json.dumps({"identities": [user]}))
    options = (
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", f"-dir={home}"),
        *("-s3", f"-s3.config={home}/users.json", "-s3.port.iceberg=0", "-volume.max=50"),
        *("-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"),
        *(f"{flag}={port}" for flag, port in ports.items()),
    )
    return (weed, "server", *options), ports["-s3.port"], "Start Seaweed S3"


def minio(home):
    (port,) = free_ports(1)
    settings = (f"MINIO_ROOT_USER={USER}", f"MINIO_ROOT_PASSWORD={SECRET}", "MINIO_BROWSER=off")
    program = Path(sys.prefix, "minio", "bin", "minio")
    server = ("server", f"--address=127.0.0.1:{port}", f"--certs-dir={home}/certs", home / "data")
    return ("env", *settings, "MINIO_UPDATE=off", program, *server), port, "API: http"


def s3_variables(port):
    """The environment in which a client uses the server or the proxy on `port`, and no other."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": USER,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
    }


@contextlib.contextmanager
def s3(kind, home):
    """Runs `minio` or `seaweedfs`, sets `s3_variables` for it, and yields a client and its port."""
    line, port, ready = kind(home)
    with started(*line, log=home / "log", cwd=home), pytest.MonkeyPatch.context() as patch:
        import s3fs

        for name, value in s3_variables(port).items():
            patch.setenv(name, value)
        until(lambda: ready in (home / "log").read_text())
        yield s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True), port


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        server = self.server
        fault = server.next_fault(self)
        time.sleep(server.latency)
        if fault == "stall":
            server.closing.wait(60)
        if fault in ("stall", "drop"):
            self.close_connection = True
            return
        if isinstance(fault, int):
            code = {403: "AccessDenied", 503: "SlowDown"}.get(fault, "TooManyRequests")
            status, headers, body = fault, {}, f"<Error><Code>{code}</Code></Error>".encode()
        else:
            status, headers, body = server.answer(self)
        self.send_response_only(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        if fault == "cut":
            body = body[: len(body) // 2]
            self.close_connection = True
        if self.command != "HEAD":
            with server.lock:
                server.bytes += len(body)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    """Serves GET and HEAD within a `with` block. It counts the `bytes` of its bodies.

    It lists the `requests`, each as its path and range. Each waits for `latency` seconds, and
    then meets the `outage` or else the next of `faults`, if any: a status such as 503 or 429, or
    "stall", "cut" or "drop".
    """

    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_address[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self.requests = []
        self.bytes = 0
        self.latency = 0.0
        self.outage = None
        self.faults = deque()
        self.lock = threading.Lock()
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.outage = "drop"
        self.closing.set()
        self.shutdown()
        self.server_close()

    def next_fault(self, request):
        with self.lock:
            self.requests.append((request.path, request.headers["Range"]))
            return self.outage or (self.faults.popleft() if self.faults else None)

    @contextlib.contextmanager
    def away(self, fault="drop"):
        """Every request fails in this way for the length of the block."""
        self.outage = fault
        try:
            yield
        finally:
            self.outage = None

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # Clients get killed.
            super().handle_error(request, address)


class WebServer(_Server):
    """Serves a folder with ranges, ETags and index pages. With a `query`, it denies any other."""

    def __init__(self, folder, ranges=True, query=None):
        super().__init__()
        self.folder = Path(folder)
        self.ranges = ranges
        self.query = query

    def answer(self, request):
        name, _, query = request.path.partition("?")
        path = self.folder / urllib.parse.unquote(name).lstrip("/")
        if self.query not in (None, query):
            return 403, {}, b""
        if path.is_dir():
            names = (urllib.parse.quote(one.name) + "/" * one.is_dir() for one in path.iterdir())
            links = (f'<a href="{html.escape(one)}">.</a>' for one in ("../", "?C=N", *names))
            return 200, {"Content-Type": "text/html"}, "\n".join(links).encode()
        if not path.is_file():
            return 404, {}, b""
        size = path.stat().st_size
        headers = {"ETag": f'"{path.stat().st_mtime_ns:x}-{size:x}"'}
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", ""))
        if not (asked and self.ranges):
            return 200, headers, path.read_bytes()
        first, last = int(asked[1]), min(int(asked[2] or size), size - 1)
        if first > last:
            return 416, headers | {"Content-Range": f"bytes */{size}"}, b""
        with path.open("rb") as file:
            file.seek(first)
            body = file.read(last + 1 - first)
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, body


class Proxy(_Server):
    """Passes reads on to the server on `port`. It keeps their Host, so their signatures hold."""

    def __init__(self, port):
        super().__init__()
        self._upstream = port
        self._idle = deque()

    def answer(self, request):
        while True:
            try:
                connection, is_new = self._idle.pop(), False
            except IndexError:
                connection, is_new = http.client.HTTPConnection("127.0.0.1", self._upstream), True
            try:
                connection.request(request.command, request.path, headers=dict(request.headers))
                reply = connection.getresponse()
                body = reply.read()
                break
            except ConnectionError:
                if is_new:
                    raise
        self._idle.append(connection)
        headers = {k: v for k, v in reply.getheaders() if k.lower() != "transfer-encoding"}
        return reply.status, headers, body
