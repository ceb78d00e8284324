"""Overrides, recipes and users' files compose into one config, or get one clear error."""

import codecs
import runpy
import sys

import pytest
import yaml
from testbed.helpers import PITSTOP, ROOT, command, the_error

from launch import cli
from trainer.config.compose import compose
from trainer.config.overrides import sweep
from trainer.config.schema.custom import Custom
from trainer.config.schema.model import LlamaConfig
from trainer.config.schema.training import ScheduleConfig
from trainer.config.tree import from_tree, to_tree
from trainer.optim.schedule import LearningRate
from trainer.utils.errors import InputError

DATA = "data.path=corpus.txt"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stepz=5", "unknown key train.stepz; did you mean train.steps?"),
        ("+train.stepz=5", "did you mean train.steps?"),
        ("trian.steps=5", "did you mean train.steps?"),
        ("train.lr=0.1", "did you mean optimizer.lr?"),
        ("model.layer=2", "did you mean model.layers?"),
        ("modle=llama", "did you mean model?"),
        ("model=lama", "did you mean model=llama?"),
        ("experiment=shakespear", "did you mean experiment=shakespeare?"),
        ("model.kv_heads=2", "does not apply to model=gpt"),
        ("train.steps=0", "train.steps=0 must be at least 1"),
        ("train.steps=many", "must be a whole number"),
        ("train.steps=2.5", "must be a whole number"),
        ("train.steps=true", "must be a whole number"),
        ("train.steps=1,2", "--multirun"),
        ("train.steps.x=1", "train.steps"),
        ("train=3", "must be a mapping"),
        ("train.stop_at=1001", "past train.steps=1000"),
        ("train.precision=bf61", "did you mean bf16?"),
        ("optimizer.lr=nan", "must be a finite number"),
        ("model.dropout=1", "must be below 1"),
        ("model.heads=3", "model.heads=3 does not divide model.width=128; use 1, 2 or 4"),
        ("checkpoint.every=soon", "such as 90s"),
        ("checkpoint.every=-1", "at least 0"),
        ("data.path=", "data.path is not set"),
        ("data.encoding=klingon", "not a known encoding"),
        ("model=cnn", "cannot read this data"),
        ("run.dir=${nowhere}", "cannot resolve run.dir"),
        ("steps", "key=value"),
        ("--fast", "unrecognized arguments"),
    ],
)
def test_a_bad_override_gets_one_message(override, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["train", DATA, override]) == 2
    assert message in the_error(capsys)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["2024_01", "1e3", "a b/c,d=e (1).txt", "données/[x]", "true"])
def test_a_path_stays_as_typed(path):
    config = compose([f"data.path={path}", f"run.dir={path}"])
    assert (config.data.path, config.run.dir) == (path, path)


def test_overrides_change_a_recipe_and_the_result_survives_a_round_trip():
    overrides = [
        "experiment=shakespeare",
        DATA,
        "model=llama",
        "train.steps=1e4",
        "~optimizer.betas",
    ]
    config = compose([*overrides, "schedule.warmup=${train.global_batch}"])
    assert config.model == LlamaConfig(context=64)
    assert (config.train.steps, config.schedule.warmup) == (10000, 12)
    assert config.optimizer.arguments == {}
    assert from_tree(yaml.safe_load(yaml.safe_dump(to_tree(config)))) == config


def test_a_target_replaces_a_recipes_model_and_keeps_its_context():
    config = compose(["experiment=shakespeare", DATA, "model._target_=my.Net", "model.size=3"])
    assert (config.model, config.context) == (Custom("my.Net", {"size": 3}), 64)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


RECIPE = "# @package _global_\ndefaults:\n  - override /model: llama\ntrain:\n  steps: 77\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("shakespeare.yaml", RECIPE),
        ("shakespeare.yml", RECIPE),
        ("shakespeare.YAML", RECIPE.partition("\n")[2].rstrip()),
        ("shakespeare.yaml", codecs.BOM_UTF8 + RECIPE.replace("\n", "\r\n").encode()),
        ("shakespeare.yaml", RECIPE.encode("utf-16")),
    ],
    ids=["clean", "yml", "no_header", "windows", "utf16"],
)
def test_a_users_recipe_wins_over_ours_of_the_same_name(tmp_path, name, content):
    folder = write(tmp_path, {f"experiment/{name}": content})
    config = compose(["experiment=shakespeare", DATA], folder)
    assert (config.train.steps, config.model.name, config.data.tokenizer) == (77, "llama", "byte")


@pytest.mark.parametrize(
    "defaults",
    [
        "defaults:\n  - model: llama\n  - _self_\n",
        "defaults:\n  - /model: llama\n  - _self_\n",
        "defaults:\n  - override model: llama\n",
        "defaults:\n  - experiment: mine\n  - _self_\n",
        "defaults:\n  - override /experiment: mine\n",
        "model: {name: llama}\n",
    ],
)
def test_a_users_primary_config_may_pick_groups_in_any_of_hydras_ways(tmp_path, defaults):
    files = {"config.yaml": defaults + "train: {steps: 5}\n", "experiment/mine.yaml": RECIPE}
    config = compose([DATA], write(tmp_path, files))
    assert (config.model.name, config.train.steps) == ("llama", 5)


def test_a_nested_group_of_the_primary_config_can_be_picked_anew(tmp_path):
    files = {
        "config.yaml": "defaults:\n  - callbacks/stop: early\n  - _self_\n",
        "callbacks/stop/early.yaml": "_target_: mine.Early\n",
        "callbacks/stop/late.yaml": "_target_: mine.Late\n",
    }
    config = compose(["callbacks/stop=late", DATA], write(tmp_path, files))
    assert config.callbacks.entries["stop"].target == "mine.Late"


def test_a_users_group_file_and_a_recipe_that_extends_ours(tmp_path):
    files = {
        "model/gpt.yaml": "name: gpt\nhidden: 99\n",
        "experiment/longer.yaml": "defaults: [shakespeare, _self_]\ntrain: {steps: 5000}\n",
        "other.yaml": "log: {every: 3}\n",
    }
    config = compose(["experiment=longer", DATA], write(tmp_path, files), "other")
    assert (config.model.hidden, config.log.every) == (99, 3)
    assert (config.train.steps, config.train.global_batch) == (5000, 12)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("train:\n\tsteps: 3\n", "config.yaml, line 2"),
        ("train: {steps: 1}\ntrain: {steps: 2}\n", "duplicate key"),
        ("- 1\n", "must map keys to values"),
        ("train: {stepz: 3}\n", "did you mean train.steps?"),
        ("defaults: [nothing]\n", "nothing"),
        ("#" * (2**20 + 1), "larger than 1 MiB"),
    ],
    ids=["tab", "duplicate", "list", "misspelt", "missing", "huge"],
)
def test_a_bad_config_file_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        compose([DATA], write(tmp_path, {"config.yaml": content}))


def test_a_sweep_is_the_product_of_its_axes():
    jobs = sweep(["a=1,2", "b=[3,4]", "c=range(5,7)"])
    assert jobs == [[f"a={a}", "b=[3,4]", f"c={c}"] for a in (1, 2) for c in (5, 6)]


@pytest.mark.parametrize(
    ("decay", "middle", "end"), [("cosine", 1.7364, 0.2), ("linear", 1.55, 0.2), ("constant", 2, 2)]
)
def test_the_rate_warms_up_and_then_decays(decay, middle, end):
    config = ScheduleConfig(warmup=10, decay=decay, final_ratio=0.1)
    rates = [LearningRate(config, 2.0, 110)(step) for step in (1, 10, 35, 110)]
    assert rates == pytest.approx([0.2, 2, middle, end], abs=1e-4)


def test_help_and_config_errors_do_not_import_torch(tmp_path):
    for arguments, code in ((["--help"], 0), (["train", "--help"], 0), (["train", "x=1"], 2)):
        done = command(
            sys.executable, "-X", "importtime", PITSTOP, *arguments, cwd=tmp_path, code=code
        )
        assert "launch.cli" in done.stderr
        assert " torch" not in done.stderr


def test_generated_files_are_in_step_with_the_schema_and_the_templates():
    for name, make in runpy.run_path(str(ROOT / "docs" / "generate.py"))["FILES"].items():
        assert (ROOT / name).read_text() == make(), f"run make generated for {name}"


@pytest.mark.parametrize(
    "text",
    [
        "a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9)),
        "t: 1:00\nu: " + "[" * 100_000,
        "a0: 1\n" + "".join(f"a{n + 1}: {f'${{a{n}}}' * 9}\n" for n in range(9)),
    ],
    ids=["aliases", "depth", "interpolations"],
)
def test_a_config_that_would_expand_for_minutes_is_refused(tmp_path, text):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(InputError, match="the limit"):
        compose([], str(tmp_path))


@pytest.mark.parametrize("order", [1, -1, None])
def test_groups_that_the_user_chooses_win_over_a_models_recipe(tmp_path, order):
    (tmp_path / "optimizer").mkdir()
    (tmp_path / "optimizer" / "mine.yaml").write_text("lr: 1.0e-5\n")
    picks = ["model=llama_8b", "strategy=fsdp", "optimizer=mine"]
    if order:
        entries = ", ".join(f"{{{pick.replace('=', ': ')}}}" for pick in picks[::order])
        (tmp_path / "config.yaml").write_text(f"defaults: [{entries}, _self_]\n")
    config = compose(["data.path=x", *([] if order else picks)], str(tmp_path))
    assert (config.model.layers, config.strategy.name, config.optimizer.lr) == (32, "fsdp", 1e-5)
    assert config.optimizer.weight_decay == 0.1
