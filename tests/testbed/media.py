"""Tiny models that see or hear, records for them, and what `transformers` makes of those."""

import json

import numpy as np
import soundfile
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

RATE = 16_000
TRANSCRIBERS = ("whisper", "moonshine")
_TEXT = {
    **{"vocab_size": 288, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 258},
    "initializer_range": 0.1,
}
_VISION = {
    **{"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
}
_SPEECH = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 24}
_BYTES = {byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}


def _tokenizer(*special, **named):
    core = Tokenizer(models.BPE(_BYTES, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<s>", "</s>", "<pad>", *special, *named.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<pad>", extra_special_tokens=named
    )


def _template(placeholder):
    """Like most processors' templates, it takes only lists of parts."""
    return (
        "{% for m in messages %}<s>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ part.text if part.type == 'text' else '{placeholder}' }}}}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<s>assistant\n{% endif %}"
    )


def _idefics3():
    """SmolVLM's family. It cuts an image into tiles, and pads each sample's tiles."""
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    tiles = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    processor = transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes),
        _tokenizer("<global-img>", *tiles),
        image_seq_len=4,
        chat_template=_template("<image>"),
    )
    token = processor.image_token_id
    return processor, {"vision_config": _VISION, "image_token_id": token, "pad_token_id": 258}


def _llava():
    """Its tokenizer opens each text, and its template does not."""
    tokenizer = _tokenizer("<bos>", image_token="<image>")
    opening = [("<bos>", tokenizer.convert_tokens_to_ids("<bos>"))]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<bos> $A", special_tokens=opening
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16),
        tokenizer,
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_template("<image>"),
    )
    return processor, {"vision_config": _VISION, "image_token_index": processor.image_token_id}


def _qwen2_vl():
    """Its patches are one flat list, and its positions have three axes."""
    tokenizer = _tokenizer("<v>", "</v>", image_token="<|image_pad|>", video_token="<|video_pad|>")
    processor = transformers.Qwen2VLProcessor(
        transformers.Qwen2VLImageProcessor(patch_size=4, min_pixels=64, max_pixels=1024),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=_template("<v><|image_pad|></v>"),
    )
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    vision = {"depth": 2, "embed_dim": 16, "hidden_size": 32, "num_heads": 2, "patch_size": 4}
    return processor, {
        "text_config": _TEXT | {"rope_parameters": rope},
        "vision_config": vision,
        "image_token_id": processor.image_token_id,
        "vision_start_token_id": tokenizer.convert_tokens_to_ids("<v>"),
    }


def _gemma3():
    """The tokens of one image attend to each other in both directions."""
    tokenizer = _tokenizer(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    processor = transformers.Gemma3Processor(
        transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16}),
        tokenizer,
        chat_template=_template("<boi>"),
        image_seq_length=4,
    )
    own = {"mm_tokens_per_image": 4, "image_token_index": tokenizer.image_token_id}
    return processor, own | {"vision_config": _VISION | {"vision_use_head": False}}


def _qwen2_audio():
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1),
        _tokenizer("<|audio_bos|>", "<|audio_eos|>", "<|AUDIO|>"),
        chat_template=_template("<|audio_bos|><|AUDIO|><|audio_eos|>"),
    )
    tower = _SPEECH | {"num_mel_bins": 8, "max_source_positions": 50}
    return processor, {"audio_config": tower, "audio_token_index": processor.audio_token_id}


def _whisper():
    special = ["startoftranscript", "en", "zh", "de", "translate", "transcribe", "notimestamps"]
    tokenizer = transformers.WhisperTokenizer(
        _BYTES | {"<|endoftext|>": 256}, [], extra_special_tokens=[f"<|{s}|>" for s in special]
    )
    extractor = transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    decoder = {key.replace("encoder", "decoder"): value for key, value in _SPEECH.items()}
    return transformers.WhisperProcessor(extractor, tokenizer), {
        **_SPEECH | decoder | {"num_mel_bins": 8, "vocab_size": 288, "init_std": 0.1},
        **{"max_source_positions": 50, "max_target_positions": 32, "decoder_start_token_id": 257},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), 256),
        "begin_suppress_tokens": None,
    }


def _moonshine():
    """It hears clips of any length, and its first norm would also hear their padding."""
    processor = transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True), _tokenizer()
    )
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 288}
    for part in ("encoder", "decoder"):
        sizes |= {f"{part}_num_hidden_layers": 1, f"{part}_num_attention_heads": 2}
    return processor, sizes | {"decoder_start_token_id": 256, "pad_token_id": 258}


def auto_class(kind):
    names = dict.fromkeys(TRANSCRIBERS, "SpeechSeq2Seq") | {"qwen2_audio": "Seq2SeqLM"}
    return getattr(transformers, f"AutoModelFor{names.get(kind, 'ImageTextToText')}")


def make_model(folder, kind):
    processor, settings = globals()[f"_{kind}"]()
    settings = settings if kind in TRANSCRIBERS else {"text_config": dict(_TEXT)} | settings
    transformers.logging.disable_progress_bar()  # Tests read standard error.
    torch.manual_seed(0)
    model = auto_class(kind).from_config(transformers.AutoConfig.for_model(kind, **settings))
    for weight in model.parameters():  # Gemma's projection starts at 0, and would hide the image.
        if weight.ndim > 1 and not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def picture(seed, size=(24, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def tone(pitch, seconds=0.5, rate=RATE):
    return np.sin(np.arange(seconds * rate) * 2 * np.pi * pitch / rate).astype(np.float32) / 2


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def turn(role, *parts):
    """A message whose parts are texts, or else given as they are."""
    typed = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": role, "content": typed}


def chats(folder, kind="image"):
    """Six records in TRL's form, with their files: none, one or two for each, over two turns."""
    slot = {"type": kind}
    for number in range(4):
        picture(number, [(24, 16), (16, 32)][number % 2]).save(folder / f"{number}.image", "PNG")
        clip = tone(300 + 200 * number, 0.3 + 0.1 * number)
        soundfile.write(folder / f"{number}.audio", clip, RATE, "FLOAT", format="WAV")
    talks = [
        ([0], [[slot, "What?"], ["A car."]]),
        ([], [["Box?"], ["Box, box."]]),
        # The same answer twice, and once more inside a question.
        ([1, 2], [["Is it?", slot], ["Yes"], [slot, "Yes"], ["Yes"]]),
        ([], [["Tyres?"], ["Soft."], ["Sure?"], ["No."]]),
        ([], [["Gap?"], ["Two seconds."]]),
        ([3, 0], [[slot, "or", slot], ["The first."]]),
    ]
    return [
        {
            "messages": [turn(["user", "assistant"][n % 2], *one) for n, one in enumerate(turns)],
            "images" if kind == "image" else "audio": [f"{number}.{kind}" for number in numbers],
        }
        for numbers, turns in talks
    ]


def their_batch(processor, record, folder):
    """One record as the processor makes it. The answers are found by the template's headers."""
    media = {}
    if record.get("images"):
        media["images"] = [[Image.open(folder / name) for name in record["images"]]]
    if record.get("audio"):
        media["audio"] = [soundfile.read(folder / name)[0] for name in record["audio"]]
    text = processor.apply_chat_template(record["messages"])
    batch = dict(processor(text=[text], **media, return_tensors="pt"))
    tokens = batch["input_ids"][0].tolist()
    header = processor.tokenizer.encode("<s>assistant\n", add_special_tokens=False)
    labels = torch.full((1, len(tokens)), -100)
    for start in range(len(header), len(tokens)):
        if tokens[start - len(header) : start] == header:
            stop = tokens.index(processor.tokenizer.eos_token_id, start) + 1
            labels[0, start:stop] = batch["input_ids"][0, start:stop]
    return batch | {"labels": labels}
