"""CSV and TSV files: plain, gzip or zstd. Every cell is read as text."""

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

from trainer.config.schema.data import CsvConfig
from trainer.data import Data, LoadContext, files, tables
from trainer.data.broken import BrokenRecord
from trainer.data.files import File
from trainer.data.text import records
from trainer.data.text.fields import LIMIT, Cells
from trainer.utils.errors import InputError

_PATTERNS = tuple(
    f"**/*.{kind}{packed}" for kind in ("csv", "tsv") for packed in ("", ".gz", ".zst", ".zstd")
)
_DELIMITERS = ",\t;|"
# The header is looked for in so many lines, and the dialect in so many characters.
_TITLE_LINES = 20
_SAMPLE = 1 << 20
_NO_TEXT = re.compile("[\ud800-\udfff]")


def load(config: CsvConfig, load_context: LoadContext) -> Data:
    """Loads the rows of the CSV and TSV files that the config names."""
    splits = files.splits(config, load_context, _PATTERNS)
    fields = records.field_names(config, load_context)
    csv.field_size_limit(max(LIMIT, csv.field_size_limit()))
    for file in itertools.chain(*splits):
        with files.open_text(file, config.encoding, 1 << 16) as (text, _):
            lines = text.read(1 << 14).split("\n")
        if title := [line for line in lines[: _header(config, fields, lines)[0]] if line.strip()]:
            load_context.note(f"ignored in {file}, as a title above the header: {title[0]:.60}")
    parsing = [config.delimiter, config.quoted, config.columns, config.encoding, sorted(fields)]
    rows = functools.partial(_rows, config, fields)
    train, val = (tables.of_files(paths, "line", rows, parsing) for paths in splits)
    return tables.load(config, load_context, train, val)


def _rows(
    config: CsvConfig, fields: set[str], file: File, _: object, on_progress: Callable[[int], None]
) -> Iterator[tuple[int, Any]]:
    with files.open_text(file, config.encoding) as (text, raw):
        sample = text.readlines(_SAMPLE)
        above, delimiter = _header(config, fields, sample)
        sample = sample[above:]
        quoted = _is_quoted(sample, delimiter) if config.quoted is None else config.quoted
        reader = csv.reader(
            # Files that were joined keep their byte-order marks.
            (line.lstrip("\ufeff") for line in itertools.chain(sample, text)),
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            skipinitialspace=bool(sample) and f"{delimiter} " in sample[0] and not config.columns,
            strict=True,
        )
        header = None
        names = config.columns
        number = above + 1
        try:
            for count, cells in enumerate(reader):
                # A spreadsheet saves its empty rows, and joined files repeat their header.
                if cells != header and any(map(str.strip, cells)):
                    if names:
                        yield number, _record(names, cells, config.encoding)
                    else:
                        header = cells
                        names = _names(cells, fields, f"{file}, line {number}")
                number = above + reader.line_num + 1
                if count % 64 == 0:
                    on_progress(raw.tell())
        except csv.Error as error:
            raise InputError(
                f"{file} is cut short, or its quotes are plain text and need data.quoted=false: "
                f"a quoted cell in line {number} does not end where it should ({error})"
            ) from None


def _header(config: CsvConfig, fields: set[str], lines: list[str]) -> tuple[int, str]:
    """How many lines stand above the header, and the delimiter.

    The header is the first line that names a field, or else the first that is not blank.
    """
    wanted = {name.lower() for name in fields}
    filled = [(number, line) for number, line in enumerate(lines[:_TITLE_LINES]) if line.strip()]
    for number, line in [] if config.columns else filled:
        delimiter = _delimiter(config, line)
        names = {cell.strip().strip('"').lower() for cell in line.split(delimiter)}
        # Below the first line, one word is as likely a cell of a file that has no header.
        if wanted & names and (number == filled[0][0] or _is_title(filled[0][1], line, delimiter)):
            return number, delimiter
    number, line = filled[0] if filled else (0, "")
    return number, _delimiter(config, line)


def _is_title(line: str, header: str, delimiter: str) -> bool:
    cells, names = ([c for c in one.split(delimiter) if c.strip()] for one in (line, header))
    return len(cells) < len(names) or line.count(delimiter) != header.count(delimiter)


def _delimiter(config: CsvConfig, line: str) -> str:
    if config.delimiter:
        return "\t" if config.delimiter == "tab" else config.delimiter
    unquoted = re.sub(r'"[^"]*"', "", line)
    if config.columns:
        fitting = (one for one in "\t,;|" if unquoted.count(one) == len(config.columns) - 1)
        return next(fitting, "\t" if "\t" in line else ",")
    return "\t" if "\t" in unquoted else max(_DELIMITERS, key=unquoted.count)


def _is_quoted(lines: list[str], delimiter: str) -> bool:
    """False for TSV as GLUE has it, where each line is a row and a quote is just a character."""
    lines = [line for line in lines if line.strip()]
    if delimiter != "\t" or len({line.count("\t") for line in lines}) > 1:
        return True
    try:
        return len(list(csv.reader(lines, delimiter="\t", strict=True))) == len(lines)
    except csv.Error:
        return False


def _names(cells: list[str], fields: set[str], where: str) -> list[str]:
    """The columns' names. One that is a field's in another letter case gets the field's."""
    names = [cell.strip() for cell in cells]
    by_letters = {field.lower(): field for field in sorted(fields) if field not in names}
    names = [name if name in fields else by_letters.get(name.lower(), name) for name in names]
    if twice := next((name for name in names if name in fields and names.count(name) > 1), None):
        raise InputError(f"{where} has two columns named {twice}; rename or remove one")
    return names


def _record(names: list[str], cells: list[str], encoding: str) -> Cells | BrokenRecord:
    if any(map(str.strip, cells[len(names) :])):
        return BrokenRecord(
            f"it has {len(cells)} cells for {len(names)} columns (a cell that holds the "
            "delimiter needs quotes around it)"
        )
    if any("\0" in cell for cell in cells):
        return BrokenRecord("it has a NUL byte, as if binary or in another data.encoding")
    if any(not cell.isascii() and _NO_TEXT.search(cell) for cell in cells):
        return BrokenRecord(f"it is not valid {encoding} text (data.encoding names another)")
    numbered = enumerate(zip(names, cells, strict=False), 1)
    return Cells({name or f"number {n}": cell for n, (name, cell) in numbered if name or cell})
