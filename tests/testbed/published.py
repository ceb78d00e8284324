"""Large models as they are published, with files of weights that are holes and so take no room."""

import json
import math

import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

# What their config.json says, where that is not the library's default.
MODELS = {
    "Qwen3-30B-A3B": {
        **{"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128},
        **{"norm_topk_prob": True, "max_position_embeddings": 40960, "rope_theta": 1e6},
    },
    "gpt-oss-120b": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
}
PARAMETERS = {"Qwen3-30B-A3B": 30_532_122_624, "gpt-oss-120b": 116_829_156_672}


def hollow(folder, name):
    config = transformers.AutoConfig.for_model(**MODELS[name])
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    assert model.num_parameters() == PARAMETERS[name]
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tensors = {}
    for key, tensor in revert_weight_conversion(model, model.state_dict()).items():
        if tensor.ndim == 3 and "quantization_config" in MODELS[name]:
            experts, inputs, outputs = tensor.shape
            tensors[f"{key}_blocks"] = ("U8", 1, [experts, outputs, inputs // 32, 16])
            tensors[f"{key}_scales"] = ("U8", 1, [experts, outputs, inputs // 32])
        else:
            tensors[key] = ("BF16", 2, list(tensor.shape))
    header, end = {}, 0
    for key, (dtype, size, shape) in tensors.items():
        offsets = [end, end := end + size * math.prod(shape)]
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    return folder
