"""On a real Kubernetes, a run ends with the losses of an unbroken one, with nobody stepping in."""

import json
import os
import shlex
import shutil

import pytest
import yaml
from testbed.helpers import PITSTOP, ROOT, HeldRun, Run, command, until
from testbed.hosts import Network
from testbed.k8s_cluster import IMAGE, Kubernetes

pytestmark = pytest.mark.xdist_group("k8s")
BASE = (f"k8s.image={IMAGE}", "k8s.volume_claim=pitstop")
AWKWARD = "a b: {c} $(HOME) $$ '\"#é🏁\n- d"

# Loads the verbs library, and the providers for EFA and for NVIDIA's adapters.
_PROBE = """
import ctypes, glob, os
ctypes.CDLL("libibverbs.so.1").ibv_get_device_list
for name in ("efa", "mlx5"):
    (provider,) = glob.glob(f"/usr/lib/*/libibverbs/lib{name}-rdmav*.so")
    assert ctypes.CDLL(provider) and os.path.exists(f"/etc/libibverbs.d/{name}.driver")
    print(name, end=" ")
print(*map(os.getenv, ("NVIDIA_VISIBLE_DEVICES", "NVIDIA_DRIVER_CAPABILITIES", "LD_LIBRARY_PATH")))
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("k8s")) as network:
        yield Kubernetes(network)


@pytest.fixture
def k8s(cluster):
    cluster.repair()
    yield cluster
    print(cluster.kubectl("get", "jobs,pods", "--output=wide"))
    print(cluster.kubectl("logs", "--selector=pitstop/job", "--prefix", "--tail=30", code=None))
    cluster.kubectl("delete", "jobs,pods", "--all", "--force", "--wait=false")


@pytest.fixture
def held(k8s, text, corpus, tmp_path):
    """The pods mount the volume where the tests see it."""
    (folder := k8s.shared / tmp_path.name).mkdir()
    folder.chmod(0o777)
    run = HeldRun(folder, (*text, f"data.path={shutil.copy(corpus, folder)}"))
    run.overrides += (*BASE, f"k8s.mount_path={k8s.shared}")
    return run


def pitstop(k8s, *arguments, **options):
    return k8s.control.run(PITSTOP, *arguments, **options)


def submit(k8s, *overrides):
    return json.loads(pitstop(k8s, "submit", "k8s", "--json", *overrides).stdout)["id"]


def status(k8s, path):
    return json.loads(pitstop(k8s, "status", "--json", path).stdout)


def reaches(k8s, job, *states):
    def state():
        conditions = k8s.get(job)["status"].get("conditions", [])
        return next((one for one in conditions if one["type"] in (*states, "Failed")), None)

    found = until(state, 400, pause=1)
    assert found["type"] in states, found
    return found


def pod(k8s, host_name):
    pods = k8s.get("pods", "--field-selector=status.phase=Running")["items"]
    return next(one for one in pods if one["spec"]["hostname"] == host_name)


@pytest.mark.cluster
def test_a_run_survives_the_deletion_of_pod_0_within_a_budget_of_no_retries(k8s, held):
    k8s.kubectl("create", "secret", "generic", "keys", "--from-literal=MY_TOKEN=not-a-real-secret")
    extras = ("k8s.retries=0", "k8s.secrets=keys", f"wandb.name={AWKWARD}", f"k8s.env.A={AWKWARD}")
    job = submit(k8s, *held.overrides, "launch.nodes=2", *extras)
    first, second = (pod(k8s, name)["metadata"]["name"] for name in sorted(held.hosts()))
    seen = k8s.kubectl("exec", second, "--", "sh", "-c", 'id -u; echo "$MY_TOKEN $A"')
    assert seen == f"1000\nnot-a-real-secret {AWKWARD}\n"
    found = status(k8s, held.path)
    assert (found["state"], found["job"]["id"]) == ("running", job)
    assert "has a job already" in pitstop(k8s, "submit", "k8s", *held.overrides, code=2).stderr
    k8s.kubectl("delete", "pod", first)
    assert len(held.hosts()) == 2
    assert pod(k8s, sorted(held.hosts())[1])["metadata"]["name"] == second
    held.release()
    reaches(k8s, job, "Complete")
    assert (held.failures(), len(held.events("interrupted"))) == ([], 1)
    assert yaml.safe_load((held.path / "config.yaml").read_text())["wandb"]["name"] == AWKWARD
    held.assert_as_if_unbroken()


@pytest.mark.cluster
def test_a_drill_passes_with_a_spare_in_place_of_the_lost_node(k8s, held):
    held.release()
    job = submit(k8s, "--drill", *held.overrides, "launch.spares=1")
    reaches(k8s, job, "Complete")
    (file,) = held.path.parent.glob("run.drill/*/report.json")
    report = json.loads(file.read_text())
    assert [fault["then"] for fault in report["faults"]] == [None, None, "spare"]
    assert (report["ok"], report["curves"]["gap"], held.path.exists()) == (True, 0, False)


@pytest.mark.cluster
def test_a_config_error_fails_the_job_at_once(k8s, held):
    job = submit(k8s, *held.overrides, "launch.nodes=2", "data.path=/absent.txt")
    assert reaches(k8s, job, "Failed")["reason"] == "PodFailurePolicy"
    assert len(k8s.get("pods")["items"]) <= 2
    assert status(k8s, held.path)["state"] == "failed"


@pytest.mark.cluster
def test_the_shipped_manifest_runs_and_status_and_stop_need_no_volume(k8s):
    run = Run(k8s.shared / "runs" / "demo")
    inside = "/shared/runs/demo"
    k8s.kubectl("apply", "--filename", ROOT / "k8s" / "job.yaml")
    run.advance(1)
    assert status(k8s, inside)["job"]["state"] == "Running"
    pitstop(k8s, "stop", inside)
    saved = int(run.checkpoints()[-1].name[5:])
    assert saved == run.events("interrupted")[0]["step"]
    # Shortened. `make test-image` runs it to its end unchanged.
    *others, job = yaml.safe_load_all((ROOT / "k8s" / "job.yaml").read_text())
    job["spec"]["template"]["spec"]["containers"][0]["args"].append(f"train.steps={saved + 10}")
    k8s.kubectl("apply", "--filename=-", stdin=yaml.safe_dump_all([*others, job]))
    reaches(k8s, "job/pitstop-demo", "Complete")
    assert run.events("finish")[0]["complete"]
    assert status(k8s, inside)["state"] == "finished"


@pytest.mark.cluster
def test_the_api_server_accepts_every_option_and_its_refusal_is_one_line(k8s, held):
    options = (
        *("k8s.gpus=8", "k8s.cpus=0.5", "k8s.memory=500Gi", "k8s.shm=64Gi", "k8s.queue=research"),
        *("k8s.resources={rdma/ib: 1}", "k8s.node_selector.kubernetes.io/arch=amd64"),
        "k8s.tolerations=[{key: nvidia.com/gpu, operator: Exists, tolerationSeconds: null}]",
        *("k8s.annotations={a.b/c: 1}", "k8s.pull_secrets=registry", "k8s.service_account=default"),
        *("launch.nodes=64", "launch.min_nodes=60", "launch.spares=2", "launch.network=roce"),
    )
    text = pitstop(k8s, "submit", "k8s", "--dry-run", *held.overrides, *options).stdout
    check = ("apply", "--dry-run=server", "--validate=strict", "--filename=-")
    assert k8s.kubectl(*check, stdin=text).count("created") == 3
    before = k8s.kubectl("get", "services,networkpolicies", "--output=name")
    for mistake, message in [("k8s.queue=no good", "Invalid"), ("k8s.volume_claim=x", "not found")]:
        done = pitstop(k8s, "submit", "k8s", *held.overrides, mistake, code=2)
        (line,) = done.stderr.splitlines()
        assert message in line
    assert k8s.kubectl("get", "services,networkpolicies", "--output=name") == before


@pytest.mark.cluster
def test_a_run_finishes_on_fewer_nodes_after_one_is_powered_off(k8s, held):
    job = submit(k8s, *held.overrides, "launch.nodes=2", "launch.min_nodes=1")
    until(lambda: len(held.hosts()) == 2)
    victim = pod(k8s, held.hosts()[0])["spec"]["nodeName"]
    k8s.power_off(victim)
    until(held.failures)
    assert len(held.hosts()) == 1
    held.release()
    reaches(k8s, job, "SuccessCriteriaMet")
    held.assert_as_if_unbroken()
    assert held.failures() == [("node_lost", None)]
    # What docs/kubernetes.md tells the administrator to do.
    k8s.kubectl("taint", "node", victim, "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute")
    reaches(k8s, job, "Complete")


@pytest.mark.cluster
def test_a_manifest_of_the_first_release_still_runs(k8s):
    k8s.kubectl("apply", "--filename", ROOT / "tests" / "released" / "jobs_1" / "job.yaml")
    (job,) = k8s.get("jobs")["items"]
    reaches(k8s, f"job/{job['metadata']['name']}", "Complete")
    assert Run(k8s.shared / "runs" / "old").step == 5


@pytest.mark.extra
@pytest.mark.timeout(3600)
def test_the_image_of_the_dockerfile_runs_the_job(tmp_path):
    """`BUILD_OPTIONS` go to buildah: a CA bundle for pip, say."""
    root = tmp_path / "root"
    archive = tmp_path / "image.tar"
    packages = "--include=python3,python3-venv,ca-certificates"
    command("debootstrap", "--variant=minbase", packages, "bookworm", root, cwd=tmp_path)
    storage = (f"--root={tmp_path}/store", f"--runroot={tmp_path}/run", "--storage-driver=overlay")
    base = 'c=$("$@" from scratch); "$@" copy $c root /; "$@" config --env PATH=/usr/bin $c'
    isolated = ("unshare", "--mount", "sh", "-ec")
    command(
        *isolated, f'{base}; "$@" commit $c localhost/base', "sh", "buildah", *storage, cwd=tmp_path
    )
    build = (
        *("bud", "--isolation=chroot", "--network=host", "--pull-never"),
        *("--build-arg=BASE_IMAGE=localhost/base", f"--tag=docker-archive:{archive}:{IMAGE}"),
        *shlex.split(os.environ.get("BUILD_OPTIONS", "")),
    )
    command("unshare", "--mount", "buildah", *storage, *build, ROOT, cwd=tmp_path)
    with Network(tmp_path) as network:
        k8s = Kubernetes(network, lends=False)
        for name in ("n2", "n3"):
            k8s.hosts[name].run("ctr", "-n", "k8s.io", "images", "import", archive)
        k8s.kubectl("apply", "--filename", ROOT / "k8s" / "job.yaml")
        reaches(k8s, "job/pitstop-demo", "Complete")
        k8s.kubectl(
            "run", "probe", f"--image={IMAGE}", "--restart=Never", "--", "python", "-c", _PROBE
        )
        until(lambda: k8s.get("pod/probe")["status"]["phase"] in ("Succeeded", "Failed"), pause=1)
        assert (
            k8s.kubectl("logs", "probe") == "efa mlx5 all compute,utility /usr/local/nvidia/lib64\n"
        )
    assert Run(k8s.shared / "runs" / "demo").events("finish")[0]["complete"]
