"""The methods of a model that embed, rerank and classify."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._C import Error


class Usage(NamedTuple):
    """How many tokens of one text a model read, and how many more were cut off."""

    tokens: int
    truncated: int


def _text_list(texts: str | Iterable[str], name: str) -> list[str]:
    if isinstance(texts, (bytes, dict)) or not isinstance(texts, Iterable):
        raise TypeError(f"{name} must be a str or a list of them, not {type(texts).__name__}")
    items = [texts] if isinstance(texts, str) else list(texts)
    for index, text in enumerate(items):
        if not isinstance(text, str):
            raise TypeError(f"item {index} of {name} must be a str, not {type(text).__name__}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"item {index} of {name} is not valid Unicode: {error}") from None
    return items


def _token_label(text: bytes, label: str, score: float, begin: int, end: int) -> dict[str, Any]:
    """`begin` and `end` count bytes, and the result counts characters."""
    start = len(text[:begin].decode(errors="ignore"))
    word = text[begin:end].decode(errors="ignore")
    return {"label": label, "score": score, "start": start, "end": start + len(word), "word": word}


class EncodingMethods:
    _model: Any  # The C++ model.

    def _finish(self, result: Any, counts: list[tuple[int, int]], is_single: bool, return_usage: bool) -> Any:
        usage = [Usage(*count) for count in counts]
        if return_usage:
            return (result[0], usage[0]) if is_single else (result, usage)
        if any(each.truncated for each in usage):
            warnings.warn(
                f"texts of over {self._model.max_length} tokens were cut to that length. "
                "With return_usage=True, the result says which, and there is no warning",
                stacklevel=3,
            )
        return result[0] if is_single else result

    def embed(
        self, texts: str | Iterable[str], *, prompt_name: str | None = None, return_usage: bool = False
    ) -> Any:
        """Returns a tensor with a row for each text, pooled and normalized as the model's configuration says.

        A single str gives a single vector. `prompt_name` chooses one of the model's prompts, such as "query".
        With `return_usage`, the result is a pair whose second part has a Usage for each text.
        """
        vectors, counts = self._model.embed(_text_list(texts, "texts"), prompt_name)
        return self._finish(vectors, counts, isinstance(texts, str), return_usage)

    def rerank(self, query: str, passages: str | Iterable[str], *, return_usage: bool = False) -> Any:
        """Returns a tensor with a logit for each passage. A higher one means a better answer to the query."""
        if not isinstance(query, str):
            raise TypeError(f"query must be a str, not {type(query).__name__}")
        logits, counts = self._model.rerank(_text_list(query, "query")[0], _text_list(passages, "passages"))
        return self._finish(logits, counts, isinstance(passages, str), return_usage)

    def classify(
        self,
        texts: str | Iterable[str],
        text_pairs: str | Iterable[str] = (),
        *,
        top_k: int | None = 1,
        aggregation_strategy: str = "none",
        return_usage: bool = False,
    ) -> Any:
        """Returns a dict of "label" and "score" for each text, or for each text with its pair.

        With another `top_k` than 1, each text gets a list of that many, and None gives all. For a model of
        tokens, each text gets a list of its labelled tokens, which also have "start", "end" and "word". The
        `aggregation_strategy` "simple" joins the tokens of each entity.
        """
        items = _text_list(texts, "texts")
        pairs = _text_list(text_pairs, "text_pairs")
        found, counts = self._model.classify(items, pairs, top_k or 0, aggregation_strategy)
        results: list[Any] = []
        for text, labels in zip(items, found):
            if self._model.task == "token-classification":
                data = text.encode()
                results.append([_token_label(data, *label) for label in labels])
            else:
                scored = [{"label": label, "score": score} for label, score, _, _ in labels]
                results.append(scored[0] if top_k == 1 else scored)
        return self._finish(results, counts, isinstance(texts, str), return_usage)
