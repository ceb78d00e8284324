"""No part of a password is stored or shown, and no text drives the terminal."""

import sys

import pytest
from testbed.helpers import command
from testbed.user_code import REGRESSION, Regressor

from launch import cli
from trainer.config.secrets import redact_config

URL = "postgres://u:pa@zq@host/db"
# Sets the window's title, and clears the screen in two ways.
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b2J"


class Connecting(Regressor):
    """Fails as a client does that splits the URL at its first `@`."""

    def __init__(self, url):
        super().__init__()
        self.url = url

    def forward(self, x):
        if self.training and not x.is_meta and in_the_loop():
            raise ValueError(f"{self.url}: no host {self.url.split('@', 1)[1]} {ESCAPES}")
        return super().forward(x)


def in_the_loop():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("training/loop.py"):
        frame = frame.f_back
    return frame is not None


CONNECTING = (*REGRESSION, f"model._target_={__name__}.Connecting", f"model.url='{URL}'")


def assert_harmless(text):
    assert r"no host <redacted>/db \x1b]0;title\x07" in text
    assert not {"\x1b", "\x07", "\x9b"} & set(text)
    assert "zq@" not in text


def test_a_failure_shows_no_password_and_no_escape_code(new_run, capfd):
    run = new_run().train(*CONNECTING, code=1)
    assert cli.main(["status", str(run.path)]) == cli.main(["report", str(run.path)]) == 0
    assert_harmless("".join(capfd.readouterr()))
    assert_harmless(run.log())
    assert run.config()["model"]["url"] == "postgres://<redacted>@host/db"
    assert not [f for f in run.path.rglob("*") if f.is_file() and b"zq@" in f.read_bytes()]


@pytest.mark.slow
def test_neither_does_a_rank_without_a_supervisor(new_run, request):
    arguments = new_run().arguments(*CONNECTING)[1:]
    done = command(sys.executable, "-m", "trainer", *arguments, cwd=request.path.parent, code=1)
    assert_harmless(done.stderr)


def test_bad_input_is_quoted_without_its_escape_codes(new_run, capfd, tmp_path):
    new_run().train(f"data.path='{tmp_path}/\x1b[2J.txt'", code=2)
    assert r"/\x1b[2J.txt" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("text", "stored"),
    [
        ("postgres://u:pa@ss@host:5432/db", "postgres://<redacted>@host:5432/db"),
        ("s3://KEY:se/cr+et@bucket/data", "s3://<redacted>@bucket/data"),
        ("mysql://me@corp.com:p@s/s#w?d@host", "mysql://<redacted>@host"),
        ("postgres://u:two words@host", "postgres://<redacted>@host"),
        ("redis://:pw@a,redis://:p@w@b", "redis://<redacted>@a,redis://<redacted>@b"),
        ("ssh://git:pw@host/repo", "ssh://<redacted>@host/repo"),
        ("https://token@host/repo@v1", "https://<redacted>@v1"),
        (
            "jdbc:mysql://host/db?password=pw&ssl=1",
            "jdbc:mysql://host/db?password=<redacted>&ssl=1",
        ),
        ("host=db password='two words' port=1", "host=db password=<redacted> port=1"),
        ("Server=db;Pwd={p; w}", "Server=db;Pwd=<redacted>"),
        ("login --password pw --quiet", "login --password <redacted> --quiet"),
        ("Authorization: Bearer abc.def", "Authorization: Bearer <redacted>"),
        # As an earlier release has stored the first.
        ("postgres://<redacted>@ss@host:5432/db", "postgres://<redacted>@host:5432/db"),
        ("ssh://git@host:22/repo@v1", None),
        ("hf://datasets/org/name@main", None),
        ("http://host:8080/@me and http://[::1]:80/@me", None),
        ("curl http://host:$PORT/@me --password $SECRET; PWD=here", None),
    ],
)
def test_credentials_are_redacted_whole_and_nothing_else_is(text, stored):
    once = redact_config({"value": text})
    assert once == {"value": stored or text}
    assert redact_config(once) == once, "a resume would take it for another config"
