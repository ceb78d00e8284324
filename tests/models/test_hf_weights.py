"""A model's files are read and written by rows, with the values that `transformers` gives."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from testbed import sweep

from launch import cli
from trainer.checkpoint.export import weights as export_weights
from trainer.checkpoint.export.hf_files import as_saved
from trainer.config.schema.model import HFModelConfig
from trainer.data import DataInfo
from trainer.distributed.shards import TensorShard
from trainer.models import hf, initial
from trainer.models.hf import fresh, stored
from trainer.models.spec import spec_of
from trainer.utils.errors import InputError


def built(folder, **keys):
    return hf.build(HFModelConfig(path=str(folder), context=12, **keys), DataInfo(""))


def read_in_thirds(model):
    """The model's state, as three ranks would read it."""
    state = {}
    for name, tensor in model.state_dict().items():
        state[name] = torch.empty(tensor.shape) if tensor.is_meta else tensor
        known = dict(model.named_parameters())
        for rank in range(3 if tensor.is_meta and name in known else 0):
            shard = TensorShard.whole(tensor.shape)
            shard = shard.chunk(0, rank, 3) if tensor.ndim else shard
            if shard.numel:
                initial.fill(model, 0, name, shard.holding(state[name][shard.slices()]))
        if tensor.is_meta and name not in known:
            del state[name]
    return state


def assert_as_loaded(ours, folder, auto="AutoModelForCausalLM", **options):
    theirs = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32, **options)
    theirs = theirs.state_dict()
    torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, rtol=0, atol=1e-20)


def check_both_ways(kind, folder):
    model = built(sweep.make(folder, kind), auto_class=sweep.auto_class(kind))
    assert all(parameter.is_meta for parameter in model.parameters())
    state = read_in_thirds(model)
    assert_as_loaded(state, folder, sweep.auto_class(kind))
    lazy = {
        name: stored.LazyTensor(t.shape, t.dtype, lambda a, b, t=t: t[a:b] if t.ndim else t)
        for name, t in state.items()
    }
    written = {name: tensor.whole() for name, tensor in as_saved(model, lazy).items()}
    torch.testing.assert_close(written, load_file(folder / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gemma3", "qwen3_5_moe", "hrm_text"])
def test_files_that_need_converting(kind, tmp_path):
    check_both_ways(kind, tmp_path)


@pytest.mark.soak
@pytest.mark.parametrize("kind", sweep.documented())
def test_the_files_of_each_architecture(kind, tmp_path):
    check_both_ways(kind, tmp_path)


def test_a_rank_reads_only_its_own_experts(tmp_path, monkeypatch):
    sizes = []
    read = stored._read
    monkeypatch.setattr(stored, "_read", lambda *a: sizes.append((r := read(*a)).numel()) or r)
    model = built(sweep.make(tmp_path, "qwen3_moe"))
    name = "model.layers.1.mlp.experts.gate_up_proj"
    shard = TensorShard.whole(model.get_parameter(name).shape).chunk(0, 1, 4)
    assert not sizes
    initial.fill(model, 0, name, shard.holding(torch.empty(shard.size)))
    assert sum(sizes) == shard.numel


def requantised(folder, quantisation, change):
    tensors = load_file(folder / "model.safetensors")
    for key in list(tensors):
        tensors |= change(key, tensors.pop(key))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(settings | {"quantization_config": quantisation})
    )
    return folder


def in_fp8(key, weight):
    if not key.endswith("proj.weight"):
        return {key: weight}
    scales = torch.rand([-(-size // 8) for size in weight.shape]) / 8
    return {key: (8 * weight).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}


def in_mxfp4(key, weight):
    if weight.ndim < 3:
        return {key: weight}
    shape = (len(weight), weight.shape[2], weight.shape[1] // 32)
    blocks, scales = torch.randint(256, (*shape, 16)), torch.randint(120, 124, shape)
    return {f"{key}_blocks": blocks.byte(), f"{key}_scales": scales.byte()}


FP8 = {"quant_method": "fp8", "weight_block_size": [8, 8]}


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_a_quantised_base_is_read_as_the_library_dequantises_it(
    kind, tmp_path, new_run, corpus, monkeypatch
):
    quantisation, change, options = {
        "qwen3_moe": (FP8, in_fp8, transformers.FineGrainedFP8Config(dequantize=True)),
        "gpt_oss": ({"quant_method": "mxfp4"}, in_mxfp4, transformers.Mxfp4Config(dequantize=True)),
    }[kind]
    folder = sweep.make(tmp_path / "model", kind, intermediate_size=64, vocab_size=256)
    state = read_in_thirds(built(requantised(folder, quantisation, change)))
    assert_as_loaded(state, folder, quantization_config=options)

    model = ("model=hf", f"model.path={folder}", "model.context=12", "optimizer.lr=1e-30")
    data = ("data=text", f"data.path={corpus}", "data.tokenizer=byte", "eval.every=0")
    run = new_run().train(*model, *data, "train.steps=1", "train.global_batch=2")
    assert cli.main(["export", str(run.path)]) == 0
    monkeypatch.setattr(export_weights, "_PART", 100_000)
    assert cli.main(["export", str(run.path)]) == 0
    assert not (run.path / "hf" / "model.safetensors").exists()
    assert "quantization_config" not in (run.path / "hf" / "config.json").read_text()
    assert_as_loaded(state, run.path / "hf")


@pytest.mark.parametrize(("grid", "block"), [((3, 2), [8, 8]), ((20, 1), None), ((), None)])
def test_fp8_scales_by_block_by_row_or_for_the_tensor(grid, block, tmp_path):
    """DeepSeek has a weight whose last block is short, which the library's dequantiser refuses."""
    weight, scales = torch.randn(20, 12).to(torch.float8_e4m3fn), torch.rand(grid)
    save_file({"weight": weight, "weight_scale": scales}, tmp_path / "file")
    quantisation = (
        {"config_groups": {"all": {"weights": {"block_structure": block}}}} if block else {}
    )
    tensors = stored.dequantised(stored.in_file(tmp_path / "file"), quantisation)
    factors = torch.kron(scales, torch.ones(8, 8))[:20, :12] if block else scales
    assert list(tensors) == ["weight"]
    assert tensors["weight"].rows(5, 19).equal((weight.float() * factors)[5:19])


def test_another_quantisation_is_refused_by_name(tmp_path):
    folder = requantised(sweep.make(tmp_path, "llama"), {"quant_method": "awq"}, in_fp8)
    with pytest.raises(InputError, match="is quantised with awq"):
        built(folder)


@pytest.mark.parametrize(
    ("kind", "lazily"), [("qwen3_moe", True), ("gpt2", True), ("mamba", True), ("rwkv", False)]
)
def test_large_random_weights_are_drawn_by_rows_as_the_library_would(
    kind, lazily, tmp_path, monkeypatch
):
    monkeypatch.setattr(fresh, "_LARGE", 1000)
    model = built(sweep.make(tmp_path, kind), pretrained=False)
    assert any(parameter.is_meta for parameter in model.parameters()) == lazily
    ours = read_in_thirds(model)
    theirs = transformers.AutoModelForCausalLM.from_config(sweep.tiny_config(kind))
    for name, weight in theirs.named_parameters():
        if weight.numel() >= 1000:
            assert ours[name].std() == pytest.approx(weight.std().item(), rel=0.15), name
            assert (ours[name] == 0).equal(weight == 0), name
    initial.materialise(model, 0, torch.device("cpu"))
    torch.testing.assert_close(ours, {name: model.state_dict()[name] for name in ours})


@pytest.mark.slow
def test_deepseek_at_full_size_is_built_and_tried_without_memory(tmp_path):
    transformers.DeepseekV3Config(num_hidden_layers=5).save_pretrained(tmp_path)
    model = built(tmp_path, pretrained=False)
    assert model.model.layers[4].mlp.experts.gate_up_proj.shape == (256, 4096, 7168)
    assert sum(p.numel() for p in model.parameters() if not p.is_meta) < 1e6
    assert spec_of(model).obstacles == {}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v3", "minimax_m2"])
def test_a_routers_bias_outlasts_training_and_export_in_16_bits(kind, tmp_path, new_run, corpus):
    folder = sweep.make(tmp_path / "model", kind, vocab_size=256)
    model = ("model=hf", f"model.path={folder}", "model.context=12", "train.precision=bf16")
    data = ("data=text", f"data.path={corpus}", "data.tokenizer=byte", "eval.every=0")
    layout = ("strategy=fsdp", "strategy.ep=2", "train.steps=2", "train.global_batch=2")
    run = new_run().train(*model, *data, *layout, ranks=2)
    assert cli.main(["export", str(run.path), "--dtype=bf16"]) == 0
    before, after = (load_file(place / "model.safetensors") for place in (folder, run.path / "hf"))
    name = max(name for name in before if name.endswith("e_score_correction_bias"))
    assert before[name].any()
    torch.testing.assert_close(after[name], before[name], rtol=0, atol=0)
    assert after["lm_head.weight"].dtype == torch.bfloat16
