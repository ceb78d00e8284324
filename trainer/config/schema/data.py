"""The section `data`."""

import difflib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from trainer.config.schema.custom import Custom
from trainer.config.schema.fields import option
from trainer.utils.errors import InputError


@dataclass
class HoldoutConfig:
    """The key of every data format that can hold a part of its samples out for validation."""

    val_from: Literal["spread", "stride", "end"] | None = option(
        None,
        "Which samples are held out if there is no validation data: `spread` over the data and its "
        "classes, `stride` or `end`; null is `spread`, or `end` for running text.",
    )


@dataclass
class NamedClassesConfig:
    """The key of every data format that declares the names of its classes."""

    ignore_class_names: bool = option(
        False, "Keep the data's own numbers for its classes, whatever their names are."
    )


@dataclass
class FilesConfig:
    """The keys of every data format that is read from files."""

    path: str = option(
        "", "A file, a folder, or a pattern such as `web/*.bin`, by path or URL. Required."
    )
    val_path: str | None = option(None, "The validation data, in the same form as `data.path`.")
    val_fraction: float = option(
        0.1, "The share that is held out if there is no validation data.", at_least=0, below=1
    )
    cache: str | None = option(
        None, "The cache's folder; null is `PITSTOP_CACHE`, else `~/.cache/pitstop`."
    )
    split_names: dict[str, Any] = option(
        {},
        "Regular expressions for the names of `train`, `val` and `test`, in place of the usual "
        "words; `{train: .}` trains on every file.",
    )
    retry_seconds: float = option(
        300.0, "For how long a request to a store is tried again.", at_least=0
    )
    node_cache: str | None = option(
        None, "A folder on each node for what it reads by range; null is one in `TMPDIR`."
    )
    node_cache_gib: float = option(
        4.0, "The most that `data.node_cache` holds, in GiB.", at_least=0
    )

    def __post_init__(self) -> None:
        for split, pattern in self.split_names.items():
            if split not in ("train", "val", "test"):
                raise InputError(f"data.split_names.{split} is no split; use train, val or test")
            try:
                re.compile(pattern)
            except (re.error, TypeError):
                raise InputError(
                    f"data.split_names.{split}={pattern} is no regular expression"
                ) from None


@dataclass
class SequenceConfig(FilesConfig):
    """The keys of every data format whose samples are sequences of tokens."""

    tokenizer: str | None = option(
        None, "`byte`, `char`, or a Hugging Face name or folder; null is the model's, else `byte`."
    )
    context: int | None = option(None, "Tokens in a sample; null is `model.context`.", at_least=1)
    mask_documents: bool = option(
        False, "Train each document of a packed sample as if it stood alone."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        name = self.tokenizer or "byte"
        near = difflib.get_close_matches(name.lower(), ["byte", "char"], cutoff=0.7)
        if near and name not in near and not Path(name).exists():
            raise InputError(f"data.tokenizer={name} is not known; did you mean {near[0]}?")


@dataclass
class TokensConfig(SequenceConfig):
    """The keys of `data=tokens`: files that are already tokenised."""

    name: ClassVar[str] = "tokens"
    vocab_size: int | None = option(
        None, "The vocabulary's size; null is the tokenizer's or the model's.", at_least=1
    )
    dtype: Literal["auto", "uint8", "uint16", "uint32", "int64"] = option(
        "auto", "The token type of files without a header; `auto` is `uint16`."
    )


@dataclass
class DocumentsConfig(HoldoutConfig, SequenceConfig):
    """The keys of every data format whose documents are tokenised and packed into samples."""

    packing: Literal["auto", "concat", "whole", "none"] = option(
        "auto",
        "How documents fill samples: `concat`, `whole` or `none`; `auto` is `concat` for text, "
        "else `none`.",
    )


@dataclass
class TextConfig(DocumentsConfig):
    """The keys of `data=text`: plain text files."""

    name: ClassVar[str] = "text"
    pattern: str = option("**/*.txt", "Which files of a folder to read, in either letter case.")
    encoding: str = option("utf-8", "The encoding of files without a byte-order mark.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_encoding(self.encoding)


def _check_encoding(encoding: str) -> None:
    try:
        "a".encode(encoding)
    except LookupError:
        raise InputError(f"data.encoding={encoding} is not a known encoding") from None


@dataclass
class RecordsConfig(DocumentsConfig):
    """The keys of every data format that holds records with named fields."""

    records: Literal["auto", "text", "pairs", "chat", "tokens"] = option(
        "auto",
        "What a record holds: `text`, `pairs`, `chat` or `tokens`; `auto` goes by the first "
        "record's fields.",
    )
    text: str = option("text", "The field that holds a document's text.")
    prompt: str = option("prompt", "The field that holds a pair's prompt.")
    response: str | None = option(
        None, "The field that holds a pair's response; null is `response` or `completion`."
    )
    messages: str = option("messages", "The field that holds a chat's messages.")
    text_pair: str | None = option(None, "For a classifier, the field that holds a second text.")
    label: str | None = option(
        None, "For a classifier, the field that holds the labels; null is `label` or `labels`."
    )
    media_root: str | None = option(
        None,
        "The folder where relative paths of images and audio begin; null is that of the records, "
        "else the working folder.",
    )
    processor: dict[str, Any] = option(
        {}, "Changes to the settings of the processor that prepares images and audio."
    )
    skip_broken: bool = option(False, "Leave broken records out, and count them.")


@dataclass
class StreamingConfig(RecordsConfig):
    """The keys of every data format whose records can be tokenised as training goes."""

    streaming: bool = option(
        False, "Shuffle, tokenise and pack the records as training goes, with no pass beforehand."
    )
    lanes: int = option(
        16, "At how many places a stream is read at once.", at_least=1, at_most=1024
    )
    shuffle_kib: int = option(
        8192, "How much of a stream's text is shuffled together, in KiB.", at_least=1
    )


@dataclass
class JsonlConfig(StreamingConfig):
    """The keys of `data=jsonl`: records in JSON Lines files."""

    name: ClassVar[str] = "jsonl"


@dataclass
class CsvConfig(RecordsConfig):
    """The keys of `data=csv`: records in CSV or TSV files."""

    name: ClassVar[str] = "csv"
    delimiter: str | None = option(
        None, "One character, or `tab`; null is the header's comma, tab, semicolon or bar."
    )
    quoted: bool | None = option(
        None, "Whether quotes enclose cells; null is yes, except in TSV where they do not pair up."
    )
    columns: list[str] = option([], "The names of the columns, for files without a header.")
    encoding: str = option("utf-8", "The encoding of files without a byte-order mark.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_encoding(self.encoding)
        if self.delimiter not in (None, "tab") and not re.fullmatch('[^"\r\n]', self.delimiter):
            raise InputError(f"data.delimiter={self.delimiter} must be one character, or tab")


@dataclass
class ParquetConfig(NamedClassesConfig, StreamingConfig):
    """The keys of `data=parquet`: records in Parquet files."""

    name: ClassVar[str] = "parquet"


@dataclass
class HFDataConfig(NamedClassesConfig, StreamingConfig):
    """The keys of `data=hf`: records in a Hugging Face data set."""

    name: ClassVar[str] = "hf"
    path: str = option("", "A Hugging Face data set, by name or folder. Required.")
    subset: str | None = option(None, "The data set's configuration, if it has several.")
    train_split: str = option("train", "The split to train on.")
    val_split: str | None = option(
        None, "The split to evaluate on; null is `validation` or `test`, if there is one."
    )
    infer_types: bool = option(
        False, "Let `datasets` turn the cells of CSV files into numbers and missing values."
    )


@dataclass
class MixtureConfig:
    """The keys of `data=mixture`: several sources, interleaved by weight."""

    name: ClassVar[str] = "mixture"
    sources: dict[str, Any] = option(
        {}, "The sources by label, each a `data` section with a `name` and a `weight`."
    )
    tokenizer: str | None = option(None, "The tokenizer of the sources that name none.")
    context: int | None = option(None, "Tokens in a sample; null is `model.context`.", at_least=1)
    cache: str | None = option(None, "The cache's folder for the sources that name none.")
    retry_seconds: float | None = option(None, "That of the sources that set none.", at_least=0)
    node_cache: str | None = option(None, "That of the sources that set none.")
    node_cache_gib: float | None = option(None, "That of the sources that set none.", at_least=0)
    mask_documents: bool = option(False, "`data.mask_documents` of the sources that do not set it.")
    streaming: bool = option(False, "`data.streaming` of the sources that do not set it.")

    @property
    def weights(self) -> dict[str, Any]:
        """Each source's own weight, in the order of their labels."""
        sources = sorted(self.sources.items(), key=lambda item: str(item[0]))
        return {
            str(label): values.get("weight", 1) if isinstance(values, dict) else 1
            for label, values in sources
        }


@dataclass
class PixelsConfig(HoldoutConfig):
    """The keys that say how images are resized, augmented and normalised."""

    image_size: int | None = option(
        None,
        "Resize each image to a square with this side; null is a Hugging Face model's own size.",
        at_least=1,
    )
    augment: bool = option(False, "Random crops and horizontal flips while training.")
    transforms: list[dict[str, Any]] = option(
        [], "Transforms, as `_target_`s, that replace resizing and `data.augment` while training."
    )
    mean: float | list[float] | None = option(
        None,
        "Subtracted from pixels in [0, 1]; one number, or three for RGB. Null is a Hugging Face "
        "model's own, else 0.5.",
    )
    std: float | list[float] | None = option(
        None,
        "Divides the pixels after `data.mean` is subtracted. Null is a Hugging Face model's own, "
        "else 0.25.",
        above=0,
    )
    ignore_processor: bool = option(
        False, "Take nothing from a Hugging Face model's image processor, nor its image size."
    )
    background: str | None = option(
        None,
        "The colour behind transparent pixels; null is white. `none` drops the transparency, and "
        "leaves `data=torchvision` its own decoder.",
    )

    @property
    def normalisation(self) -> tuple[float | list[float], float | list[float]]:
        """The mean and the standard deviation, where no image processor gives them."""
        return 0.5 if self.mean is None else self.mean, self.std or 0.25

    def as_processor(self, side: int | None, channels: int = 3) -> dict[str, Any]:
        """The settings of an image processor of `transformers` that does what these keys say."""
        mean, std = (one if isinstance(one, list) else [one] for one in self.normalisation)
        sizes = {"size": {"shortest_edge": side}, "crop_size": {"height": side, "width": side}}
        return (sizes if side else {}) | {
            # Another class may crop by rules of its own, as ConvNeXt's does.
            "image_processor_type": "BitImageProcessor",
            "do_convert_rgb": channels == 3,
            "do_resize": bool(side),
            "resample": 2,  # Bilinear.
            "do_center_crop": bool(side),
            "do_rescale": True,
            "rescale_factor": 1 / 255,
            "do_normalize": True,
            "image_mean": mean * (channels // len(mean)),
            "image_std": std * (channels // len(std)),
        }


@dataclass
class ImageFilesConfig(PixelsConfig, FilesConfig):
    """The keys of every data format that holds encoded images."""

    skip_broken: bool = option(
        False, "Decode every image once; leave broken ones out, and count them."
    )


@dataclass
class ImagesConfig(NamedClassesConfig, ImageFilesConfig):
    """The keys of `data=images`: image files in a folder for each class."""

    name: ClassVar[str] = "images"
    path: str = option(
        "",
        "A folder with a subfolder for each class, or with `train` and `val` that have those. "
        "Required.",
    )


@dataclass
class WebDatasetConfig(ImageFilesConfig):
    """The keys of `data=webdataset`: images and their labels in tar shards."""

    name: ClassVar[str] = "webdataset"
    label: str = option(
        "cls",
        "The tar member that holds the class: `cls`, or a JSON field such as `json:label`.",
    )


@dataclass
class TorchvisionDataConfig(NamedClassesConfig, PixelsConfig):
    """The keys of `data=torchvision`: one of torchvision's classification data sets."""

    name: ClassVar[str] = "torchvision"
    path: str = option("", "The data set's folder. Required.")
    dataset: str = option("FashionMNIST", "A classification set in `torchvision.datasets`.")
    download: bool = option(False, "Let torchvision download the data set into `data.path`.")
    train_split: str = option("train", "The split to train on.")
    val_split: str | None = option("test", "The split to evaluate on; null for none.")
    options: dict[str, Any] = option({}, "More arguments for the data set's constructor.")


DataConfig = (
    TextConfig
    | TokensConfig
    | JsonlConfig
    | CsvConfig
    | ParquetConfig
    | HFDataConfig
    | MixtureConfig
    | ImagesConfig
    | WebDatasetConfig
    | TorchvisionDataConfig
    | Custom
)
