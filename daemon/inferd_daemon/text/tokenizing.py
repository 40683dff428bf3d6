"""Texts to tokens, cut to a model's limit as transformers cuts them."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer, normalizers

from inferd.errors import InvalidArgument, LoadFailed
from inferd.types import TextModel

_CHARACTERS_PER_TOKEN = 12
_MARGIN = 64
"""Tokens this far from where a text is cut short are those of the whole text."""
_LONGEST_QUERY = 200_000
_LONGEST_READ = 1 << 20
"""Tokenizing takes a few hundred bytes of memory for each character."""
_LONGEST_WORD = 1 << 16


class Row(NamedTuple):
    ids: list[int]
    type_ids: list[int]
    is_truncated: bool


class _Part(NamedTuple):
    """A stretch of a row: special tokens, or else the text with that number."""

    text: int | None
    ids: list[int]
    type_ids: list[int]


class TextTokenizer:
    """It is safe to share between threads. The library lets go of the GIL while it encodes."""

    def __init__(self, path: Path, model: TextModel) -> None:
        self._model = model
        try:
            self._tokenizer = tokenizer = Tokenizer.from_file(str(path))
            tokenizer.no_padding()
            tokenizer.no_truncation()
            if model.lowercase:
                steps = filter(None, [normalizers.Lowercase(), tokenizer.normalizer])
                tokenizer.normalizer = normalizers.Sequence(list(steps))
            self._template = _template(tokenizer, is_pair=model.task == "rerank")
        except BaseException as error:  # Its panics are no `Exception`.
            raise LoadFailed(f"its tokenizer.json cannot be used: {error}") from None
        self._room = model.max_tokens - sum(len(p.ids) for p in self._template if p.text is None)
        if self._room < 2:
            raise LoadFailed(f"its limit of {model.max_tokens} tokens leaves no room for text")

    def texts(self, texts: Sequence[str]) -> list[Row]:
        prompted = [self._model.prompt + text for text in texts]
        return [
            self._row([self._cut(ids, self._room)], len(ids) > self._room)
            for ids in self._encode(prompted, self._room)
        ]

    def pairs(self, query: str, documents: Sequence[str], most: int | None = None) -> list[Row]:
        """`most` limits the tokens of each document."""
        if len(query) > _LONGEST_QUERY:
            raise InvalidArgument(f"a query has at most {_LONGEST_QUERY:,} characters")
        (first,), rows = self._encode([self._model.prompt + query], _LONGEST_QUERY), []
        for second in self._encode(documents, max(self._room, len(first))):
            lengths = _longest_first(len(first), min(len(second), most or len(second)), self._room)
            kept = [self._cut(first, lengths[0]), self._cut(second, lengths[1])]
            rows.append(self._row(kept, sum(lengths) < len(first) + len(second)))
        return rows

    def _encode(self, texts: Sequence[str], needed: int) -> list[list[int]]:
        """Of a very long text, only as much is read as gives more than `needed` tokens."""
        usual = (self._room + _MARGIN) * _CHARACTERS_PER_TOKEN
        whole = self._ids([text if len(text) <= usual else "" for text in texts])
        return [
            ids if len(text) <= usual else self._read(text, usual, needed + _MARGIN)
            for text, ids in zip(texts, whole, strict=True)
        ]

    def _read(self, text: str, length: int, needed: int) -> list[int]:
        """It stops at a space, since a Unigram model's split of a word depends on all of it."""
        way = -1 if self._model.keeps_end else 1
        while length <= 4 * _LONGEST_READ:
            ahead = (
                text[-length - _LONGEST_WORD :][::-1] if way < 0 else text[: length + _LONGEST_WORD]
            )
            part = (ahead[:length] + ahead[length:].partition(" ")[0])[::way]
            (ids,) = self._ids([part])
            if len(part) == len(text) or len(ids) > needed:
                return self._cut(ids, needed)
            length *= 4
        raise InvalidArgument(f"a text has over {_LONGEST_READ:,} characters with hardly any word")

    def _ids(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encoded]

    def _cut(self, ids: list[int], length: int) -> list[int]:
        return ids[max(len(ids) - length, 0) :] if self._model.keeps_end else ids[:length]

    def _row(self, texts: list[list[int]], is_truncated: bool) -> Row:
        row = Row([], [], is_truncated)
        for text, ids, type_ids in self._template:
            row.ids.extend(ids if text is None else texts[text])
            row.type_ids.extend(type_ids if text is None else type_ids[:1] * len(texts[text]))
        if not row.ids:
            raise InvalidArgument("a text has no tokens, and this tokenizer adds none of its own")
        return row


def _template(tokenizer: Tokenizer, *, is_pair: bool) -> list[_Part]:
    """Where the special tokens go. The library's own truncation encodes all that it cuts off."""
    sample = tokenizer.encode("a", "a" if is_pair else None)
    tokens = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
    stretches = [(text, list(own)) for text, own in groupby(tokens, lambda token: token[0])]
    if sum(text is not None for text, _ in stretches) != 1 + is_pair:
        raise ValueError("it gives no token for the text 'a'")
    return [_Part(text, [t[1] for t in own], [t[2] for t in own]) for text, own in stretches]


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The longer gives way until they fit or are even, and then keeps any odd token."""
    if first + second <= room:
        return first, second
    shorter = min(first, second, room // 2)
    return (room - shorter, shorter) if first > second else (shorter, room - shorter)
