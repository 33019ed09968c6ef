"""The methods of a model that apply a chat template."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from .._optional import text as bindings


def _plain(value: Any) -> Any:
    """What stands in JSON for a value of a type that the json module does not know."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "model_dump"):  # The messages of the openai package have it.
        return value.model_dump()
    if hasattr(value, "tolist"):
        return value.tolist()
    cure = ". Describe a tool by its JSON schema" if callable(value) else ""
    raise TypeError(f"a chat template takes only what JSON can hold, not a {type(value).__name__}{cure}")


def encode_json(members: Mapping[str, Any]) -> str:
    """A message's further members or a template's variables, as C++ takes them."""
    return json.dumps(members, default=_plain) if members else ""


def _encode_message(message: Any) -> tuple[bytes, bytes, bytes]:
    is_message = (
        isinstance(message, Mapping) or dataclasses.is_dataclass(message) or hasattr(message, "model_dump")
    )
    members = _plain(message) if is_message else {}
    role, content = members.get("role"), members.get("content")
    if not isinstance(role, str):
        raise TypeError(f'a message is a dict with a "role" that is a string, not {message!r:.80}')
    if not isinstance(content, str | list | tuple | None):
        raise TypeError(f"a message's content is a string or a list of parts, not {type(content).__name__}")
    if content is None and all(value is None for key, value in members.items() if key != "role"):
        raise TypeError(f'a message needs a "content" or "tool_calls", which {message!r:.80} lacks')
    if isinstance(content, str) and list(members)[:2] == ["role", "content"]:
        del members["role"], members["content"]
        return role.encode(), content.encode(), encode_json(members).encode()
    # The template sees the members in the caller's order.
    return role.encode(), b"", encode_json({**members, "content": content}).encode()


def encode_messages(messages: Iterable[Any]) -> list[tuple[bytes, bytes, bytes]]:
    """The role, the content and the further members of each message, as C++ takes them."""
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise TypeError(
            'a conversation is a list of messages, such as [{"role": "user", "content": "Hello"}]'
        )
    return [_encode_message(message) for message in messages]


def render_chat_template(
    template: str, messages: Iterable[Any], add_generation_prompt: bool = True, **variables: Any
) -> str:
    """Returns the text that a Jinja chat template makes of a conversation, as transformers would.

    `variables` go to the template, such as `tools` and `bos_token`. A tag, filter, test or method that Taper
    does not know raises taper.Error with its name, whether or not this conversation reaches it.
    """
    return bindings.render_chat_template(template, messages, add_generation_prompt, encode_json(variables))[0]


class ChatMethods:
    _model: Any  # The C++ model.

    def apply_chat_template(
        self,
        messages: Iterable[Any],
        add_generation_prompt: bool = True,
        tokenize: bool = False,
        **variables: Any,
    ) -> Any:
        """Returns the text that the model's chat template makes of a conversation.

        `variables` go to the template, such as `tools`. With `continue_final_message=True`, the text ends
        inside the last message. With `tokenize`, the result is the ids, in which a special token's name
        inside a message or a variable stays text.
        """
        return self._model.apply_chat_template(
            messages, add_generation_prompt, tokenize, encode_json(variables)
        )
