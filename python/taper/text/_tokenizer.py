"""Text to token ids and back."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Sequence
from typing import Any

from .._optional import text as bindings


@dataclasses.dataclass(frozen=True)
class Encoding:
    """The tokens of a text or a pair of texts.

    Each list has an entry for each token. `special_tokens_mask` is 1 for the tokens that were put around the
    text. `offsets` are the start and the end of the characters that a token stands for, in its own text.
    `truncated` is the number of tokens that `max_length` cut off.
    """

    ids: list[int]
    type_ids: list[int]
    special_tokens_mask: list[int]
    offsets: list[tuple[int, int]]
    truncated: int


class Tokenizer:
    """A tokenizer.json, which gives the ids and the text that the `tokenizers` library gives.

    Make one with `from_file` or `from_str`. It never changes, so threads may share it.
    """

    def __init__(self, compiled: Any, *, truncates_and_pads: bool = True) -> None:
        if not isinstance(compiled, bindings.Tokenizer):
            raise TypeError("make a Tokenizer with Tokenizer.from_file() or Tokenizer.from_str()")
        self._tokenizer = compiled if truncates_and_pads else compiled.without_truncation_or_padding()
        self._truncates_and_pads = truncates_and_pads

    @staticmethod
    def from_file(path: str | os.PathLike[str]) -> Tokenizer:
        """Reads a tokenizer.json. The error names any part that Taper cannot reproduce."""
        return Tokenizer(bindings.Tokenizer.from_file(path))

    @staticmethod
    def from_str(json: str) -> Tokenizer:
        """Reads the text of a tokenizer.json."""
        return Tokenizer(bindings.Tokenizer.from_str(json))

    def to_str(self) -> str:
        """The text that the tokenizer was read from."""
        return self._tokenizer.to_str()

    def without_truncation_or_padding(self) -> Tokenizer:
        """A copy whose `encode` and `encode_batch` ignore the file's sections `truncation` and `padding`."""
        return Tokenizer(self._tokenizer, truncates_and_pads=False)

    def encode(self, text: str, pair: str | None = None, add_special_tokens: bool = True) -> list[int]:
        """The ids of a text or a pair of texts. It truncates and pads if the file says so."""
        return self._tokenizer.encode(text, pair, add_special_tokens)

    def encode_batch(
        self, texts: Iterable[str], pairs: Iterable[str] | None = None, add_special_tokens: bool = True
    ) -> list[list[int]]:
        """The ids of many texts, found on Taper's threads. `pairs` has a second text for each."""
        if isinstance(texts, str) or isinstance(pairs, str):
            raise TypeError("encode_batch() takes a list of texts. For one text, use encode()")
        firsts, seconds = tuple(texts), () if pairs is None else tuple(pairs)
        if pairs is not None and firsts and not seconds:
            raise ValueError("`pairs` holds no second texts. For single texts, leave it None")
        return self._tokenizer.encode_batch(firsts, seconds, add_special_tokens)

    def encode_fully(
        self,
        text: str,
        pair: str | None = None,
        add_special_tokens: bool = True,
        *,
        max_length: int | None = None,
        truncate_left: bool = False,
        literal: Iterable[tuple[int, int]] = (),
    ) -> Encoding:
        """The ids with their type ids and offsets. It truncates only as its arguments say, and never pads.

        `max_length` cuts the text, or the longer of a pair first, to that many tokens in all. `literal` lists
        ranges of the characters of `text`, in order, inside which a special token's name is ordinary text.
        """
        if max_length is not None and max_length <= 0:
            raise ValueError(f"max_length must be positive or None, not {max_length}")
        ranges = _in_bytes(text, literal)
        return Encoding(
            *self._tokenizer.encode_fully(
                text, pair, add_special_tokens, max_length or 0, truncate_left, ranges
            )
        )

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        """The text of some ids, in a list, a tensor or an array. An id past the vocabulary has no text."""
        return self._tokenizer.decode(_as_list(ids), skip_special_tokens)

    def token_to_id(self, token: str) -> int | None:
        """The id of a token's name, or None if there is no such token."""
        return self._tokenizer.token_to_id(token)

    def id_to_token(self, id: int) -> str | None:
        """The name of a token, or None if there is no such id."""
        return self._tokenizer.id_to_token(id)

    def is_special(self, id: int) -> bool:
        """Whether a token is a special one, such as [CLS]."""
        return self._tokenizer.is_special(id)

    def get_vocab_size(self) -> int:
        """The number of tokens, with the added ones."""
        return self._tokenizer.get_vocab_size()

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore_tokenizer, (self.to_str(), self._truncates_and_pads)


class DecodeStream:
    """Decodes one token at a time. The pieces join to what `decode` gives for all the ids.

    `context` holds earlier ids whose text is not wanted, such as a prompt. They decide about a first space.
    """

    def __init__(
        self, tokenizer: Tokenizer, skip_special_tokens: bool = True, context: Iterable[int] = ()
    ) -> None:
        self._stream = bindings.DecodeStream(tokenizer._tokenizer, skip_special_tokens, _as_list(context))

    def step(self, id: int) -> str:
        """The text that this token completes, which may be empty."""
        return self._stream.step(id)

    def finish(self) -> str:
        """What is still held back, such as an unfinished character."""
        return self._stream.finish()


def _restore_tokenizer(json: str, truncates_and_pads: bool) -> Tokenizer:
    return Tokenizer(bindings.Tokenizer.from_str(json), truncates_and_pads=truncates_and_pads)


def _as_list(ids: Any) -> Sequence[int]:
    if isinstance(ids, list):
        return ids
    return ids.tolist() if hasattr(ids, "tolist") else list(ids)


def _in_bytes(text: str, ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Turns ranges of characters into ranges of the text's UTF-8."""
    converted = []
    characters = size = 0
    for begin, end in ranges:
        if not characters <= begin <= end <= len(text):
            raise ValueError(
                f"the literal ranges must lie in order within the text, and {begin} to {end} does not"
            )
        start = size + len(text[characters:begin].encode(errors="surrogatepass"))
        size = start + len(text[begin:end].encode(errors="surrogatepass"))
        characters = end
        converted.append((start, size))
    return converted
