"""Turn a task file, or a table in memory, into numbered records. Cells of text files stay text."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError, choose, listing

MAX_FILE_BYTES = 512 * 2**20
MAX_PAIRS = 1_000_000
SEPARATORS = ",\t;|"
MAX_TITLE_ROWS = 20
TASK_ADVICE = (
    "Call the column of clean prompts `clean`, or say which it is with columns={'clean': NAME} (--column clean=NAME). "
    "For a table of facts, give a template= (--template)."
)

type Records = list[tuple[int, Mapping[str, Any]]]
type IsPrompt = Callable[[str], bool]
"""Whether a column of this name holds clean prompts: how the header is told from a title."""


def read_file(path: Path, is_prompt: IsPrompt, advice: str = TASK_ADVICE) -> Records:
    """`advice` is what to say if no header is found."""
    kind = choose("kind of file", path.suffix.lower(), (".csv", ".tsv", ".txt", ".json", ".jsonl", ".parquet"))
    with _reading(path):
        if kind == ".parquet":
            return _read_parquet(path)
        text = path.read_text(encoding="utf-8-sig")
        if not text.strip():
            raise InputError("it is empty. Give it a header and some rows.")
        return _read_json(text, is_prompt) if kind in (".json", ".jsonl") else _read_delimited(text, is_prompt, advice)


def read_lines(path: Path) -> list[str]:
    with _reading(path):
        return path.read_text(encoding="utf-8-sig").split("\n")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"it is over the limit of {MAX_FILE_BYTES // 2**20} MB. Use a sample of its rows.")
        yield
    except UnicodeDecodeError as error:
        raise InputError(f"Cannot read {path}: byte {error.start:,} is not UTF-8. Save it as UTF-8.") from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def read_table(table: Any) -> Records:
    """A data frame, an Arrow table, a Hugging Face data set, or a list of dicts."""
    if isinstance(table, Mapping):
        raise InputError(f"The task is a mapping with keys {listing(table)}. Give one split, or a list of dicts.")
    if hasattr(table, "itertuples"):  # pandas
        table = table.to_dict("records")
    elif hasattr(table, "to_dicts"):  # polars
        table = table.to_dicts()
    elif hasattr(table, "to_pylist"):  # Arrow
        table = table.to_pylist()
    if not isinstance(table, Iterable):
        raise InputError(f"Cannot read a task from a {type(table).__name__}. Give a name, a path or a table.")
    return _checked(enumerate(table, 1))


def _checked(numbered: Iterable[tuple[int, Any]]) -> Records:
    records = list(islice(numbered, MAX_PAIRS + 1))
    if len(records) > MAX_PAIRS:
        raise InputError(f"The task has over {MAX_PAIRS:,} rows, which is the limit. Use a sample of them.")
    for row, record in records:
        if not isinstance(record, Mapping):
            raise InputError(f"Row {row} is {str(record)[:60]!r}. Give each row named fields, such as `clean`.")
    return records


def _read_parquet(path: Path) -> Records:
    import pyarrow.parquet as pq

    batches = pq.ParquetFile(path).iter_batches()
    return _checked(enumerate((record for batch in batches for record in batch.to_pylist()), 1))


def _read_json(text: str, is_prompt: IsPrompt) -> Records:
    """One document, or a stream of records that may each span several lines."""
    decoder, gap = json.JSONDecoder(), re.compile(r"\s*")
    values, line, counted, end = [], 1, 0, 0
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"line {error.lineno} is not JSON ({error.msg}). Correct that line.") from error
        values.append((line, value))
    if len(values) == 1:
        document = values[0][1]
        if isinstance(document, dict) and isinstance(document.get("prompts"), list):  # auto-circuit
            document = document["prompts"]
        elif isinstance(document, dict) and all(isinstance(value, dict) for value in document.values()):
            if any(map(is_prompt, document)):  # pandas' default: each column, keyed by row
                rows = dict.fromkeys(row for column in document.values() for row in column)
                document = [{name: column.get(row) for name, column in document.items()} for row in rows]
            else:  # feature-circuits' clusters, keyed by id
                document = list(document.values())
        elif isinstance(document, dict) and all(isinstance(value, list) for value in document.values()):
            if len({len(value) for value in document.values()}) > 1:
                raise InputError("it holds columns of different lengths. Give one record for each pair.")
            document = [dict(zip(document, row, strict=True)) for row in zip(*document.values(), strict=True)]
        if isinstance(document, list):
            return _checked(enumerate(document, 1))
    return _checked(values)


def _read_delimited(text: str, is_prompt: IsPrompt, advice: str) -> Records:
    found = [each for separator in SEPARATORS if (each := _find_header(text, separator, is_prompt))]
    if not found:
        raise InputError(f"no header names a column that is needed (the file starts {text.strip()[:80]!r}). {advice}")
    # A title may be a column's name too, so the widest candidate is the header.
    _, header_line, separator = max(found, key=lambda each: each[0])
    rest = io.StringIO(text)
    for _ in range(header_line - 1):
        rest.readline()
    first = rest.readline()
    # Spaces are part of a cell, unless the header shows that one was typed after every separator.
    spaced = separator in first and first.count(separator) == first.count(separator + " ")
    dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
    header = [name.strip() for name in next(csv.reader([first], **dialect))]
    if repeated := {name for name in header if name and header.count(name) > 1}:
        raise InputError(f"the header has {listing(repeated)} twice. Rename or remove one.")
    return _checked(_rows(rest.read(), dialect, header, header_line))


def _find_header(text: str, separator: str, is_prompt: IsPrompt) -> tuple[int, int, str] | None:
    lines = [(number, line) for number, line in enumerate(text.split("\n", 200)[:200], 1) if line.strip()]
    best = None
    for number, line in lines[:MAX_TITLE_ROWS]:
        cells = [cell.strip(' "') for cell in line.split(separator) if cell.strip(' "')]
        if any(map(is_prompt, cells)) and (best is None or len(cells) > best[0]):
            best = len(cells), number, separator
    return best


def _rows(
    body: str, dialect: dict[str, Any], header: list[str], header_line: int
) -> Iterable[tuple[int, dict[str, str]]]:
    reader = csv.reader(io.StringIO(body), strict=True, **dialect)
    line = header_line + 1
    named = max(index for index, name in enumerate(header) if name) + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells) and [cell.strip() for cell in cells] != header:
                if any(cell.strip() for cell in cells[named:]):
                    raise InputError(
                        f"line {line} has more cells than the header has names. "
                        f"Put double quotes round any cell that holds {dialect['delimiter']!r}."
                    )
                yield line, dict(zip(header, [*cells, *[""] * len(header)], strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"line {line}: {error}. Close its quotes, and double any that are in a cell.") from error
