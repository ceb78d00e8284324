"""The report, as a browser shows it."""

import json
import random
import shutil

import pytest
from testbed.helpers import meanwhile

from launch import cli

HOSTILE = "<img src=x onerror=document.title='broken'>\x1b[2J"


@pytest.fixture(scope="module")
def show():
    from playwright.sync_api import sync_playwright

    quiet = ["--disable-gpu", "--disable-quic", "--disable-background-networking"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)

        def open_page(file):
            page = browser.new_page()
            requests = []
            errors = []
            page.on("request", lambda request: requests.append(request.url))
            page.on("console", lambda message: errors.append(message.text))
            page.goto(file.as_uri())
            assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]
            assert not errors
            return page

        yield open_page


def append(run, name, rows):
    with (run.path / name).open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def test_it_works_on_a_live_run_and_on_a_crashed_one_with_torn_lines(text, new_run, capsys):
    run = new_run()
    fault = ("task.how=raise", "task.at=8", "task.rank=0", "launch.max_restarts=0")

    def look():
        run.advance(2)
        assert cli.main(["report", str(run.path)]) == cli.main(["status", "-w", str(run.path)]) == 0

    with meanwhile(look):
        run.train(*text, "task._target_=testbed.faults.Paced", "task.seconds=0.3", *fault, code=1)
    shown = capsys.readouterr().out
    assert shown.index(": running") < shown.index(" left\n  ") < shown.index(": failed")
    append(run, "events.jsonl", [{"time": 1e9, "event": "unhealthy", "rank": 0, "reason": HOSTILE}])
    for file in run.path.glob("*.jsonl"):
        file.write_text(file.read_text() + '{"step": 9, "ti')
    assert cli.main(["report", str(run.path)]) == cli.main(["status", str(run.path)]) == 0
    assert "\x1b" not in capsys.readouterr().out
    page = (run.path / "report.html").read_text()
    assert "flat tyre" in page
    assert "<img src=x" not in page


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_runs_are_overlaid_and_their_names_stay_text(text, new_run, show, tmp_path):
    fault = (
        "task._target_=testbed.faults.Paced",
        "task.how=kill",
        "task.at=7",
        f"task.marker={tmp_path}/a",
    )
    first = new_run().train(*text, *fault, "train.steps=12", "checkpoint.every=6", ranks=2)
    second = new_run().train(*text, "train.steps=8").path.rename(tmp_path / HOSTILE[:-4])
    assert cli.main(["report", str(first.path), str(second)]) == 0
    page = show(first.path / "report.html")
    sections = ["The latest validation metrics", "How the configs differ", "run0", HOSTILE[:-4]]
    assert page.locator("h2").all_inner_texts() == sections
    titles = page.locator(".chart h3").all_inner_texts()
    assert titles[1:4] == ["val_accuracy", "Gradient norm, before clipping", "Learning rate"]
    assert page.locator(".chart polyline").count() == 8
    assert f"{first.column('val_accuracy')[-1]:.4f}" in page.locator("table").nth(1).inner_text()
    assert page.locator(".timeline rect.failures").count() == 1
    assert "SIGKILL" in page.locator("table.alerts").inner_text()
    assert page.locator("img").evaluate_all("all => all.map(i => i.naturalHeight)") == [2, 1]
    assert page.locator(".bar .recovery").bounding_box()["width"] > 5


@pytest.mark.slow
@pytest.mark.xdist_group("browser")
def test_a_million_steps_on_512_ranks_stay_under_5_mb(text, new_run, show):
    run = new_run().train(*text, "train.steps=1")
    draw = random.Random(0)
    start = run.rows()[0]["time"]
    rows = (
        {
            "step": n,
            "time": start + n,
            "loss": 9 * n**-0.1 + draw.random(),
            "tokens_per_s": draw.random(),
        }
        for n in range(2, 10**6 + 1)
    )
    append(run, "metrics.jsonl", rows)
    noise = (
        {"step": n, "time": start + n}
        | {
            key: [draw.randint(50, 99) for _ in range(512)]
            for key in ("own_ms", "watts", "celsius")
        }
        for n in range(0, 10**6, 1000)
    )
    append(run, "health.jsonl", noise)
    events = (
        {"time": start + n, "event": kind, "step": n, "rank": 3, "host": "n1", "reason": "x" * 999}
        for n in range(0, 10**6, 100)
        for kind in ("checkpoint", "failure")
    )
    append(run, "events.jsonl", events)
    assert cli.main(["report", str(run.path)]) == 0
    assert (run.path / "report.html").stat().st_size < 5e6
    page = show(run.path / "report.html")
    assert "1,000,000" in page.locator("table").first.inner_text()
    assert page.locator("img").evaluate_all("all => all.map(i => i.naturalHeight)") == [512] * 3
