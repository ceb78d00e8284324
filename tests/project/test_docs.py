"""The docs' commands work, their links lead somewhere, and they list what is public."""

import re
import shlex
import shutil
import sys

import pytest
from testbed.helpers import DEFAULTS, ROOT, TINY, command

import trainer
from launch import cli

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
assert len(PAGES) > 1, "docs/ has no pages"
# These need a cluster, a download, a placeholder filled in, or a minute.
NOT_QUICK = (
    r"run\.dir=/shared|download=true|HuggingFace|google-bert|community/gpt2|my_code|RUN_DIR|--rehearse"
    r"|:CORPUS|openai/whisper| (/shared/)?runs/(first|tuned|flags|radio)"
)


def commands(page):
    for block in re.findall(r"```bash\n(.*?)```", page.read_text(), re.S):
        for line in block.replace("\\\n", " ").splitlines():
            if line.startswith("pitstop ") and not re.search(NOT_QUICK, line):
                yield shlex.split(line, comments=True)[1:]


def links(page):
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())


def test_commands_and_links_are_found():
    assert any(any(commands(page)) for page in PAGES)
    assert any(map(links, PAGES))


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda page: page.name)
def test_a_pages_quick_commands_work(page, corpus, tmp_path, monkeypatch):
    """Training is cut to two steps, and a job is only rendered."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    for name in ("input.txt", "my_text/a.txt", "my_notes/a.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(corpus, name)
    added = {
        "train": [*DEFAULTS, "train.steps=2", "eval.samples=8"],
        "parity": ["--steps=2"],
        "submit": ["--dry-run"],
    }
    for name, *words in commands(page):
        words = [word.replace("REGISTRY", "registry").replace("CLAIM", "claim") for word in words]
        # As in an active environment. The tests' fork server would not see a new PATH.
        words = [sys.executable if word == "python" and name == "exec" else word for word in words]
        end = words.index("--") if "--" in words else len(words)
        line = [name, *words[:end], *added.get(name, []), *words[end:]]
        assert cli.main(line) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_interface_page_lists_every_command_flag_and_name(capsys):
    page = (ROOT / "docs" / "interface.md").read_text()
    assert cli.main(["--help"]) == 0
    assert not re.search(r"[(']'|launch\.", capsys.readouterr().out)
    for name in cli._COMMANDS:
        with pytest.raises(SystemExit):
            cli.main([name, "--help"])
        options = capsys.readouterr().out.partition("\noptions:")[2]
        (row,) = re.findall(rf"^\| `{name}` .*", page, re.M)
        row = row.replace("CONFIG", "--config-dir --config-name") + " --help"
        assert set(re.findall(r"^  (?:-h, )?(--[\w-]+)", options, re.M)) == set(
            re.findall(r"--[\w-]+", row)
        )
    assert all(re.search(rf"`(trainer\.)?{name}`", page) for name in trainer.__all__)


@pytest.mark.slow
def test_the_gpu_benchmark_runs_in_miniature(tmp_path):
    small = (*TINY, "model.kv_heads=2", "model.hidden=32", "model.vocab_size=64")
    done = command(sys.executable, ROOT / "benchmarks" / "mfu.py", *small, cwd=tmp_path)
    assert re.findall(r"^\| (\w[\w ]*) \| \d", done.stdout, re.M)[:2] == ["Pitstop", "Plain loop"]
    assert "`ARGS=model=qwen3_30b_a3b` | 12,040 |" in done.stdout
