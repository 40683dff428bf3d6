"""A text model's inputs, from tokens; and the texts of a file."""

import re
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
    """A text on each line or, with `pairs`, a query, a tab and a document. Blank lines are left."""
    try:
        lines = re.split(r"\r\n|\r|\n", decode_text(path.read_bytes()))
    except OSError as error:
        raise InvalidArgument(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InvalidArgument(f"{path} is not in UTF-8; save it again as that") from None
    texts = {number: line for number, line in enumerate(lines, start=1) if line.strip()}
    if not texts:
        raise InvalidArgument(f"{path} has no text")
    if any("\0" in line for line in texts.values()):
        raise InvalidArgument(f"{path} has zero bytes, as UTF-16 does; save it again as UTF-8")
    if not pairs:
        return list(texts.values())
    if lacking := [number for number, line in texts.items() if "\t" not in line]:
        raise InvalidArgument(
            f"{path}, line {lacking[0]}: a reranker's line is a query, a tab and a document"
        )
    return [line.partition("\t")[::2] for line in texts.values()]
