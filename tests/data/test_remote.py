"""Data in a store is the data in a folder, whatever the store does on the way."""

import io
import os
import shutil
import signal
import tarfile
import time
import uuid

import fsspec
import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from testbed import corpora, stores
from testbed.corpora import everything, load
from testbed.faults import kill_after
from testbed.helpers import (
    PITSTOP,
    TINY,
    assert_identical,
    assert_same_curve,
    command,
    meanwhile,
    started,
    the_error,
    torchrun,
    until,
)
from testbed.jobs import config_in_the_job, render
from testbed.stores import Proxy, WebServer

from launch import cli
from trainer.config.schema.data import FilesConfig
from trainer.data import LoadContext, files
from trainer.data.batching.loader import BatchSplit, Loader
from trainer.data.batching.order import SampleOrder
from trainer.data.remote import node_cache, retry
from trainer.data.remote.node_cache import Range
from trainer.utils.errors import InputError, Stale, Unavailable
from trainer.utils.seeds import derive_seed

# Too many to be checked in full at the start, so that each sample takes a request.
TOKENS = 3 * 5_600_000
RECIPE = (*TINY, "data=tokens", "data.vocab_size=256", "train.global_batch=16", "eval.samples=8")
SIGNED = {
    "aws": "X-Amz-Credential=AKIA%2Fs3&X-Amz-Security-Token=GRANT&X-Amz-Signature=GRANT",
    "google": "X-Goog-Algorithm=GOOG4-RSA-SHA256&X-Goog-Signature=GRANT",
    "azure": "sv=2024-11-04&se=2030-01-01T00%3A00%3A00Z&skoid=GRANT&sig=a%2BGRANT%3D",
    "cloudfront": "Policy=GRANT_&Signature=a~GRANT__&Key-Pair-Id=GRANT",
}


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


@pytest.fixture
def own_cache(tmp_path):
    return f"data.node_cache={tmp_path}/node"


@pytest.fixture
def web(tmp_path):
    (tmp_path / "served").mkdir()
    with WebServer(tmp_path / "served") as server:
        yield server


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    tokens = np.random.default_rng(0).integers(0, 256, TOKENS, np.uint16)
    for number, part in enumerate(np.array_split(tokens, 3)):
        corpora.llmc(folder / f"{number}.bin", part)
    return folder


def find(url, **keys):
    return files.find("data.path", url, ("**/*",), LoadContext(), config=FilesConfig(**keys))


def moved(overrides, folder, url):
    return [str(one).replace(f"path={folder}", f"path={url}") for one in overrides]


def assert_same_data(remote, local):
    assert remote.info == local.info
    for ours, theirs in ((remote.train, local.train), (remote.val, local.val)):
        assert len(ours) == len(theirs)
        indices = np.arange(len(theirs))
        torch.testing.assert_close(
            ours.batch(indices, 0, 0), theirs.batch(indices, 0, 0), rtol=0, atol=0
        )


def write_images(folder, side=8):
    """24 images of noise in two classes, as a folder for each and as two tar shards."""
    draw = np.random.default_rng(0)
    (folder / "tars").mkdir()
    for label in range(2):
        (here := folder / "folders" / "train" / f"class {label}").mkdir(parents=True)
        with tarfile.open(folder / "tars" / f"{label}.tar", "w") as archive:
            for number in range(12):
                image = here / f"{number:02}.png"
                Image.fromarray(draw.integers(0, 256, (side, side, 3), np.uint8)).save(image)
                archive.add(image, f"{label}-{image.name}")
                member = tarfile.TarInfo(f"{label}-{image.stem}.cls")
                member.size = 1
                archive.addfile(member, io.BytesIO(b"%d" % label))
    return [
        ("model=cnn", "data=images", f"data.path={folder}/folders"),
        ("model=cnn", "data=webdataset", f"data.path={folder}/tars"),
    ]


def in_every_format(folder, corpus):
    lines = corpus.read_text(encoding="utf-8").splitlines(keepends=True)
    documents = ["".join(lines[start : start + 20]) for start in range(0, len(lines), 20)]
    made = corpora.in_each_format(folder, documents, list("".join(documents).encode()), 256)
    del made["datasets"]
    prefix = ("data=tokens", f"data.path={folder}/megatron/2", "data.vocab_size=256")
    return [*made.values(), prefix, *write_images(folder)]


@pytest.mark.xdist_group("hf")
@pytest.mark.parametrize("store", ["web", "memory", "file"])
def test_every_format_equals_its_local_self(store, web, corpus, own_cache):
    formats = in_every_format(web.folder, corpus)
    url = {"web": web.url, "memory": "memory://formats", "file": f"file://{web.folder}"}[store]
    fsspec.filesystem("memory").put(f"{web.folder}/", "/formats", recursive=True)
    for overrides in formats:
        assert_same_data(load(*moved(overrides, web.folder, url), own_cache), load(*overrides))


@pytest.mark.xdist_group("hf")
def test_media_are_found_beside_remote_records(web, tmp_path, own_cache):
    from testbed import media

    model = media.make_model(tmp_path / "model", "llava")
    media.write(web.folder / "chats.jsonl", media.chats(web.folder))
    recipe = ("model=hf", f"model.path={model}", "data=jsonl", "data.val_fraction=0.2", own_cache)
    web.query = SIGNED["azure"]
    remote, local = (
        load(*recipe, f"data.path={path}", f"data.cache={tmp_path}/cache", context=200)
        for path in (f"{web.url}/chats.jsonl?{web.query}", web.folder / "chats.jsonl")
    )
    everywhere = np.arange(len(remote.train))
    assert {one.file.suffix for one in remote.train.remote_ranges(everywhere, 0)} == {".image"}
    assert_same_data(remote, local)
    assert_nowhere(tmp_path / "cache")


def test_a_url_names_files_as_a_path_does(web):
    for name in ("a/x 1.txt", "a-b/x2.txt", "x08.txt", "x09.txt", "x10.TXT", ".hidden/x.txt"):
        (web.folder / name).parent.mkdir(exist_ok=True)
        (web.folder / name).write_text(name)
    for place in ("", "/a", "/x*.txt", "/**/x[ 2]*", "/x{08..09}.txt", "/a/x 1.txt"):
        remote, local = find(web.url + place), find(f"{web.folder}{place}")
        assert files.names(remote) == files.names(local)
        assert [one.read(0, 99) for one in remote] == [one.read_bytes() for one in local]


def test_a_reader_fetches_what_is_read_and_at_most_its_buffer(web):
    content = np.random.default_rng(0).bytes(1 << 20)
    (web.folder / "a").write_bytes(content)
    (file,) = find(f"{web.url}/a")
    web.bytes = 0
    with files.open_binary(file, buffer=1000) as reader:
        reader.seek(-300_000, os.SEEK_END)
        assert reader.read(5000) == content[-300_000:][:5000]
    assert 5000 <= web.bytes <= 6000


def test_throttling_stalls_and_cut_replies_are_retried(web, monkeypatch):
    monkeypatch.setattr("trainer.data.remote.file._TIMEOUT", 0.5)
    monkeypatch.setattr(retry, "_LONGEST_PAUSE", 0.1)
    (web.folder / "a").write_bytes(b"0123456789")
    web.faults.extend([503, 429])
    (file,) = find(f"{web.url}/a")
    web.faults.extend([503, "stall", "cut", 429, "drop", 500])
    assert file.read(2, 8) == b"234567"
    assert not web.faults
    with web.away(503), pytest.raises(Unavailable, match=r"/a after data.retry_seconds=0.3: 503"):
        find(f"{web.url}/a", retry_seconds=0.3)


@pytest.mark.parametrize("content", [b"9876543210", b"01", b""])
def test_an_object_that_has_changed_or_is_cut_is_named(web, content):
    (web.folder / "a").write_bytes(b"0123456789")
    (file,) = find(f"{web.url}/a")
    (web.folder / "a").write_bytes(content)
    os.utime(web.folder / "a", (0, 0))
    with pytest.raises(Stale, match=f"{web.url}/a has changed"):
        file.read(4, 8)


def test_a_server_without_ranges_serves_only_small_files(web):
    web.ranges = False
    (web.folder / "small").write_bytes(b"0123456789")
    (web.folder / "large").write_bytes(bytes(5 << 20))
    assert find(f"{web.url}/small")[0].read(4, 8) == b"4567"
    with pytest.raises(InputError, match="/large ignores Range requests"):
        find(f"{web.url}/large")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.path={}/gone.bin", "/gone.bin does not exist"),
        ("data.path={}/*.npy", "/*.npy does not exist"),
        ("data.path={}/a.bin data.val_path={}/gone", "data.val_path=http"),
        ("data.path={}/a.bin?Signature=GRANT", "/a.bin: access is denied"),
        ("data.path={}/cut.bin", "/cut.bin is cut short"),
        ("data.path=s4://bucket/a", "has an unknown protocol"),
        ("data.path=zip://a::{}/a.zip", "is a chain of file systems"),
        ("data.path=gs://bucket/a", "pip install '.[gcs]'"),
    ],
)
def test_what_cannot_be_read_exits_2(
    overrides, message, web, new_run, own_cache, capsys, monkeypatch
):
    monkeypatch.setattr("importlib.util.find_spec", hiding("gcsfs"))
    web.query = ""
    for name in ("a.bin", "cut.bin"):
        corpora.llmc(web.folder / name, range(200))
    os.truncate(web.folder / "cut.bin", 1100)
    given = (*RECIPE, own_cache, *overrides.replace("{}", web.url).split())
    if "denied" in message:
        new_run().train(*given, code=2)
    else:
        assert cli.main(["prepare", *given]) == 2
    line = the_error(capsys)
    assert message in line and "GRANT" not in line


def hiding(module):
    from importlib.util import find_spec

    return lambda name, *rest: None if name == module else find_spec(name, *rest)


def test_torchvision_refuses_a_url(web):
    with pytest.raises(InputError, match="data=torchvision reads only folders"):
        load("model=cnn", "data=torchvision", f"data.path={web.url}/mnist")


def assert_nowhere(folder):
    written = [file for file in folder.rglob("*") if file.is_file()]
    assert written
    assert not [file for file in written if b"GRANT" in file.read_bytes()]


def test_a_signed_url_is_not_kept_and_a_new_one_resumes(web, corpus, new_run, tmp_path, capfd):
    (web.folder / "a.txt").write_bytes(corpus.read_bytes())
    recipe = (*TINY, "train.steps=4", f"data.cache={tmp_path}/cache")
    run = new_run()
    web.query = SIGNED["aws"]
    run.train(*recipe, f"data.path={web.url}/a.txt?{web.query}", "train.stop_at=2")
    web.query = SIGNED["cloudfront"]
    web.bytes = 0
    with_password = web.url.replace("://", "://me:GRANT@")
    run.train(*recipe, f"data.path={with_password}/a.txt?{web.query}")
    assert web.bytes == 1, "it was tokenised again"
    run.assert_resumed_at(2)
    assert cli.main(["eval", str(run.path), f"data.path={web.url}/a.txt?{web.query}"]) == 0
    assert cli.main(["train", f"run.dir={run.path}"]) == 2
    out, err = capfd.readouterr()
    assert "data.path held a secret" in err and "GRANT" not in out + err
    assert_nowhere(run.path)
    assert_nowhere(tmp_path / "cache")
    assert_identical(run, new_run().train(*recipe, f"data.path={corpus}"))


@pytest.mark.parametrize("kind", SIGNED)
def test_a_job_gets_a_signed_url_only_through_a_variable(kind, monkeypatch, capsys):
    url = f"https://store.invalid/a.txt?{SIGNED[kind]}"
    assert cli.main(["submit", "slurm", "--dry-run", f"data.path={url}"]) == 2
    assert "data.path holds a secret" in the_error(capsys)
    monkeypatch.setenv("CORPUS", url)
    assert "GRANT" not in render("slurm", "data.path=${oc.env:CORPUS}")
    assert config_in_the_job("slurm", "data.path=${oc.env:CORPUS}").data.path == url


def test_the_nodes_cache_is_bounded_private_and_never_wrong(web, tmp_path):
    content = np.random.default_rng(0).bytes(1 << 20)
    (web.folder / "a").write_bytes(content)
    (file,) = find(f"{web.url}/a", node_cache=f"{tmp_path}/node", node_cache_gib=2**-13)
    for begin in range(0, len(content), 10_000):
        wanted = Range(file, begin, min(begin + 5000 + begin % 7 * 999, file.size))
        assert node_cache.read(wanted) == content[wanted.begin : wanted.end]
    (kept,) = (tmp_path / "node").iterdir()
    assert kept.stat().st_size <= 1 << 17 and kept.stat().st_mode & 0o077 == 0
    with web.away(403):
        assert node_cache.read(wanted) == content[wanted.begin : wanted.end]
    with kept.open("r+b") as damaged:
        damaged.seek(kept.read_bytes().index(content[wanted.begin : wanted.end]))
        damaged.write(b"torn")
    assert node_cache.read(wanted) == content[wanted.begin : wanted.end]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_fetches_its_own_samples_ahead_and_once(workers, shards, own_cache):
    with WebServer(shards) as web:
        keys = ("data=tokens", "data.vocab_size=256", f"data.path={web.url}")
        source = load(*keys, own_cache, "data.node_cache_gib=0").train
        loader = Loader(source, None, BatchSplit(1, 2, 2), len, 0, torch.device("cpu"), workers)
        web.bytes = 0
        web.requests.clear()
        batches = loader.batches(0, 80, 8)
        first = next(batches)
        until(lambda: len(web.requests) >= 40)
        rows = torch.cat([m.inputs for batch in (first, *batches) for m in batch.micro_batches])
    tokens = np.fromfile(shards / "0.bin", "<u2", 80 * 12, offset=1024)
    assert rows.flatten().tolist() == tokens.reshape(10, 2, -1)[:, 1].flatten().tolist()
    assert (len(web.requests), web.bytes) == (40, 40 * 13 * 2)


def test_a_second_start_asks_only_for_the_listing(shards, tmp_path):
    with WebServer(shards) as web:
        keys = ("data=tokens", "data.vocab_size=256", f"data.path={web.url}/")
        first = load(*keys, "data.node_cache_gib=0")
        web.requests.clear()
        assert load(*keys, "data.node_cache_gib=0").info == first.info
    assert sorted(web.requests) == [("/", None), *((f"/{n}.bin", "bytes=0-0") for n in range(3))]


@pytest.mark.slow
def test_a_signal_ends_a_start_that_waits_for_the_store(web, new_run, tmp_path):
    data = (*TINY, "data=jsonl", f"data.path={web.url}/a.jsonl")
    line = new_run().arguments(*data, ranks=2)
    with web.away(503), started(PITSTOP, *line, log=tmp_path / "log") as launch:
        until(lambda: web.requests)
        launch.terminate()
        assert launch.wait(60) == 75


def test_a_store_lists_what_a_folder_does(web, monkeypatch):
    """Apache links a name with a colon as ./name, and quotes nothing in it."""
    monkeypatch.setattr(stores.urllib.parse, "quote", lambda name: f"./{name}")
    memory = fsspec.filesystem("memory")
    for name in ("a.jsonl", "2024-01-01T00:00.jsonl", ".ipynb_checkpoints/a.jsonl"):
        (web.folder / "d" / name).parent.mkdir(parents=True, exist_ok=True)
        (web.folder / "d" / name).write_text("{}")
        memory.pipe(f"/listed/d/{name}", b"{}")
    for root in (web.folder, web.url, "memory://listed"):
        found = files.find("data.path", f"{root}/d/**/*.jsonl", (), LoadContext())
        assert files.names(found) == ["2024-01-01T00:00.jsonl", "a.jsonl"]


def test_tar_shards_are_indexed_without_their_images(web, own_cache):
    _, overrides = write_images(web.folder, side=160)
    size = sum(file.stat().st_size for file in web.folder.glob("tars/*"))
    data = load(*moved(overrides, web.folder, web.url), own_cache)
    assert web.bytes < 0.2 * size
    for source in (data.train, data.val):
        source.batch(np.arange(len(source)), 0, 0)
    assert web.bytes < 1.1 * size


@pytest.mark.xdist_group("hf")
def test_a_mixture_with_masks_gives_the_local_curve_and_ranks_share_what_they_fetch(
    shards, corpus, tiny_llama, new_run, own_cache
):
    def recipe(path):
        sources = (
            f"{{web: {{name: tokens, path: '{path}', weight: 3}}, "
            f"own: {{name: text, path: {corpus}}}}}"
        )
        mixture = ("data=mixture", f"data.sources={sources}", f"data.tokenizer={tiny_llama}")
        steps = ("train.steps=6", "train.global_batch=16", "eval.samples=8", "loader.workers=0")
        return (*TINY, *mixture, "data.mask_documents=true", own_cache, *steps)

    with WebServer(shards) as web:
        assert cli.main(["prepare", *recipe(web.url)]) == 0
        web.latency = 0.05  # So that both ranks want a range while it is in flight.
        web.requests.clear()
        run = new_run().train(*recipe(web.url), "strategy=fsdp", "strategy.tp=2", ranks=2)
    samples = [one for one in web.requests if one[1] not in (None, "bytes=0-0")]
    assert 6 * 12 <= len(samples) == len(set(samples))
    assert_same_curve(run, new_run().train(*recipe(shards)))


def test_a_loader_that_is_really_stuck_is_still_a_hang(shards, new_run, own_cache):
    run = new_run()

    def freeze_the_loader():
        (rank,) = run.advance(4)
        (loader,) = psutil.Process(rank["pid"]).children()
        loader.suspend()

    limits = ("launch.hang_timeout=1", "launch.max_restarts=0", "train.steps=9999")
    with WebServer(shards) as web, meanwhile(freeze_the_loader):
        run.train(*RECIPE, f"data.path={web.url}", own_cache, *limits, code=1)
    assert run.failures() == [("hang", 0)]


@pytest.mark.parametrize("launcher", ["pitstop", pytest.param("torchrun", marks=pytest.mark.slow)])
def test_ranks_wait_without_a_verdict_for_one_whose_request_stalls(
    launcher, shards, new_run, own_cache, monkeypatch
):
    recipe = (*RECIPE, "train.steps=60", "eval.every=0", "launch.hang_timeout=1")
    # Each rank reads its half of a batch, so this is a sample of rank 1's in step 41.
    order = SampleOrder(len(load(*RECIPE, f"data.path={shards}").train), derive_seed(0, "train"))
    token = 12 * int(order.indices(40 * 16 + 8, 40 * 16 + 9)[0]) % (TOKENS // 3)
    with WebServer(shards) as web:
        answer = web.answer

        def hold_one(request):
            if request.headers.get("Range", "").startswith(f"bytes={1024 + 2 * token}-"):
                until(lambda: run.step >= 39)
                time.sleep(4)
            return answer(request)

        monkeypatch.setattr(web, "answer", hold_one)
        run = new_run()
        keys = (*recipe, f"data.path={web.url}", own_cache)
        if launcher == "torchrun":
            command(*torchrun(2, "-m", "trainer", *run.arguments(*keys, ranks=2)[1:]), cwd=None)
        else:
            run.train(*keys, ranks=2)
    assert not run.failures()
    assert run.lines("ledger.jsonl")[-1]["seconds"]["data_wait"] > 2


def test_a_long_outage_is_waited_out_and_a_rewritten_shard_ends_the_run(
    web, shards, new_run, own_cache, capsys
):
    shutil.copytree(shards, web.folder, dirs_exist_ok=True)
    run = new_run()

    def go_away_and_change():
        run.advance()
        with web.away(503):
            until(run.failures)
        until(lambda: run.events("resume"))
        run.advance()
        corpora.llmc(web.folder / "new", np.zeros(TOKENS // 3))
        (web.folder / "new").replace(web.folder / "1.bin")

    limits = ("data.retry_seconds=0.2", "launch.max_restarts=0", "train.steps=9999")
    with meanwhile(go_away_and_change):
        run.train(*RECIPE, f"data.path={web.url}", own_cache, *limits, code=2)
    last = capsys.readouterr().err.splitlines()[-1]
    assert f"{web.url}/1.bin has changed" in last and f"saved at step {run.step}" in last
    unbroken = new_run().train(
        *RECIPE, f"data.path={shards}", limits[-1], f"train.stop_at={run.step}"
    )
    assert run.column("loss") == unbroken.column("loss")


def test_a_stop_during_an_outage_loses_no_step(shards, new_run, own_cache, tmp_path):
    run = new_run()
    with WebServer(shards) as web:
        keys = (*RECIPE, f"data.path={web.url}", own_cache, "train.steps=9999")
        line = run.arguments(*keys, "checkpoint.every=9999", ranks=2)
        with started(PITSTOP, *line, log=tmp_path / "log") as supervisor:
            run.advance()
            with web.away(503):
                until(lambda: "trying again for up to" in (tmp_path / "log").read_text())
                supervisor.send_signal(signal.SIGTERM)
                assert supervisor.wait(120) == 75
    assert int(run.checkpoints()[-1].name[5:]) == run.step


@pytest.fixture(scope="module")
def bucket(request, tmp_path_factory):
    """A client of a real server, a proxy through which Pitstop reads, and a bucket's URL."""
    kind = getattr(request, "param", stores.minio)
    # A process keeps its connection to a bucket, so each server's has another name.
    url = f"s3://{uuid.uuid4().hex}"
    with (
        stores.s3(kind, tmp_path_factory.mktemp("s3")) as (client, port),
        Proxy(port) as proxy,
        pytest.MonkeyPatch.context() as patch,
    ):
        client.mkdir(url)
        patch.setenv("AWS_ENDPOINT_URL", proxy.url)
        yield client, proxy, url


@pytest.mark.cluster
def test_every_format_in_s3_equals_its_local_self(bucket, corpus, tmp_path, own_cache):
    client, _, url = bucket
    (folder := tmp_path / "formats").mkdir()
    formats = in_every_format(folder, corpus)
    client.put(f"{folder}/", f"{url}/formats", recursive=True)
    for overrides in formats:
        remote = load(*moved(overrides, folder, f"{url}/formats"), own_cache)
        assert_same_data(remote, load(*overrides))
    signed = client.sign(f"{url}/formats/llmc32/a.bin")
    tokens = ("data=tokens", "data.vocab_size=256", own_cache)
    remote, local = (load(*tokens, f"data.path={one}") for one in (signed, folder / "llmc32"))
    assert everything(remote.train).equal(everything(local.train))


@pytest.mark.cluster
def test_a_listing_has_every_page_and_no_request_for_each_object(bucket):
    client, proxy, url = bucket
    client.pipe({f"{url}/many/{number:04}": b"%d" % number for number in range(1010)})
    for place in ("many", "many/*", "many/{0000..1009}"):
        proxy.requests.clear()
        proxy.faults.extend([None, 503])
        found = find(f"{url}/{place}")
        assert [file.name for file in found] == [f"{number:04}" for number in range(1010)]
        assert len(proxy.requests) < 10
    assert found[-1].read(0, 4) == b"1009"


@pytest.mark.cluster
@pytest.mark.parametrize("bucket", [stores.minio, stores.seaweedfs], indirect=True)
def test_s3_names_what_is_changed_cut_missing_or_denied(bucket, new_run, monkeypatch, capsys):
    client, proxy, url = bucket
    client.pipe(f"{url}/one/a.txt", b"0123456789")
    (file,) = find(f"{url}/one")
    proxy.faults.extend([503, 429, "cut", "drop", 503])
    assert file.read(4, 8) == b"4567"
    for content in (b"9876543210", b"01"):
        client.pipe(f"{url}/one/a.txt", content)
        with pytest.raises(Stale, match=f"{url}/one/a.txt has changed"):
            file.read(4, 8)
    new_run().train(*TINY, f"data.path={url}/two", code=2)
    assert f"data.path={url}/two does not exist" in the_error(capsys)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    new_run().train(*TINY, f"data.path={url}/one", code=2)
    assert "access is denied" in the_error(capsys)


@pytest.mark.cluster
def test_token_files_in_s3_give_the_local_curve_across_a_kill_and_an_outage(
    bucket, shards, new_run, own_cache, tmp_path
):
    client, proxy, url = bucket
    client.put(f"{shards}/", f"{url}/tokens", recursive=True)
    recipe = (*RECIPE, "train.steps=80", "eval.every=40")
    run = new_run()

    def go_away():
        until(lambda: run.events("resume") and run.step > 4)
        with proxy.away():
            # The ranks first use up what they have fetched ahead.
            until(lambda: (step := run.step) and not time.sleep(1) and step == run.step)
            time.sleep(4)

    faults = (*kill_after(2, tmp_path), "checkpoint.every=40", "launch.hang_timeout=2")
    slow = ("task._target_=testbed.faults.Paced", "task.seconds=0.02")
    with meanwhile(go_away):
        run.train(
            *recipe,
            *slow,
            f"data.path={url}/tokens",
            own_cache,
            *faults,
            "train.stop_at=70",
            ranks=2,
        )
    assert run.failures() == [("crash", 1)] and not run.events("straggler")
    assert run.lines("ledger.jsonl")[-1]["seconds"]["data_wait"] > 2
    run.train(*recipe, *slow, f"data.path={shards}", ranks=2)
    assert_identical(run, new_run().train(*recipe, *slow, f"data.path={shards}", ranks=2))
