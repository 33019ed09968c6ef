"""The methods of a model that generate text."""

from __future__ import annotations

import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, overload

from ._chat import encode_json

_ONLY_FOR_DRAWS = {
    "temperature": (0, 1),
    "top_k": (0, 1, 50),
    "top_p": (1,),
    "min_p": (0,),
}  # With idle values.


@dataclass(frozen=True)
class Completion:
    """The whole result for one prompt.

    `tokens` has the new tokens, with the end token or those of the stop string. `finish_reason` is "stop",
    "length" or "cancelled". Of the `prompt_tokens`, `cached_tokens` were not read again, because an earlier
    prompt started with them too. `log_probability` is the sum over the new tokens.
    """

    text: str
    tokens: list[int]
    finish_reason: str
    prompt_tokens: int
    cached_tokens: int
    log_probability: float


class Stream:
    """An iterator over the pieces of a new text. Closing or dropping it cancels the work."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> str:
        piece = self._stream.next()
        if piece is None:
            raise StopIteration
        return piece

    def result(self) -> Completion:
        """Waits for the end. The result has the whole text, with the pieces that were already given."""
        return Completion(*self._stream.result())

    def close(self) -> None:
        """Ends the work, and any wait for it. Any thread may call it."""
        self._stream.cancel()

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _items_of(value: Any) -> list[Any]:
    if isinstance(value, bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"a prompt is a str, a list of token ids or a list of messages, not {value!r:.80}")
    items = value.tolist() if hasattr(value, "tolist") else value
    return list(items)


def _is_conversation(prompt: str | list[Any]) -> bool:
    return bool(prompt) and not isinstance(prompt[0], str | numbers.Number)


def _as_prompt(prompt: Any) -> str | list[Any]:
    """A text, a list of token ids, or a list of messages."""
    if isinstance(prompt, str):
        return prompt
    items = _items_of(prompt)
    if not _is_conversation(items):
        for item in items:
            if not isinstance(item, numbers.Integral) or abs(int(item)) >= 2**31:
                raise TypeError(f"one prompt is expected, and {item!r:.80} is no token id or message")
    return items


def _as_batch(prompts: Any) -> tuple[list[str | list[Any]], bool]:
    """The prompts, and whether they were a single one."""
    if isinstance(prompts, str):
        return [prompts], True
    items = _items_of(prompts)
    if items and not isinstance(items[0], str | Sequence) and not getattr(items[0], "shape", ()):
        return [_as_prompt(items)], True
    return [_as_prompt(item) for item in items], False


class GenerationMethods:
    _model: Any  # The C++ model.

    @overload
    def generate(self, prompts: str, **options: Any) -> str: ...
    @overload
    def generate(self, prompts: Iterable[Any], **options: Any) -> Any: ...
    def generate(self, prompts: str | Iterable[Any], **options: Any) -> Any:
        """Returns the new text: a string for one prompt, and a list for a list, which runs as one batch.

        A prompt is a text or a list of token ids. The options have transformers' names and meanings, and the
        model's generation configuration has their defaults. The main ones are `max_new_tokens`, `do_sample`,
        `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `num_beams`, `seed` and
        `stop_strings`. docs/generating.md lists all.
        """
        batch, is_single = _as_batch(prompts)
        texts = [result[0] for result in self._model.complete(batch, *self._settings(options))]
        return texts[0] if is_single else texts

    def chat(self, messages: Iterable[Any], **options: Any) -> Any:
        """Returns the assistant's next message, or a list of them for a list of conversations.

        A message is a dict with a "role" and a "content". Besides the options of generate(), `tools`,
        `continue_final_message` and the dict `chat_template_kwargs` go to the chat template.
        """
        batch, is_single = _as_batch(messages)
        if not batch or not all(map(_is_conversation, batch)):
            raise TypeError('chat() takes a list of messages, such as [{"role": "user", "content": "Hello"}]')
        texts = [result[0] for result in self._model.complete(batch, *self._settings(options))]
        return texts[0] if is_single else texts

    def complete(self, prompts: str | Iterable[Any], **options: Any) -> Any:
        """Does the same as generate() or chat(), but returns a Completion for each prompt or conversation."""
        batch, is_single = _as_batch(prompts)
        results = [Completion(*result) for result in self._model.complete(batch, *self._settings(options))]
        return results[0] if is_single else results

    def stream(self, prompt_or_messages: str | Iterable[Any], **options: Any) -> Stream:
        """Adds a prompt or a conversation to the running batch, and returns an iterator over the new text."""
        return Stream(self._model.stream(_as_prompt(prompt_or_messages), *self._settings(options)))

    def perplexity(self, text: str | Sequence[int], context: int = 512) -> float:
        """Returns the perplexity over the second half of each whole chunk of `context` tokens, as llama.cpp
        measures it. `text` may be token ids."""
        return self._model.perplexity(_as_prompt(text), context)

    def generation_statistics(self) -> dict[str, int]:
        """Returns the numbers of `running` and `waiting` conversations and their `cache_bytes`, and the
        `steps`, `prompt_tokens`, `cached_tokens` and `generated_tokens` since the weights last changed."""
        return self._model.generation_statistics()

    def _settings(self, options: dict[str, Any]) -> tuple[dict[str, Any], str, bool]:
        """The options of generating, the chat template's variables as JSON, and continue_final_message."""
        variables = dict(options.pop("chat_template_kwargs", None) or {})
        if (tools := options.pop("tools", None)) is not None:
            variables["tools"] = tools
        unused = [name for name, idle in _ONLY_FOR_DRAWS.items() if options.get(name) not in (None, *idle)]
        if unused and options.get("do_sample") is None and not self._model.samples_by_default():
            warnings.warn(f"{' and '.join(unused)} will have no effect without do_sample=True", stacklevel=3)
        continues = bool(options.pop("continue_final_message", False))
        return options, encode_json(variables), continues
