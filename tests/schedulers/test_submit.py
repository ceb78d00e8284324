"""What `pitstop submit` renders, with no scheduler at hand."""

import sys

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st
from testbed.helpers import ROOT, command, the_error
from testbed.jobs import K8S, arriving, config_in_the_job, render
from testbed.user_code import REGRESSION

from launch import cli
from trainer.config.arguments import config_sources, training_parser
from trainer.config.compose import compose, merge_config
from trainer.config.frozen import freeze
from trainer.config.schema.placement import SlurmConfig

AWKWARD = st.text("\\${}()'\"`#%:;&|<>*~!, \n\r\t-aé🏁", max_size=12)


@pytest.mark.parametrize("scheduler", ["slurm", "k8s"])
@settings(max_examples=15)
@given(st.lists(AWKWARD, min_size=1, max_size=8))
@example(["--", "--frozen", "\n#SBATCH --nodes=9", "$(HOME)", ""])
def test_any_argument_of_a_command_arrives_unchanged(scheduler, words):
    assert arriving(scheduler, "--", "echo", *words)[-len(words) - 2 :] == ["--", "echo", *words]


@settings(max_examples=8)
@given(st.lists(AWKWARD, min_size=25, max_size=25))
@example(["${a}", "\\${a}", "\\\\${", "null", "1e3", "2:30", "y", "~"])
def test_any_value_of_a_frozen_config_arrives_unchanged(texts):
    config = compose(REGRESSION)
    config.model.arguments |= {"texts": texts, "weights": {0: float("inf"), "1": 1e-9}}
    _, sections = freeze(merge_config(REGRESSION), lambda _: config)
    assert compose([], frozen=list(sections.values())) == config


@pytest.mark.parametrize("scheduler", ["slurm", "k8s"])
def test_the_job_needs_no_config_file_and_sees_no_later_change(scheduler, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("train: {steps: '${oc.env:STEPS}'}")
    monkeypatch.setenv("STEPS", "77")
    overrides = ("experiment=demo", "strategy=fsdp", "run.dir=/shared/a b")
    arguments = arriving(scheduler, f"--config-dir={tmp_path}", *overrides, "optimizer=sgd")
    expected = compose([*overrides, "optimizer=sgd"], str(tmp_path))
    monkeypatch.delenv("STEPS")
    parsed = training_parser("").parse_intermixed_args(arguments[1:])
    assert compose(parsed.overrides, *config_sources(parsed)) == expected


@pytest.mark.parametrize("scheduler", ["slurm", "k8s"])
def test_a_secret_stays_in_its_variable(scheduler, monkeypatch):
    overrides = (*REGRESSION, "data.token=${oc.env:HUB_TOKEN}", "data.url='u/${data.token}'")
    monkeypatch.setenv("HUB_TOKEN", "not-a-real-secret")
    assert "not-a-real-secret" not in render(scheduler, *overrides)
    arguments = config_in_the_job(scheduler, *overrides).data.arguments
    assert arguments == {"token": "not-a-real-secret", "url": "u/not-a-real-secret"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("slurm train.stepz=1", "did you mean train.steps"),
        ("slurm strategy=fsdp strategy.tp=4 slurm.gpus=2", "multiple of 4"),
        ("slurm launch.nproc=4 slurm.gpus=2", "exceeds slurm.gpus=2"),
        ("slurm launch.nodes=2 slurm.directives=--gpus=3", "does not divide among 2 nodes"),
        ("slurm train.device=cuda", "slurm.gpus is 0"),
        ("slurm data.path=absent.txt", "does not exist"),
        ("slurm slurm.time=soon", "such as 4:00:00"),
        ("slurm slurm.time=2 slurm.save_seconds=120", "leaves nothing"),
        ("slurm slurm.partition=a\nb", "no #SBATCH line"),
        ("slurm run.dir=a\\b", "backslash"),
        ("slurm slurm.directives=exclusive", "--name=value"),
        ("slurm slurm.directives=--nodes=3", "use launch.nodes"),
        ("slurm slurm.setup=WANDB_API_KEY=not-a-real-secret", "holds a secret"),
        ("slurm +optimizer.api_key=abc", "holds a secret"),
        ("slurm slurm.template=absent", "cannot read absent"),
        (f"slurm wandb.name={'x' * 100_000}", "longer than"),
        ("slurm", "sbatch is not on PATH"),
        ("k8s", "kubectl is not on PATH"),
        ("k8s k8s.image=null", "k8s.image is not set"),
        ("k8s run.dir=/tmp/run", "not on the shared volume"),
        ("k8s k8s.name=My_Run", "lower-case"),
        ("k8s k8s.memory=64", "with a unit"),
        ("k8s k8s.env.GITLAB_TOKEN=not-a-real-secret", "secret"),
        ("k8s checkpoint.dir=/tmp/saves", "not on the shared volume"),
        ("slurm slurm.setup=PGPASSWORD=not-a-real-secret", "holds a secret"),
        ("slurm slurm.setup=A=${oc.env:HF_TOKEN}", "use $NAME"),
        ("slurm slurm.directives=--time=5", "use slurm.time"),
        ("pbs", "invalid choice"),
    ],
    ids=lambda text: text[:40],
)
def test_a_bad_job_is_refused_before_anything_is_queued(
    arguments, message, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    scheduler, *overrides = arguments.split(" ")
    assert cli.main(["submit", scheduler, "experiment=demo", *K8S, *overrides]) == 2
    assert message in the_error(capsys)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("scheduler", "override"),
    [
        ("slurm", "slurm.setup=git clone ssh://git@example.invalid/a"),
        ("slurm", "slurm.setup=[ -d /data ]"),
        ("slurm", "slurm.setup=export HF_TOKEN=$(cat token.txt)"),
        ("k8s", "k8s.env.AWS_SHARED_CREDENTIALS_FILE=/shared/aws"),
        ("k8s", "k8s.env.HF_HUB_DISABLE_IMPLICIT_TOKEN=1"),
        ("k8s", "k8s.annotations.vault/inject-secret-db=db/creds"),
    ],
)
def test_a_reference_to_a_secret_is_none(scheduler, override):
    assert override.partition("=")[2] in render(scheduler, "experiment=demo", override)


def test_gpus_decide_ranks_and_cpus_however_they_are_asked_for():
    ways = ("gpus-per-node=h100:8", "gpus-per-task=8", "gpus=h100:8", "gres=tmp:1,gpu:a:6,gpu:b:2")
    for gpus in ("slurm.gpus=8", *(f"slurm.directives=--{way}" for way in ways)):
        assert "--cpus-per-task=32" in render("slurm", "experiment=demo", gpus)
        assert config_in_the_job("slurm", "experiment=demo", gpus).launch.nproc == 8


@pytest.mark.parametrize("flag", ["--hf-token=not-a-real-secret", "--api-key not-a-real-secret"])
def test_a_command_with_a_secret_is_refused(flag, capsys):
    assert cli.main(["submit", "slurm", "--dry-run", "--", "echo", "a", *flag.split()]) == 2
    assert "holds a secret" in the_error(capsys)


@pytest.mark.parametrize(
    ("time", "seconds"),
    [
        ("90", 5400),
        ("2:30", 150),
        ("4:00:00", 14400),
        ("1-12", 129600),
        ("1-0:1", 86460),
        ("2h", 7200),
    ],
)
def test_a_time_limit_reads_as_in_slurm_also_from_yaml(time, seconds, tmp_path):
    (tmp_path / "config.yaml").write_text(f"slurm:\n  time: {time}\n")
    slurm = compose(["experiment=demo"], str(tmp_path)).slurm
    assert slurm.seconds == seconds
    line = next(
        x for x in render("slurm", f"slurm.time={time}", "--", "a").split() if "--time" in x
    )
    assert SlurmConfig(time=line.partition("=")[2]).seconds == seconds


@pytest.mark.parametrize(
    ("runtime", "flag"), [("pyxis", "--container-image=a#b:1"), ("apptainer", "--nv")]
)
def test_a_container_gets_the_working_folder_and_the_run(runtime, flag):
    container = ("slurm.image=a#b:1", f"slurm.runtime={runtime}", "slurm.mounts=/data")
    container += ("checkpoint.dir=/saves",)
    script = render("slurm", "experiment=demo", "run.dir=/runs/a", "slurm.gpus=8", *container)
    assert flag in script
    assert ",/runs/a:/runs/a,/saves:/saves,/data:/data" in script
    assert " pitstop train" in script


@pytest.mark.parametrize(
    ("network", "own", "seen"), [("roce", "", "all"), ("infiniband", "0", "0"), ("auto", "", "")]
)
def test_pyxis_is_asked_for_the_adapters_that_the_run_needs(network, own, seen, tmp_path):
    script = render("slurm", "experiment=demo", "slurm.image=a", f"launch.network={network}")
    srun = 'srun() { printf %s "$MELLANOX_VISIBLE_DEVICES"; }\n'
    variables = {"MELLANOX_VISIBLE_DEVICES": own}
    assert command("bash", "-c", srun + script, cwd=tmp_path, env=variables).stdout == seen


@pytest.mark.cluster
def test_shellcheck_passes_on_rendered_scripts(tmp_path):
    full = ("slurm.setup=[module load cuda, export A=1]", "slurm.image=a.sqsh", "slurm.qos=a b")
    scripts = [
        render("slurm", "experiment=demo", *full, "launch.nodes=4", "launch.min_nodes=2"),
        render("slurm", "experiment=demo", "wandb.name=$a `b` \\n 'c' \\"),
        render("slurm", "--", "sh", "-c", "echo $RANK\n", "~/a", "*"),
    ]
    for number, script in enumerate(scripts):
        (tmp_path / str(number)).write_text(script)
    command("shellcheck", ROOT / "slurm" / "train.sbatch", *tmp_path.iterdir(), cwd=tmp_path)


def test_the_jobset_matches_its_published_schema():
    # Generated from JobSet's OpenAPI schema. It drops a field that it does not know.
    from kubeflow_trainer_api.models import JobsetV1alpha2JobSet

    options = ("k8s.kind=jobset", "k8s.queue=a", "k8s.gpus=8", "k8s.secrets=a", "launch.nodes=4")
    policy, jobset = yaml.safe_load_all(render("k8s", "experiment=demo", *options))
    assert JobsetV1alpha2JobSet.from_dict(jobset).to_dict() == jobset
    pod = jobset["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]
    own = {"matchLabels": pod["metadata"]["labels"]}
    assert policy["spec"]["podSelector"] == own
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]


def test_a_users_template_quotes_by_itself_and_a_mistake_in_it_is_named(tmp_path, capsys):
    template = tmp_path / "mine.j2"
    template.write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\necho ${#x} {{ config.run.dir }}\r\n")
    overrides = ("experiment=demo", "run.dir=/a;b", f"slurm.template={template}")
    assert render("slurm", *overrides) == "#!/bin/bash\necho ${#x} '/a;b'\n"
    template.write_text("\n{{ comand }}")
    assert cli.main(["submit", "slurm", "--dry-run", *overrides]) == 2
    assert "line 2: 'comand' is undefined" in the_error(capsys)


def test_a_login_node_imports_no_torch(tmp_path):
    calls = [["submit", "slurm", "--dry-run", "experiment=demo"], ["status", "."], ["stop", "."]]
    program = (
        f"from launch.cli import main, sys; [*map(main, {calls})]; exit('torch' in sys.modules)"
    )
    assert "#SBATCH" in command(sys.executable, "-c", program, cwd=tmp_path).stdout


def test_a_pod_changes_no_files_owner_and_opens_only_the_port_of_its_metrics():
    def parts(*overrides):
        policy, _, job = yaml.safe_load_all(render("k8s", "experiment=demo", *overrides))
        pod = job["spec"]["template"]["spec"]
        variables = {one["name"]: one.get("value") for one in pod["containers"][0]["env"]}
        return policy["spec"]["ingress"][1:], pod["securityContext"], variables

    opened, security, variables = parts("log.prometheus_port=9400", "k8s.resources={rdma/ib: 1}")
    assert (opened, variables["NVIDIA_VISIBLE_DEVICES"]) == ([], "void")
    assert "fsGroup" not in security
    served = ("log.prometheus_port=9400", "log.prometheus_address=0.0.0.0")
    (rule,), security, variables = parts(*served, "k8s.groups=[5]", "k8s.fs_group=7", "k8s.gpus=8")
    assert rule["ports"] == [{"port": 9400, "protocol": "TCP"}]
    assert (security["supplementalGroups"], security["fsGroup"]) == ([5], 7)
    assert variables["PITSTOP_GPUS"] == "8"
    assert "NVIDIA_VISIBLE_DEVICES" not in variables


def test_a_job_on_another_cluster_is_asked_for_and_cancelled_there(tmp_path, monkeypatch):
    """Several clusters need slurmdbd, which the testbed lacks, so these commands are stand-ins."""
    answers = {"sbatch": "7;far", "squeue": "PENDING|Priority||run", "scancel": ""}
    for name, answer in answers.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "$@" >> $0.log; echo "{answer}"')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    assert cli.main(["submit", "slurm", "experiment=demo", f"run.dir={tmp_path}/run"]) == 0
    assert cli.main(["stop", f"{tmp_path}/run", "--no-wait"]) == 0
    assert (tmp_path / "squeue.log").read_text().startswith("--clusters=far ")
    assert (tmp_path / "scancel.log").read_text() == "--clusters=far 7\n"
