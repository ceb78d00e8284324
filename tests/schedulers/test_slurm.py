"""On a real Slurm, a run ends with the losses of an unbroken one, and no job is left idle."""

import json
import sys

import pytest
import yaml
from testbed.helpers import PITSTOP, ROOT, HeldRun, Run, until
from testbed.hosts import Network
from testbed.slurm_cluster import Slurm

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("slurm")]
AWKWARD = "a b;$(touch x)`y`'\"#é%j*"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("slurm")) as network:
        yield Slurm(network)


@pytest.fixture
def slurm(cluster, tmp_path):
    cluster.repair()
    yield cluster
    cluster.login.run("scancel", "--me")
    for log in tmp_path.glob("*/logs/slurm_*"):
        print(log.read_text()[-6000:])


def submit(slurm, *arguments):
    said = slurm.login.run(PITSTOP, "submit", "slurm", "--json", *arguments).stdout
    return json.loads(said)["id"]


def status(slurm, run):
    return json.loads(slurm.login.run(PITSTOP, "status", "--json", run.path).stdout)


def requeued(slurm, job, count):
    until(lambda: slurm.field(job, "RestartCnt") == str(count), pause=0.5)


def test_a_job_saves_and_requeues_at_its_time_limit_and_when_preempted(slurm, text, tmp_path):
    run = HeldRun(tmp_path, text)
    job = submit(slurm, *run.overrides, "launch.nodes=2", "slurm.time=1h", "slurm.gpus=2")
    run.advance()
    found = status(slurm, run)
    assert (found["state"], found["job"]["id"], found["world_size"]) == ("running", job, 2)
    # That puts the end within slurm.save_seconds.
    slurm.login.run("scontrol", "update", f"job={job}", "TimeLimit=5")
    requeued(slurm, job, 1)
    slurm.login.run("scontrol", "update", f"job={job}", "TimeLimit=60")
    run.assert_saved()
    run.advance()
    slurm.login.run("sbatch", "--partition=urgent", "--nodes=3", "--exclusive", "--wrap=true")
    requeued(slurm, job, 2)
    run.assert_saved()
    run.release()
    assert slurm.end_of(job) == "COMPLETED"
    assert (run.failures(), len(run.events("interrupted"))) == ([], 2)
    assert status(slurm, run)["state"] == "finished"
    run.assert_as_if_unbroken()


def test_without_spares_the_loss_of_a_worker_or_the_batch_host_requeues(slurm, text, tmp_path):
    run = HeldRun(tmp_path, text)
    job = submit(slurm, *run.overrides, "launch.nodes=2")
    for count, batch_host in enumerate((False, True), start=1):
        hosts = run.hosts()
        victim = next(h for h in hosts if (h == slurm.field(job, "BatchHost")) == batch_host)
        slurm.power_off(victim)
        requeued(slurm, job, count)
        slurm.boot()
    run.release()
    assert slurm.end_of(job) == "COMPLETED"
    run.assert_as_if_unbroken()


@pytest.mark.parametrize(
    ("batch_host", "nodes", "end"),
    [
        (False, "launch.spares=1", "COMPLETED"),
        (True, "launch.min_nodes=1", "CANCELLED"),
    ],
)
def test_a_run_goes_on_inside_its_allocation(slurm, text, tmp_path, batch_host, nodes, end):
    run = HeldRun(tmp_path, text)
    job = submit(slurm, *run.overrides, "launch.nodes=2", nodes)
    until(lambda: len(run.hosts()) == 2)
    victim = next(h for h in run.hosts() if (h == slurm.field(job, "BatchHost")) == batch_host)
    slurm.power_off(victim)
    until(lambda: "down" in slurm.login.run("sinfo").stdout and run.failures(), pause=0.5)
    assert victim not in run.hosts()
    run.release()
    # With the batch script gone, cancelling is the only way to end the job.
    assert (slurm.end_of(job), slurm.field(job, "RestartCnt")) == (end, "0")
    assert status(slurm, run)["state"] == "finished"
    run.assert_as_if_unbroken()


def test_where_requeueing_is_forbidden_a_new_job_goes_on_whatever_srun_says(slurm, text, tmp_path):
    """This Slurm has no cgroups, so a function gives srun's answer to a rank's OOM kill."""
    run = HeldRun(tmp_path, text)
    after_oom = 'slurm.setup=set -u; srun() { command srun "$@"; return 1; }'
    directives = "slurm.directives=[--no-requeue,--gpus=4]"
    job = submit(slurm, *run.overrides, "launch.nodes=2", after_oom, directives)
    run.advance()
    slurm.login.run("scancel", "--signal=USR1", job)
    assert slurm.end_of(job) == "FAILED"
    run.assert_saved()
    successor = status(slurm, run)["job"]["id"]
    assert successor != job
    run.release()
    assert slurm.end_of(successor) == "COMPLETED"
    run.assert_as_if_unbroken()


def test_the_last_task_of_an_array_requeues_only_itself(slurm, text, tmp_path):
    run = HeldRun(tmp_path, text)
    script = (ROOT / "slurm" / "train.sbatch").read_text()
    idle_first = "[[ $SLURM_ARRAY_TASK_ID == 0 ]] && exec sleep 600\nexport PITSTOP_JOB"
    (tmp_path / "array.sbatch").write_text(script.replace("export PITSTOP_JOB", idle_first))
    options = ("--parsable", "--array=0-1", "--nodes=1", tmp_path / "array.sbatch")
    job = slurm.login.run("sbatch", *options, *run.overrides).stdout.strip()
    run.advance()
    slurm.login.run("scancel", "--signal=USR1", f"{job}_1")
    requeued(slurm, f"{job}_1", 1)
    assert (slurm.field(f"{job}_0", "State"), slurm.field(f"{job}_0", "RestartCnt")) == (
        "RUNNING",
        "0",
    )


def test_a_job_whose_gpus_torch_cannot_use_fails(slurm, text, tmp_path):
    run = HeldRun(tmp_path, text)
    job = submit(slurm, *run.overrides, "train.device=auto", "slurm.directives=--gpus-per-task=2")
    assert slurm.end_of(job) == "FAILED"
    assert "has GPUs (SLURM_STEP_GPUS=0,1)" in (run.path / "logs" / f"slurm_{job}.log").read_text()
    assert not run.rows()


def test_a_script_of_the_first_release_still_runs(slurm, tmp_path):
    script = (ROOT / "tests" / "released" / "jobs_1" / "train.sbatch").read_text()
    (tmp_path / "old" / "logs").mkdir(parents=True)
    said = slurm.login.run(
        "sbatch", "--parsable", stdin=script.replace("/shared/runs", str(tmp_path))
    )
    assert slurm.end_of(said.stdout.strip()) == "COMPLETED"
    assert Run(tmp_path / "old").step == 5


def test_a_cancelled_job_saves_and_stays_cancelled_and_stop_knows_the_job(slurm, text, tmp_path):
    run = HeldRun(tmp_path, text, AWKWARD)
    overrides = (*run.overrides, "launch.nodes=2", f"wandb.name={AWKWARD}\n\\")
    job = submit(slurm, *overrides, f"slurm.directives=--comment={AWKWARD}\\")
    assert slurm.field(job, "Name") == AWKWARD
    assert slurm.field(job, "Comment") == f"{AWKWARD}\\"
    again = slurm.login.run(PITSTOP, "submit", "slurm", *overrides, code=2)
    assert f"has a job already: Slurm job {job}" in again.stderr
    run.advance(3)
    slurm.login.run("scancel", job)
    assert (slurm.end_of(job), slurm.field(job, "RestartCnt")) == ("CANCELLED", "0")
    run.assert_saved()
    assert status(slurm, run)["state"] == "interrupted"
    assert "saved step" in (run.path / "logs" / f"slurm_{job}.log").read_text()
    stored = yaml.safe_load((run.path / "config.yaml").read_text())
    assert stored["wandb"]["name"] == f"{AWKWARD}\n\\"

    queued = submit(slurm, *overrides, "slurm.directives=--begin=now+1hour")
    assert status(slurm, run)["state"] == "queued"
    slurm.login.run(PITSTOP, "stop", run.path)
    assert slurm.field(queued, "State") == "CANCELLED"


def test_the_demo_passes_a_drill_with_a_lost_node(slurm, tmp_path):
    places = (f"run.dir={tmp_path}/run", f"checkpoint.dir={tmp_path}/saves")
    nodes = ("launch.nodes=2", "launch.node_timeout=3", "strategy=fsdp", "train.device=cpu")
    job = submit(slurm, "--drill", "experiment=demo", *places, *nodes)
    assert (slurm.end_of(job), slurm.field(job, "RestartCnt")) == ("COMPLETED", "0")
    assert [path.name for path in tmp_path.iterdir()] == ["run.drill"]
    log = (tmp_path / "run.drill" / "logs" / f"slurm_{job}.log").read_text()
    assert log.count("the curves agree: all 16 steps are identical") == 1
    assert "Slurm would bring no node back" in log
    (faulted,) = map(Run, tmp_path.glob("run.drill/*/faulted"))
    assert faulted.failures() == [("crash", 1), ("hang", 0), ("node_lost", None)]
    assert [event["source"] for event in faulted.events("resume")] == ["snapshot"] * 3
    assert len({worker["host"] for worker in faulted.workers()}) == 2


def test_a_config_error_in_the_job_is_not_requeued(slurm, text, tmp_path):
    run = HeldRun(tmp_path, text)
    job = submit(slurm, *run.overrides, "launch.nodes=2", "model._target_=testbed.user_code.Absent")
    assert (slurm.end_of(job), slurm.field(job, "RestartCnt")) == ("FAILED", "0")
    assert "Absent does not exist" in (run.path / "logs" / f"slurm_{job}.log").read_text()
    assert status(slurm, run)["state"] == "failed"


def test_slurms_refusal_is_one_line_and_leaves_nothing(slurm, text, tmp_path):
    arguments = (*text, f"run.dir={tmp_path}/a/run", "slurm.partition=nope")
    # The config wins over the variable, which sbatch would prefer.
    variables = {"SBATCH_PARTITION": "main"}
    done = slurm.login.run(PITSTOP, "submit", "slurm", *arguments, code=2, env=variables)
    (line,) = done.stderr.splitlines()
    assert "invalid partition" in line
    assert not list(tmp_path.iterdir())


def test_the_shipped_script_finishes_a_run(slurm):
    script = ROOT / "slurm" / "train.sbatch"
    said = slurm.login.run("sbatch", "--parsable", script, "experiment=demo", "train.steps=20")
    job = said.stdout.strip()
    assert slurm.end_of(job) == "COMPLETED"
    run = Run(slurm.folder / "runs" / job)
    assert (run.step, len({worker["host"] for worker in run.workers()})) == (20, 2)
    assert status(slurm, run)["job"]["state"] == "COMPLETED"


def test_a_script_that_attaches_is_saved_requeued_and_repeats_no_step(slurm, tmp_path):
    run = Run(tmp_path / "run")
    script = ROOT / "examples" / "own_script" / "attached_loop.py"
    command = (sys.executable, script, "--steps=40", "--pause=0.1")
    job = submit(slurm, "launch.nodes=2", "log.every=1", f"run.dir={run.path}", "--", *command)
    until(lambda: run.step)
    slurm.login.run("scancel", "--signal=TERM", job)
    assert (slurm.end_of(job), slurm.field(job, "RestartCnt")) == ("COMPLETED", "1")
    assert not run.failures()
    assert [row["step"] for row in run.lines("metrics.jsonl")] == list(range(1, 41))
    assert [event["source"] for event in run.events("resume")] == ["checkpoint"]


def test_a_script_of_the_users_own_is_requeued_and_resumes(slurm, tmp_path):
    run = Run(tmp_path / "run")
    script = ROOT / "examples" / "own_script" / "torch_ddp.py"
    command = (sys.executable, script, "--steps=60", "--pause=0.1")
    job = submit(slurm, "launch.nodes=2", f"run.dir={run.path}", "--", *command)
    until((run.path / "state.pt").exists)
    slurm.login.run("scancel", "--signal=TERM", job)
    assert (slurm.end_of(job), slurm.field(job, "RestartCnt")) == ("COMPLETED", "1")
    assert not run.failures()
    assert "resuming" in (run.path / "logs" / f"slurm_{job}.log").read_text()
