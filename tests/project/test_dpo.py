"""The DPO example trains as TRL's `DPOTrainer` does, on each form of its records."""

import json
import math
import random

import pytest
import torch
from testbed.helpers import ROOT, assert_same_curve, the_error
from testbed.hf_models import make_llama

FOLDER = ROOT / "examples" / "recipes"
WORDS = ["box", "this", "lap", "tyres", "fuel", "green", "flag"]
CONTEXT = 40
STEPS = 3


@pytest.fixture(autouse=True)
def in_the_examples_folder(monkeypatch):
    monkeypatch.chdir(FOLDER)
    monkeypatch.syspath_prepend(FOLDER)


def preferences(chat, explicit):
    """Ten records. The context cuts the first one's answer, and all of the second one's."""
    draw = random.Random(0)

    def said(role, words):
        text = "".join(f" {word}" for word in draw.choices(WORDS, k=words))
        return [{"role": role, "content": text}] if chat else text

    for number in range(10):
        prompt = said("user", 50 if number == 1 and explicit else 3)
        chosen, rejected = said("assistant", 4 if number else 50), said("assistant", 2)
        if explicit:
            yield {"prompt": prompt, "chosen": chosen, "rejected": rejected}
        else:
            yield {"chosen": prompt + chosen, "rejected": prompt + rejected}


def recipe(model, records, folder, *more):
    (folder / "pairs.jsonl").write_text("".join(json.dumps(one) + "\n" for one in records))
    return (
        *("--config-dir=configs", "experiment=dpo", f"data.path={folder}/pairs.jsonl"),
        *(f"model.path={model}", f"model.context={CONTEXT}", f"train.steps={STEPS}"),
        # Each step takes all nine training records, so that their order does not matter.
        *("train.global_batch=9", "train.micro_batch=3", "train.clip=0", "optimizer=sgd"),
        *("optimizer.lr=0.05", "optimizer.momentum=0", "schedule.decay=constant"),
        *("schedule.warmup=0", *more),
    )


def their_curve(folder, records, scratch, first_state=None):
    """TRL's losses and gradient norms. Under LoRA it starts from the `lora_A` of `first_state`."""
    import datasets
    import peft
    import transformers
    import trl

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    settings = trl.DPOConfig(
        str(scratch / "trl"),
        **{"max_steps": STEPS, "per_device_train_batch_size": 9, "max_length": CONTEXT},
        **{"optim": "sgd", "learning_rate": 0.05, "lr_scheduler_type": "constant"},
        **{"max_grad_norm": 1e9, "logging_steps": 1, "save_strategy": "no", "report_to": "none"},
        **{"use_cpu": True, "bf16": False, "disable_tqdm": True},
    )
    lora = peft.LoraConfig(r=2, lora_alpha=4, target_modules="all-linear") if first_state else None
    trainer = trl.DPOTrainer(
        model,
        None if lora else reference,
        args=settings,
        train_dataset=datasets.Dataset.from_list(records[:9]),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=lora,
    )
    for name, weight in model.named_parameters():
        if "lora_A" in name:
            weight.data.copy_(first_state[f"model.{name}"])
    trainer.train()
    rows = trainer.state.log_history[:STEPS]
    return {key: [row[key] for row in rows] for key in ("loss", "grad_norm")}


def assert_follows(run, theirs):
    assert theirs["loss"][-1] < theirs["loss"][0] - 1e-3
    for key, values in theirs.items():
        assert run.column(key) == pytest.approx(values, abs=1e-5, rel=1e-5), key


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chat", "explicit"),
    [
        (True, True),
        (True, False),
        (False, True),
        pytest.param(False, False, marks=pytest.mark.soak),
    ],
)
def test_each_form_of_record_gives_trls_curve(chat, explicit, tiny_llama, new_run, tmp_path):
    records = list(preferences(chat, explicit))
    run = new_run().train(*recipe(tiny_llama, records, tmp_path))
    assert_follows(run, their_curve(tiny_llama, records, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "strategy=ddp",
        "strategy=fsdp train.activation_checkpointing=true",
        pytest.param("strategy=fsdp", marks=pytest.mark.soak),
        pytest.param("strategy=deepspeed strategy.zero=3", marks=pytest.mark.soak),
    ],
)
def test_under_lora_the_base_is_the_reference(layout, tiny_llama, new_run, tmp_path):
    records = list(preferences(chat=True, explicit=True))
    lora = ("model.lora_rank=2", "model.lora_alpha=4", "task.reference=nowhere")
    saves = ("checkpoint.every=1", f"checkpoint.keep={STEPS}")
    overrides = recipe(tiny_llama, records, tmp_path, *lora, *saves, *layout.split())
    run = new_run().train(*overrides, ranks=2)
    # `lora_B` starts at zero, so the first step leaves `lora_A` as it was.
    assert run.checkpoints()[0].name == "step_00000001"
    assert_follows(run, their_curve(tiny_llama, records, tmp_path, run.state(0)))


@pytest.mark.slow
def test_adapters_on_experts_are_turned_off_under_fsdp_too(corpus, new_run, tmp_path):
    folder = make_llama(tmp_path / "base", corpus, "mixtral")
    records = list(preferences(chat=True, explicit=True))
    lora = ("model.lora_rank=2", "model.lora_targets=[w1,w2,w3]")
    overrides = recipe(folder, records, tmp_path, *lora)
    run = new_run().train(*overrides, "strategy=fsdp", ranks=2)
    assert_same_curve(run, new_run().train(*overrides))
    # With these adapters left on, the model would be its own reference, and stay at log 2.
    first, *_, last = run.column("loss")
    assert last < first == pytest.approx(math.log(2))


ANSWER = [{"role": "assistant", "content": "box"}]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "lap", "chosen": "box"}, "line 1 is no preference"),
        ({"prompt": "lap", "chosen": ANSWER, "rejected": ANSWER}, "line 1 is no preference"),
        ({"prompt": "lap " * 50, "chosen": "box", "rejected": "fuel"}, "differs within 40 tokens"),
    ],
)
def test_records_that_teach_nothing_are_refused(
    record, message, tiny_llama, new_run, tmp_path, capsys
):
    capsys.readouterr()
    new_run().train(*recipe(tiny_llama, [record] * 10, tmp_path), code=2)
    assert message in the_error(capsys)
