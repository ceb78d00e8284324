"""Pitstop works when installed away from its checkout."""

import shutil
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from testbed.helpers import DEFAULTS, ROOT, Run, command

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_pitstop_train_works_from(source, text, tmp_path):
    checkout = tmp_path / "checkout"
    leave_out = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=leave_out)
    if source == "wheel":
        command(sys.executable, "-m", "pip", "wheel", "--no-deps", checkout, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
        names = zipfile.ZipFile(package).namelist()
        assert {n.split("/")[0] for n in names if ".dist-info" not in n} == {"trainer", "launch"}
        for file in [*checkout.glob("trainer/**/*.py"), *checkout.glob("launch/**/*.py")]:
            assert str(file.relative_to(checkout)) in names
    else:
        identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
        for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "Test"]):
            command("git", *arguments, cwd=checkout)
        package = f"git+file://{checkout}"

    home = tmp_path / "venv"
    venv.create(home, with_pip=True)
    command(home / "bin" / "pip", "install", "--no-deps", package, cwd=tmp_path)
    shutil.rmtree(checkout)
    # Borrows torch and the rest. The .pth files there, our editable install's too, are not read.
    site = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = command(home / "bin" / "python", "-c", "import trainer; print(trainer)", cwd=tmp_path)
    assert str(site) in found.stdout

    recipe = ("experiment=shakespeare", *text, *DEFAULTS, "train.steps=3", "launch.nproc=2")
    command(home / "bin" / "pitstop", "train", *recipe, "run.dir=run", cwd=tmp_path)
    assert Run(tmp_path / "run").column("world_size") == [2, 2, 2]
