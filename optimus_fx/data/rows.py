"""Reads a data file's rows one at a time, each with its place in the file.

The loaders of `datasets` hold a whole JSON array in memory, need one type for each field, and
know no line numbers.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import pyarrow
import pyarrow.parquet

from optimus_fx.errors import DataError

MAX_ROW_CHARACTERS = 1 << 26
_READ_AHEAD = 1 << 16
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_LONGEST_TOKEN = 16  # a syntax error this near the end may only be where the reading stopped


def read_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yields a place such as "line 7", and the row there. The contents tell the format."""
    with path.open("rb") as file:
        head = file.read(4)
    try:
        if head == b"PAR1":
            yield from _parquet_rows(path)
            return
        with path.open(encoding=json.detect_encoding(head)) as text:
            yield from _JsonRows(text, path)
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is neither Parquet nor text in UTF-8 ({error.reason}). Save it as JSON or "
            "JSONL in UTF-8, uncompressed."
        ) from None
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is a damaged Parquet file: {error}") from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    file = pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
    rows = (row for batch in file.iter_batches(batch_size=16) for row in batch.to_pylist())
    return ((f"row {number}", row) for number, row in enumerate(rows, start=1))


class _JsonRows:
    """The values of a JSON array, or values one after another as in JSONL."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path, self._decoder = file, path, json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        is_in_array, number = False, 0
        while character := self._next_character():
            if character == ("]" if is_in_array else "["):
                is_in_array, self._at = not is_in_array, self._at + 1
                continue
            number += 1
            yield f"line {self._line}" + f" (sample {number})" * is_in_array, self._value()
        if is_in_array:
            raise DataError(f"{self._path}, line {self._line}: the file ends before its last ].")

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        more = self._file.read(max(_READ_AHEAD, min(len(rest), MAX_ROW_CHARACTERS - len(rest))))
        self._text, self._at = rest + more, 0
        return bool(more)

    def _next_character(self) -> str:
        while True:
            self._advance(_BETWEEN_ROWS.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> Any:
        while True:
            try:
                row, end = self._decoder.raw_decode(self._text, self._at)
                self._advance(end)
                return row
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                is_cut = "Unterminated" in error.msg or error.pos > len(self._text) - _LONGEST_TOKEN
                start = f" in the sample from line {self._line}" * (line != self._line)
                seen = self._text[error.pos : error.pos + 20].partition("\n")[0]
                cause = f"{error.msg.removesuffix(' at')} at {seen!r}"
                complaint = f"line {line}: not valid JSON{start}: {cause}"
            except (RecursionError, ValueError) as error:
                is_cut, complaint = False, f"line {self._line}: not readable as JSON: {error}"
            if is_cut and len(self._text) - self._at >= MAX_ROW_CHARACTERS:
                limit = f"{MAX_ROW_CHARACTERS:,} characters"
                raise DataError(f"{self._path}, line {self._line}: the sample is over {limit}.")
            if not is_cut or not self._read_more():
                raise DataError(f"{self._path}, {complaint}.")
