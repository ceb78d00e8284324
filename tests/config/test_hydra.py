"""Configs as people write them for Hydra: its section, its interpolations and its plugins."""

import time
from datetime import datetime

import pytest
import yaml
from testbed.faults import kill_after
from testbed.helpers import DEFAULTS, Run, command, torchrun
from testbed.jobs import config_in_the_job
from testbed.user_code import REGRESSION

from launch import cli
from trainer.config.compose import compose

SHORT = (*REGRESSION, *DEFAULTS, "train.steps=3")
FINE_TIME = "${now:%s.%f}"


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())


def test_hydras_section_names_the_run_and_what_has_no_effect_is_said(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(
        """
        defaults: [_self_, override hydra/job_logging: disabled]
        hydra:
          run: {dir: "out/${hydra.job.name}/${now:%Y}/${train.seed}"}
          job: {name: lap, chdir: true}
          output_subdir: null
          verbose: true
        checkpoint: {dir: "${hydra:runtime.output_dir}/kept"}
        wandb: {name: "${hydra:runtime.choices.model} ${hydra:job.override_dirname}"}
        """
    )
    config = compose(["experiment=demo", "train.seed=4"], str(tmp_path))
    assert config.run.dir == f"out/lap/{datetime.now().year}/4"
    assert config.checkpoint.dir == f"{config.run.dir}/kept"
    assert config.wandb.name == "gpt experiment=demo,train.seed=4"
    assert capsys.readouterr().err == "pitstop: no effect here: hydra.job.chdir, hydra.verbose\n"
    assert compose(["experiment=demo", "run.dir=a"], str(tmp_path)).checkpoint.dir == "a/kept"
    assert compose(["experiment=demo", "hydra.run.dir=b"]).run.dir == "b"
    for here in ("./", "${hydra:runtime.cwd}"):
        assert compose(["experiment=demo", f"hydra.run.dir={here}"]).run.dir is None
    secret = (*REGRESSION, "data.login={api_key: swordfish}")
    assert "swordfish" not in compose(secret, str(tmp_path)).wandb.name


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["wandb.name=${hydra:job.num}"], "hydra.job.num has no value here"),
        (["hydra.job.name=${hydra:job.name}", "wandb.name=${hydra:job.name}"], "refers to itself"),
        (["hydra.run.folder=x"], "folder"),
        (["run.dir=${now:%s}", "launch.nodes=2"], "each node and each requeue"),
        (["-m", "hydra/launcher=submitit_slurm"], "submitit_slurm"),
        (["-m", "--config-dir=.", "hydra/launcher=mine"], "hydra/launcher=mine cannot be used"),
        (["-m", "hydra/sweeper=optuna", "hydra.sweeper.direction=maximize"], "is the opposite"),
    ],
)
def test_what_hydra_cannot_do_here_is_refused(overrides, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hydra" / "launcher").mkdir(parents=True)
    (tmp_path / "hydra" / "launcher" / "mine.yaml").write_text("_target_: hydra_plugins.a.B")
    assert cli.main(["train", *SHORT, *overrides]) == 2
    assert said in capsys.readouterr().err.splitlines()[-1]
    assert [path.name for path in tmp_path.iterdir()] == ["hydra"]


def test_a_run_keeps_its_first_time_and_a_job_that_of_its_submission(new_run):
    before = time.time()
    run = new_run().train(*SHORT, f"wandb.name=at {FINE_TIME}", "train.stop_at=1")
    first = stored(run.path)["wandb"]["name"]
    run.train(*SHORT, f"wandb.name=at {FINE_TIME}")
    assert stored(run.path)["wandb"]["name"] == first
    submitted = config_in_the_job("slurm", *SHORT, f"wandb.name=at {FINE_TIME}").wandb.name
    assert before < float(first[3:]) < float(submitted[3:]) < time.time()


@pytest.mark.slow
def test_torchruns_ranks_and_restarts_agree_on_a_folder_named_for_the_time(tmp_path):
    overrides = (*SHORT, *kill_after(2, tmp_path), f"hydra.run.dir='out/{FINE_TIME}'")
    command(*torchrun(2, "--max-restarts=1", "-m", "trainer", *overrides), cwd=tmp_path)
    (folder,) = (tmp_path / "out").iterdir()
    assert (Run(folder).step, len(Run(folder).events("worker_start"))) == (3, 4)


def test_a_sweep_takes_its_values_and_folders_from_hydras_section(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text(
        "hydra: {sweep: {dir: out, subdir: 'j${hydra.job.num}'},"
        " sweeper: {params: {train.seed: '3,4'}}}"
    )
    assert cli.main(["train", "-m", f"--config-dir={tmp_path}", "--print-config", *SHORT]) == 0
    jobs = yaml.safe_load_all(capsys.readouterr().out)
    assert [(j["run"]["dir"], j["train"]["seed"]) for j in jobs] == [("out/j0", 3), ("out/j1", 4)]


def test_a_group_that_has_to_be_chosen_can_be_swept(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("defaults:\n  - model: ???\ndata: {path: a}")
    sweep = ("-m", f"--config-dir={tmp_path}", "--print-config", "model=gpt,llama")
    assert cli.main(["train", *sweep]) == 0
    jobs = yaml.safe_load_all(capsys.readouterr().out)
    assert [job["model"]["name"] for job in jobs] == ["gpt", "llama"]


@pytest.mark.slow
def test_two_runs_of_one_script_under_torchrun_get_two_times(tmp_path):
    script = "import sys, trainer\nfor _ in range(2): trainer.train(*sys.argv[1:])"
    (tmp_path / "twice.py").write_text(script)
    command(*torchrun(2, "twice.py", *SHORT, "run.dir=out/${now:%s}"), cwd=tmp_path)
    assert [Run(folder).step for folder in (tmp_path / "out").iterdir()] == [3, 3]


@pytest.mark.slow
def test_optunas_sweeper_finds_the_best_of_its_trials(tmp_path):
    plugin = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=3", "hydra.sweeper.n_jobs=1")
    search = ("optimizer.lr=tag(log,interval(1e-3,1e-1))", f"run.dir={tmp_path}")
    assert cli.main(["train", "-m", *SHORT, *plugin, *search]) == 0
    folders = [tmp_path / str(job) for job in range(3)]
    tried = {Run(one).column("val_loss")[-1]: stored(one)["optimizer"]["lr"] for one in folders}
    found = yaml.safe_load((tmp_path / "optimization_results.yaml").read_text())
    assert len(tried) == 3
    assert (found["best_value"], found["best_params"]["optimizer.lr"]) == min(tried.items())
