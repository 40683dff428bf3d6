"""A text model's inputs, from tokens; and the texts of a file."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from inferd.errors import InvalidArgument
from inferd.files import decode_text
from inferd.types import ValueSpec

TEXT_SUFFIXES = (".txt", ".tsv")


class Row(Protocol):
    @property
    def ids(self) -> Sequence[int]: ...
    @property
    def type_ids(self) -> Sequence[int]: ...


def feed_of(
    specs: Iterable[ValueSpec], rows: Sequence[Row], length: int = 0, pad_id: int = 0
) -> dict[str, NDArray[Any]]:
    """Padded at the end, to the longest row or to `length`."""
    shape = len(rows), length or max(len(row.ids) for row in rows)
    ids, type_ids, mask = np.full(shape, pad_id), np.zeros(shape, int), np.zeros(shape, int)
    for number, row in enumerate(rows):
        own = number, slice(len(row.ids))
        ids[own], type_ids[own], mask[own] = row.ids, row.type_ids, 1
    made = {"input_ids": ids, "token_type_ids": type_ids, "attention_mask": mask}
    made["position_ids"] = np.arange(shape[1]) * mask
    return {s.name: made[s.name].astype(s.dtype, copy=False) for s in specs if s.name in made}


def read_texts(path: Path, *, pairs: bool) -> list[str] | list[tuple[str, str]]:
    """A text on each line or, with `pairs`, a query, a tab and a document. Blank lines are skipped.

    In a .tsv file, a cell may be quoted as a spreadsheet quotes it.
    """
    try:
        text = decode_text(path.read_bytes())
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"{path} is not in UTF-8; save it again as that") from None
    if "\0" in text:
        raise InvalidArgument(f"{path} has zero bytes, as UTF-16 does; save it again as UTF-8")
    is_table, rows = path.suffix.lower() == ".tsv", list[list[str]]()
    quoting: Any = csv.QUOTE_MINIMAL if is_table else csv.QUOTE_NONE
    reader = csv.reader(io.StringIO(text, newline=""), delimiter="\t", quoting=quoting, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in (row if pairs or is_table else ["\t".join(row)])]
            if len(cells := list(filter(None, cells))) not in (0, 1 + pairs):
                raise csv.Error(
                    "write a query, a tab and a document" if pairs else "keep one column"
                )
            rows += [cells] if cells else []
    except csv.Error as error:
        raise InvalidArgument(f"{path}, line {reader.line_num}: {error}") from None
    if not rows:
        raise InvalidArgument(f"{path} has no text")
    return [(row[0], row[1]) for row in rows] if pairs else [row[0] for row in rows]
