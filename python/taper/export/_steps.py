"""Makes one step of a decoder into a function of plain tensors, which takes its state and returns the next.

The state is found by running the model at two sizes, and comparing what it remembers: the tensors in its
cache, and those that its modules keep as attributes. src/text/manifest.h describes the result.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import taper

from ._examples import tensors_in
from ._tasks import token_ids

Path = tuple[Any, ...]

# The names under which transformers' models take and return a cache.
_CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
# The two runs that are compared. No size is a multiple or a neighbour of another.
_BATCHES = (3, 5)
_LENGTHS = (7, 13)
_WIDE_WINDOW = 1 << 24
# A running maximum starts at this value, where all other state starts at 0.
_LOWEST = -1e30
_MOST_TOKENS = 64


@dataclass
class StateTensor:
    """One tensor of the state. `shape` is that of one sequence before its first token."""

    path: Path
    shape: list[int]
    dtype: Any
    batch_axis: int
    length_axis: int | None
    fill: float = 0.0

    def entry(self) -> dict[str, Any]:
        return {
            "shape": self.shape,
            "dtype": str(self.dtype).removeprefix("torch."),
            "batch_axis": self.batch_axis,
            "length_axis": self.length_axis,
            "fill": self.fill,
        }

    def initial(self, batch: int) -> Any:
        shape = [batch if axis == self.batch_axis else size for axis, size in enumerate(self.shape)]
        return torch.full(shape, self.fill, dtype=self.dtype)

    def padded(self, tensor: Any, length: int) -> Any:
        if self.length_axis is None:
            return tensor
        shape = list(tensor.shape)
        shape[self.length_axis] = length - shape[self.length_axis]
        return torch.cat([tensor.new_zeros(shape), tensor], self.length_axis)


def _mapped(value: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Returns a copy of a cache, with `function(path, leaf)` in place of each tensor and integer."""
    if isinstance(value, torch.Tensor) or type(value) in (int, torch.SymInt):
        return function(path, value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, function, (*path, index)) for index, item in enumerate(value))
    is_cache = type(value).__module__.startswith("transformers.") and hasattr(value, "__dict__")
    if isinstance(value, (torch.nn.Module, transformers.PretrainedConfig)):
        return value
    if not (is_cache or isinstance(value, dict)):
        return value
    result = copy.copy(value)
    members = result if isinstance(result, dict) else vars(result)
    members.update({key: _mapped(item, function, (*path, key)) for key, item in members.items()})
    return result


def _leaves(value: Any) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    _mapped(value, leaves.setdefault)
    return leaves


def _name(path: Path) -> str:
    return ".".join(map(str, path))


def _is_close(actual: Any, expected: Any) -> bool:
    if actual.shape != expected.shape or not expected.numel():
        return bool(actual.shape == expected.shape)
    return bool((actual.double() - expected.double()).abs().max() <= 1e-3 * expected.double().abs().max())


class _Work(TorchDispatchMode):
    """Counts the elements that operators write."""

    elements = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        results = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.elements += sum(tensor.numel() for tensor in tensors_in(results))
        return results


class Stepper:
    """Finds a causal model's state. It raises taper.Error if the state cannot be made explicit."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.parameters = inspect.signature(type(model).forward).parameters
        self.cache_name = next((name for name in _CACHE_NAMES if name in self.parameters), None)
        if self.cache_name is None:
            raise taper.Error("the model takes no cache")
        self.first_position = 0
        self.tensors: list[StateTensor] = []
        self.lengths: set[Path] = set()  # The numbers that count the tokens so far.
        self.batches: set[Path] = set()  # The numbers that count the sequences.
        with torch.no_grad():
            self.template, other = (
                self.after_prompt(token_ids(model, *shape)) for shape in zip(_BATCHES, _LENGTHS)
            )
        first, second = _leaves(self.template), _leaves(other)
        if first.keys() != second.keys():
            raise taper.Error("the parts of the model's cache depend on the length")
        for path in first:
            self.classify(path, first[path], second[path])
        if not self.tensors:
            raise taper.Error("the model's cache holds nothing")
        self.grows = any(tensor.length_axis is not None for tensor in self.tensors)
        self.is_recurrent = any(tensor.length_axis is None for tensor in self.tensors)

    def classify(self, path: Path, first: Any, second: Any) -> None:
        """Notes what a leaf of the cache is, from its values in the two runs."""
        is_tensor = isinstance(first, torch.Tensor)
        sizes = list(zip(first.shape, second.shape)) if is_tensor else []
        varying = sorted(pair for pair in sizes if pair[0] != pair[1])
        if varying in ([_BATCHES], [_BATCHES, _LENGTHS]):
            shape = [{_BATCHES: 1, _LENGTHS: 0}.get(pair, pair[0]) for pair in sizes]
            length_axis = sizes.index(_LENGTHS) if _LENGTHS in sizes else None
            self.tensors.append(StateTensor(path, shape, first.dtype, sizes.index(_BATCHES), length_axis))
        elif varying:
            raise taper.Error(f"the size of {_name(path)} follows neither the batch nor the length")
        elif torch.equal(torch.as_tensor(first), torch.as_tensor(second)):
            return
        elif all(torch.as_tensor(value == n).all() for value, n in zip((first, second), _LENGTHS)):
            self.lengths.add(path)
        elif not is_tensor and (first, second) == _BATCHES:
            self.batches.add(path)
        else:
            raise taper.Error(f"{_name(path)} is neither a sequence's own state nor a count of tokens")

    def attributes(self) -> dict[tuple[str, str], Any]:
        return {
            (prefix, name): value
            for prefix, module in self.model.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor)
        }

    @contextlib.contextmanager
    def with_attributes(self, attributes: dict[tuple[str, str], Any]) -> Iterator[None]:
        """Sets attributes of modules, and afterwards restores all that hold tensors."""
        modules = dict(self.model.named_modules())
        before = {prefix: dict(vars(module)) for prefix, module in modules.items()}
        try:
            for (prefix, name), value in attributes.items():
                vars(modules[prefix])[name] = value
            yield
        finally:
            for prefix, name in self.attributes():
                vars(modules[prefix])[name] = before[prefix].get(name)

    def call(self, memory: dict[str, Any], **inputs: Any) -> tuple[Any, dict[str, Any]]:
        """Runs the model with a cache and attributes, and returns the logits and what it then remembers."""
        inputs = {name: value for name, value in inputs.items() if name in self.parameters}
        before = self.attributes()
        with self.with_attributes(memory["attributes"]):
            inputs[str(self.cache_name)] = memory["cache"]
            outputs = type(self.model).forward(self.model, **inputs, use_cache=True)
            written = {key: value for key, value in self.attributes().items() if value is not before.get(key)}
        cache = next((outputs[name] for name in _CACHE_NAMES if name in outputs), memory["cache"])
        return outputs.logits, {"cache": cache, "attributes": written}

    def after_prompt(self, ids: Any) -> dict[str, Any]:
        cache = None
        if self.model._supports_default_dynamic_cache():
            cache = transformers.DynamicCache(config=self.model.config.get_text_config(decoder=True))
            # Dropping old keys is a branch on the length. The mask hides those keys anyway.
            for layer in cache.layers:
                if getattr(layer, "sliding_window", None):
                    layer.sliding_window = _WIDE_WINDOW
        memory: dict[str, Any] = {"cache": cache, "attributes": {}}
        return self.call(memory, input_ids=ids, attention_mask=torch.ones_like(ids))[1]

    def state_in(self, memory: dict[str, Any]) -> list[Any]:
        leaves = _leaves(memory)
        return [leaves[tensor.path] for tensor in self.tensors]

    def step(
        self, input_ids: Any, position_ids: Any, past_mask: Any, state: Sequence[Any]
    ) -> tuple[Any, ...]:
        """Returns the logits and the next state. `past_mask` is None unless the state grows."""
        given = {tensor.path: (tensor, value) for tensor, value in zip(self.tensors, state)}

        def filled(path: Path, leaf: Any) -> Any:
            if path in given:
                tensor, value = given[path]
                return value.clone() if tensor.length_axis is None else value  # Models write to these.
            is_tensor = isinstance(leaf, torch.Tensor)
            if path in self.lengths and past_mask is not None:
                return input_ids.new_full(leaf.shape, past_mask.shape[1]) if is_tensor else past_mask.shape[1]
            if path in self.lengths and is_tensor:
                return position_ids[0, 0].expand(leaf.shape).clone()
            if path in self.batches:
                return input_ids.shape[0]
            return leaf.clone() if is_tensor else leaf

        mask = None if past_mask is None else torch.cat([past_mask, torch.ones_like(input_ids)], 1)
        logits, memory = self.call(
            _mapped(self.template, filled),
            input_ids=input_ids,
            attention_mask=mask,
            position_ids=position_ids + self.first_position,
        )
        return (logits, *self.state_in(memory))

    def forward(self) -> Callable[..., Any]:
        """Returns the function to export."""

        def with_a_past(input_ids: Any, position_ids: Any, past_mask: Any, *state: Any) -> Any:
            return self.step(input_ids, position_ids, past_mask, state)

        def with_fixed_state(input_ids: Any, position_ids: Any, *state: Any) -> Any:
            return self.step(input_ids, position_ids, None, state)

        return with_a_past if self.grows else with_fixed_state

    def advance(self, ids: Any, pasts: Sequence[int], state: Sequence[Any]) -> tuple[Any, ...]:
        """Feeds each sequence a row of `ids`. `pasts` are their lengths. `state` is padded on the left."""
        lengths = torch.tensor(pasts)[:, None]
        past_mask = (torch.arange(max(pasts)) >= max(pasts) - lengths).long() if self.grows else None
        return self.step(ids, lengths + torch.arange(ids.shape[1]), past_mask, state)

    def read(self, ids: Any, chunk: int) -> tuple[Any, list[Any]]:
        """Returns the logits and the state of sequences that are read from their start, `chunk` at a time."""
        state = [tensor.initial(len(ids)) for tensor in self.tensors]
        rows = []
        for start in range(0, ids.shape[1], chunk):
            logits, *state = self.advance(ids[:, start : start + chunk], [start] * len(ids), state)
            rows.append(logits)
        return torch.cat(rows, 1), state

    def find_initial_state(self) -> None:
        """Chooses the values from which one step gives the state that the model has after its first token."""
        ids = token_ids(self.model, 1, 1)
        expected = self.state_in(self.after_prompt(ids))

        def differing() -> list[StateTensor]:
            pairs = zip(self.read(ids, 1)[1], expected)
            return [tensor for tensor, pair in zip(self.tensors, pairs) if not _is_close(*pair)]

        wrong = differing()
        for tensor in [t for t in wrong if t.length_axis is None and t.dtype.is_floating_point]:
            tensor.fill = _LOWEST
            still_wrong = differing()
            if len(still_wrong) < len(wrong):
                wrong = still_wrong
            else:
                tensor.fill = 0.0

    def agrees(
        self, read: Callable[[], tuple[Any, Sequence[Any]]], logits: Any, state: Sequence[Any]
    ) -> bool:
        """Returns whether another way of reading gives these logits and this state."""
        try:
            actual_logits, actual_state = read()
        except Exception:  # The model's own code may raise anything.
            return False
        return _is_close(actual_logits, logits) and all(map(_is_close, actual_state, state))

    def takes_several_tokens(self, ids: Any) -> bool:
        """Returns whether one graph for any number of new tokens is right, and no dearer for a few tokens.

        Recurrent layers often have a second algorithm for prompts, which pads them to large chunks.
        """
        if not self.agrees(lambda: self.read(ids, 4), *self.read(ids, 1)):
            return False
        with _Work() as one_at_a_time:
            self.read(ids[:, :2], 1)
        with _Work() as together:
            self.read(ids[:, :2], 2)
        return together.elements < 1.2 * one_at_a_time.elements

    def shares_a_step(self, ids: Any, pasts: Sequence[int]) -> bool:
        """Returns whether the rows of `ids` can be one batch, when they have these lengths."""

        def joined(states: Sequence[Sequence[Any]], length: int) -> list[Any]:
            return [
                torch.cat([tensor.padded(part, length) for part in parts], tensor.batch_axis)
                for tensor, *parts in zip(self.tensors, *states)
            ]

        def together() -> tuple[Any, list[Any]]:
            before = [self.read(row[None, :past], 1)[1] for row, past in zip(ids, pasts)]
            tokens = ids.gather(1, torch.tensor(pasts)[:, None])
            logits, *state = self.advance(tokens, pasts, joined(before, max(pasts)))
            return logits[:, 0], state

        alone = [self.read(row[None, : past + 1], 1) for row, past in zip(ids, pasts)]
        logits = torch.cat([logits[:, -1] for logits, _ in alone])
        return self.agrees(together, logits, joined([state for _, state in alone], max(pasts) + 1))

    def descriptions(self) -> list[dict[str, Any]]:
        """Returns each `state` of the manifest under which steps give the model's logits, best first."""
        ids = token_ids(self.model, 2, 10)
        expected = type(self.model).forward(self.model, input_ids=ids[:1], use_cache=False).logits
        # Some models leave the first rows of their table of positions to padding.
        after_padding = (getattr(self.model.config.get_text_config(), "pad_token_id", None) or 0) + 1
        for first_position in (0, after_padding):
            self.first_position = first_position
            self.find_initial_state()
            if _is_close(self.read(ids[:1], 1)[0], expected):
                break
        else:
            raise taper.Error("the model's logits with its cache differ from those without")
        if self.shares_a_step(ids, [2, 8]):
            batching = "any"
        else:
            batching = "equal_lengths" if self.shares_a_step(ids, [2, 2]) else "none"
        counts = (_MOST_TOKENS, 1) if self.takes_several_tokens(ids[:1]) else (1,)
        tensors = [tensor.entry() for tensor in self.tensors]
        return [{"max_tokens": count, "batching": batching, "tensors": tensors} for count in counts]

    def example(self, description: dict[str, Any]) -> tuple[tuple[Any, ...], list[tuple[int, ...]]]:
        """Returns the inputs of `forward()`, and for each input the axes that may vary."""
        batch = 1 if description["batching"] == "none" else 2
        count = min(description["max_tokens"], 3)
        past = 11

        def varying(batch_axis: int, length_axis: int | None) -> tuple[int, ...]:
            axes = (batch_axis if batch > 1 else None, length_axis)
            return tuple(axis for axis in axes if axis is not None)

        inputs = [token_ids(self.model, batch, count), (past + torch.arange(count)).repeat(batch, 1)]
        axes = [varying(0, 1 if count > 1 else None)] * 2
        if self.grows:
            inputs.append(torch.ones(batch, past, dtype=torch.int64))
            axes.append(varying(0, 1))
        state = self.state_in(self.after_prompt(token_ids(self.model, batch, past)))
        inputs += [value.contiguous() for value in state]
        axes += [varying(tensor.batch_axis, tensor.length_axis) for tensor in self.tensors]
        return tuple(inputs), axes
