"""Checkpoints on a real CephFS and a stricter mount, on real S3 servers, and on a full disk."""

import contextlib
import sys
import time
import uuid
from pathlib import Path

import pytest
from botocore.exceptions import ClientError
from testbed.helpers import PITSTOP, Run, assert_identical, the_error, until
from testbed.hosts import Host
from testbed.stores import minio, s3, seaweedfs

from launch import cli
from trainer.checkpoint.storage import FileSystem
from trainer.checkpoint.storage.s3 import S3
from trainer.run.lease import Lease, LeaseWatcher, Superseded

pytestmark = pytest.mark.cluster


@pytest.fixture
def host(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Host("alone", tmp_path, stack)


@pytest.fixture
def ceph(host, tmp_path):
    """Two independent client mounts of one file system, on `host`."""
    home = tmp_path / "ceph"
    cluster = uuid.uuid4()
    data = {f"{daemon}_data": home / daemon for daemon in ("mon", "osd", "mds")}
    mounts = [home / "a", home / "b"]
    for folder in (*data.values(), *mounts):
        folder.mkdir(parents=True)
    settings = data | {
        **{f"auth_{who}_required": "none" for who in ("cluster", "service", "client")},
        **{"fsid": cluster, "mon_host": "v2:127.0.0.1:3300", "public_addr": "127.0.0.1"},
        **{"osd_objectstore": "memstore", "osd_pool_default_size": 1},
        **{"osd_crush_chooseleaf_type": 0, "mon_allow_pool_size_one": "true"},
        **{"mon_data_avail_crit": 0, "mon_cluster_log_to_file": "false"},
        **{"run_dir": home, "log_file": home / "$name.log", "admin_socket": '""'},
        # The tests read the mounts from outside the host, where it cannot look up their groups.
        "fuse_set_user_groups": "false",
    }
    (home / "conf").write_text("[global]\n" + "".join(f"{k} = {v}\n" for k, v in settings.items()))
    env = {"CEPH_CONF": str(home / "conf"), "PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}

    def ceph(*words):
        return host.run(*words, env=env).stdout

    monitors = ("--addv", "a", "[v2:127.0.0.1:3300]", "--fsid", cluster, home / "map")
    ceph("monmaptool", "--create", *monitors)
    ceph("ceph-mon", "--id=a", "--mkfs", "--monmap", home / "map")
    host.start("ceph-mon", "--id=a", "-f", env=env)
    ceph("ceph", "osd", "create")
    ceph("ceph-osd", "--id=0", "--mkfs")
    host.start("ceph-osd", "--id=0", "-f", env=env)
    for pool in ("meta", "data"):
        ceph("ceph", "osd", "pool", "create", pool, 8)
    ceph("ceph", "fs", "new", "shared", "meta", "data")
    host.start("ceph-mds", "--id=a", "-f", env=env)
    until(lambda: "active" in ceph("ceph", "mds", "stat"))
    for mount in mounts:
        host.start("ceph-fuse", "-f", mount, env=env)
        until(lambda m=mount: f" {m} " in Path(f"/proc/{host.init.pid}/mounts").read_text())
    return mounts


@pytest.fixture
def strict(host, tmp_path):
    """Two client mounts of one folder, under the rules that Lustre and BeeGFS document."""
    mounts = [tmp_path / "a", tmp_path / "b"]
    for folder in (tmp_path / "served", *mounts):
        folder.mkdir()
    for mount in mounts:
        host.start(sys.executable, "-m", "testbed.strict_mount", tmp_path / "served", mount)
        until(lambda m=mount: f" {m} " in Path(f"/proc/{host.init.pid}/mounts").read_text(), 20)
    return mounts


@pytest.mark.parametrize("kind", ["ceph", "strict"])
def test_two_nodes_save_and_resume_across_two_mounts(kind, request, host, text, new_run):
    mounts = request.getfixturevalue(kind)
    overrides = (*text, "strategy=fsdp", "train.steps=9", "checkpoint.every=2", "checkpoint.keep=2")
    nodes = ("launch.nodes=2", "launch.address=127.0.0.1", "train.stop_at=6")
    runs = [Run(mount / "run") for mount in mounts]
    supervisors = [host.start(PITSTOP, *run.arguments(*overrides, *nodes)) for run in runs]
    assert [process.wait(240) for process in supervisors] == [0, 0]
    first, second = (Run(host.path(run.path)) for run in runs)
    next(first.checkpoints()[-1].glob("rank1*")).unlink()
    host.run(PITSTOP, *runs[1].arguments(*overrides, ranks=2))
    assert [event["step"] for event in first.events("checkpoint_rejected")] == [6]
    assert cli.main(["verify", str(first.path)]) == 0
    assert [path.name for path in second.checkpoints()] == ["step_00000008", "step_00000009"]
    assert_identical(first, new_run().train(*overrides, ranks=2))


def test_a_node_saves_into_a_folder_that_it_has_just_found_missing(strict, host, tmp_path):
    first, second = (FileSystem(Path(host.path(mount), "new/checkpoints")) for mount in strict)
    fence = Lease.take(tmp_path, 30).fence
    assert second.names() == []
    first.take_over(fence)
    with second.create(f"{first.begin('step')}/shard") as file:
        file.write(b"weights")
    first.commit("step", b"{}")
    assert (tmp_path / "served/new/checkpoints/step/shard").read_bytes() == b"weights"


@pytest.mark.parametrize("fault", ["No space left on device", "Input/output error"])
def test_a_run_outlives_a_disk_that_fails_in_training_and_in_a_restart(
    fault, request, host, text, new_run, tmp_path
):
    if fault.startswith("No space"):
        (disk := tmp_path / "disk").mkdir()
        host.run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk)
        run = Run(host.path(disk / "run"))
        cause = Path(host.path(disk / "filler"))
    else:
        disk, _ = request.getfixturevalue("strict")
        run = Run(tmp_path / "served" / "run")
        cause = tmp_path / "served.broken"

    @contextlib.contextmanager
    def failing():
        with contextlib.suppress(OSError):
            cause.write_bytes(bytes(8 << 20))
        yield
        cause.unlink()

    overrides = (*text, "task._target_=testbed.faults.Paced", "train.steps=120", "strategy=fsdp")
    settings = ("task.seconds=0.1", "checkpoint.every=10", "launch.max_restarts=1")
    arguments = Run(disk / "run").arguments(*overrides, *settings, "launch.node_timeout=2", ranks=2)
    supervisor = host.start(PITSTOP, *arguments)
    run.advance()
    with failing():
        for warning in ("cannot save step", f"cannot write to {disk}/run: {fault}"):
            until(lambda warning=warning: f"warning: {warning}" in host.output())
    until(lambda: "can be written again" in host.output())
    victim = run.advance()[1]
    with failing():
        host.run("kill", "-9", victim["pid"])
        until(lambda: f"warning: cannot use {disk}/run" in host.output())
        time.sleep(3)
    assert supervisor.wait(120) == 0
    assert "Traceback" not in host.output()
    assert cli.main(["verify", str(run.path)]) == 0
    assert_identical(run, new_run().train(*overrides, ranks=2))


@pytest.fixture(scope="module", params=[seaweedfs, minio])
def s3_server(request, tmp_path_factory):
    with s3(request.param, tmp_path_factory.mktemp("s3")) as (client, _):
        client.mkdir("runs")
        yield client


def before_each(storage, operation, hook):
    """Calls `hook` with the parameters of each such request that the real client sends."""
    storage._fs.s3.meta.events.register(
        f"before-parameter-build.s3.{operation}", lambda params, **_: hook(params)
    )


def deny(_):
    raise ClientError({"Error": {"Code": "AccessDenied", "Message": "Access Denied"}}, "")


def test_parts_have_one_size_and_a_delete_that_is_denied_is_an_error(s3_server, tmp_path):
    storage = S3("s3://runs/c")
    storage.take_over(Lease.take(tmp_path, 30).fence)
    sizes = []
    before_each(storage, "UploadPart", lambda params: sizes.append(len(params["Body"])))
    with storage.create(f"{storage.begin('step_00000001')}/shard") as file:
        for mib in (51, 60, 9):
            file.write(bytes(mib << 20))
    assert sizes == [50 << 20, 50 << 20, 20 << 20]
    storage.commit("step_00000001", b"{}")
    before_each(storage, "DeleteObject", deny)
    with pytest.raises(PermissionError):
        storage.remove("step_00000001")
    assert "step_00000001" in storage.names()


def test_a_run_saves_to_s3_and_resumes_past_damage(s3_server, text, new_run, tmp_path, capsys):
    overrides = (
        *text,
        "model.width=256",
        "train.steps=8",
        "checkpoint.every=2",
        "checkpoint.keep=2",
    )
    remote = (*overrides, "strategy=fsdp", "checkpoint.dir=s3://runs/a")
    run = new_run().train(*remote, "train.stop_at=6", ranks=2)
    assert s3_server.ls("runs/a") == ["runs/a/step_00000004", "runs/a/step_00000006"]
    (file,) = s3_server.glob("runs/a/step_00000006/rank1*")
    s3_server.pipe_file(file, s3_server.cat_file(file)[:-1])
    assert cli.main(["verify", "s3://runs/a"]) == 1
    # What a kill in mid-save leaves.
    s3_server.pipe({"runs/a/.writing_step_00000008": b"", "runs/a/step_00000008/index.json": b"["})
    run.train(*remote, ranks=2)
    assert [event["step"] for event in run.events("checkpoint_rejected")] == [6]
    names = ["damaged_step_00000006", "step_00000006", "step_00000008"]
    assert s3_server.ls("runs/a") == [f"runs/a/{name}" for name in names]
    assert cli.main(["export", str(run.path)]) == 0
    s3_server.get(
        "runs/a/step_00000008", str(run.path / "checkpoints/step_00000008"), recursive=True
    )
    assert_identical(run, new_run().train(*overrides, "strategy=fsdp", ranks=2))
    capsys.readouterr()
    new_run().train(*overrides, "checkpoint.dir=s3://absent/a", code=2)
    assert "s3://absent/a" in the_error(capsys)


def test_a_writer_that_thaws_just_before_its_commit_to_s3_commits_nothing(s3_server, tmp_path):
    old = S3("s3://runs/b")
    new = S3("s3://runs/b")
    before_each(new, "ListMultipartUploads", deny)
    lease = Lease.take(tmp_path, 30)
    old.take_over(lease.fence)
    old.begin("step_00000001")
    check = lease.fence.check

    def check_and_freeze():
        check()
        new.take_over(Lease.claim(LeaseWatcher(tmp_path, 30)).fence)

    lease.fence.check = check_and_freeze
    with pytest.raises(OSError):
        old.commit("step_00000001", b"{}")
    lease.fence.check = check
    with pytest.raises(Superseded):
        old.begin("step_00000002")
    assert not new.names()
