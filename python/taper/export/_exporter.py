"""Exports a model in both modes, and finds out by running it what the archive does and does not reproduce."""

from __future__ import annotations

import contextlib
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import taper

from . import _archive, _detectors, _draws, _outcomes, _patches
from ._examples import has_axis, resized, shapes_of, tensors_in, varied
from ._outcomes import Mismatch, Outcome

# What transformers' models use where their tokenizer's other results are not given.
_DEFAULTS = {"token_type_ids": 0, "attention_mask": 1}
# The model may take only some sizes, such as even ones or none past its positions.
_OTHER_SIZES: tuple[Callable[[int], int], ...] = (
    lambda n: n + 1,
    lambda n: 2 * n,
    lambda n: n - 1,
    lambda n: n // 2,
)


def _first_line(error: Exception) -> str:
    """Without PyTorch's tracebacks, which hold this machine's paths."""
    line = str(error).strip().partition("\n")[0]
    return " ".join(
        os.path.basename(word) if word.lstrip("\"'(").startswith("/") else word for word in line.split()
    )[:300]


@contextlib.contextmanager
def _in_mode(model: Any, training: bool) -> Iterator[None]:
    modes = [(part, part.training) for part in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        model.train() if training else model.eval()
        yield
    finally:
        for part, mode in modes:
            part.training = mode
        for parameter, flag in flags:
            parameter.requires_grad_(flag)


class _ModeCheck:
    """Compares one mode of an archive with the model, which is in that mode.

    Taper and PyTorch draw different random numbers. So the model is compared with its graph, both in PyTorch
    and from one seed, and then that graph, with Taper's draws, is compared with Taper's program.
    """

    def __init__(self, model: Any, exported: Any, draft: str, training: bool) -> None:
        self.model, self.graph, self.draft = model, exported.module(), draft
        self.is_random = _draws.is_random(exported)
        # The optimizer may leave out a draw that nothing reads.
        program = taper.load(draft, mmap=True, optimize=not self.is_random, approximate_training=True)
        self.program = program.train(training)
        inputs = (spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT")
        self.input_names = [spec.arg.name for spec in inputs]
        self.written = [name for name in program._written_weights() if name in dict(model.named_parameters())]
        is_narrow = any(p.is_floating_point() and p.itemsize <= 2 for p in model.parameters())
        self.strict, self.loose = (
            (_outcomes.IN_16_BITS,) * 2 if is_narrow else (_outcomes.IN_PYTORCH, _outcomes.IN_TAPER)
        )

    def in_pytorch(self, module: Any, inputs: Any, with_gradients: bool) -> Outcome:
        return _outcomes.run_in_pytorch(module, inputs, self.input_names, self.written, with_gradients)

    def in_taper(self, inputs: Any, with_gradients: bool) -> Outcome:
        taper.manual_seed(0)
        try:
            return _outcomes.run_in_taper(self.program, inputs, self.input_names, with_gradients)
        except taper.Error as error:
            raise taper.Error(str(error).removeprefix(f"{self.draft}: ")) from None

    def with_tapers_draws(self, inputs: Any, with_gradients: bool) -> Outcome:
        taper.manual_seed(0)
        with _draws.TaperDraws():
            return self.in_pytorch(self.graph, inputs, with_gradients)

    def check_values(self, inputs: Any) -> None:
        """Raises Mismatch, or taper.Error if the program refuses the inputs."""
        actual = self.in_taper(inputs, False)
        expected = self.in_pytorch(self.model, inputs, False)
        if self.is_random:
            _outcomes.check_values(self.in_pytorch(self.graph, inputs, False), expected, self.strict)
            expected = self.with_tapers_draws(inputs, False)
        _outcomes.check_values(actual, expected, self.loose)

    def check_another_shape(self, examples: Any, dynamic: Sequence[int]) -> None:
        refusal = None
        for new_size in _OTHER_SIZES if dynamic else ():
            try:
                return self.check_values(resized(examples, dict.fromkeys(dynamic, new_size)))
            except Mismatch:
                raise
            except taper.Error as error:
                refusal = refusal or error
        if refusal:
            raise taper.Error(f"the export takes no shape but the example's: {refusal}")

    def is_wrong_on(self, inputs: Any) -> bool:
        """Whether the program gives an answer where the model gives another, or none."""
        try:
            self.check_values(inputs)
        except Exception as error:
            return isinstance(error, Mismatch) or not isinstance(error, taper.Error)
        return False

    def guards_against_size_one(self, examples: Any, dynamic: Sequence[int]) -> list[str]:
        """Export assumes that a size which varies is never 1, and records no branch on that."""
        guards = []
        for axis in dynamic:
            if not self.is_wrong_on(resized(examples, {axis: lambda _: 1})):
                continue
            guards += [
                f"L['flat_args'][{index}].size()[{axis % leaf.dim()}] != 1"
                for index, leaf in enumerate(pytree.tree_leaves(examples))
                if isinstance(leaf, torch.Tensor) and has_axis(leaf, axis)
            ]
        return guards

    def check_gradients(self, inputs: Any, record: _archive.ModeRecord) -> None:
        everything = {name for name, _ in self.model.named_parameters(remove_duplicate=False)} | {
            *self.input_names
        }
        try:
            eager = self.in_pytorch(self.model, inputs, True)
            for function, names in eager.custom_functions.items():
                record.lose_gradients(
                    names, f"it passes through {function}, whose backward() an export cannot hold"
                )
            traced = self.in_pytorch(self.graph, inputs, True)
            record.lose_gradients(
                _outcomes.differing_gradients(traced, eager, self.strict, everything),
                "the exported graph's differs from eager's, as where the model uses hooks or inference_mode",
            )
            del eager
            expected = self.with_tapers_draws(inputs, True) if self.is_random else traced
            actual = self.in_taper(inputs, True)
            record.lose_gradients(
                _outcomes.differing_gradients(actual, expected, self.loose, set(actual.gradients)),
                "on the example, Taper's differs from PyTorch's",
            )
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            record.lose_gradients(everything, f"it could not be compared with eager's ({_first_line(error)})")


class Exporter:
    def __init__(self, model: Any, inputs: tuple[Any, ...], dynamic: Sequence[int]) -> None:
        self.model, self.inputs = model, inputs
        self.dynamic = tuple(axis for axis in dynamic if axis != 0 or not _detectors.is_detector(model))
        # Export fixes an axis of size 1. The copies also keep one tensor from standing for two inputs.
        self.examples = resized(inputs, dict.fromkeys(self.dynamic, lambda n: max(n, 2)))
        self.manifest = _archive.Manifest()

    def export(self, training: bool) -> Any:
        examples, shapes = resized(self.examples, {}), torch.export.ShapesCollection()
        for tensor in tensors_in(examples):
            axes = (axis % tensor.dim() for axis in self.dynamic if has_axis(tensor, axis))
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        # With gradients off, the model's own no_grad blocks would leave no trace.
        with (
            _in_mode(self.model, training),
            _outcomes.kept_as_it_is(self.model),
            _patches.exportable(self.model),
            torch.enable_grad(),
        ):
            return torch.export.export(self.model, examples, dynamic_shapes=shapes if self.dynamic else None)

    def check(self, exported: Any, draft: str, training: bool) -> None:
        record = self.manifest.training if training else self.manifest.eval
        with _in_mode(self.model, training):
            check = _ModeCheck(self.model, exported, draft, training)
            examples = varied(self.examples) if training else self.examples
            check.check_values(examples)
            # In training, the guards against a size of 1 cover the caller's own example.
            if not training and shapes_of(self.inputs) != shapes_of(self.examples):
                check.check_values(self.inputs)
            check.check_another_shape(examples, self.dynamic)
            record.guards = check.guards_against_size_one(examples, self.dynamic)
            check.check_gradients(varied(self.examples), record)
            if not training:
                self.find_defaults(check)

    def find_defaults(self, check: _ModeCheck) -> None:
        """An input may be omitted if the model does the same without it as with its default."""
        given = dict(zip(check.input_names, self.examples))
        parameters = inspect.signature(self.model.forward).parameters
        if len(check.input_names) != len(self.examples) or "input_ids" not in given:
            return
        for name in _DEFAULTS.keys() & given.keys() & parameters.keys():
            if getattr(given[name], "shape", None) != given["input_ids"].shape:
                continue
            filled = given | {name: torch.full_like(given[name], _DEFAULTS[name])}
            if parameters[name].default is None:
                without, with_default = (
                    check.in_pytorch(self.model, tuple(x.values()), False)
                    for x in (given | {name: None}, filled)
                )
                try:
                    _outcomes.check_values(with_default, without, check.strict)
                except Mismatch:
                    continue
            elif name != "token_type_ids":
                continue
            self.manifest.defaults[name] = {"like": "input_ids", "value": _DEFAULTS[name]}

    def write(self, path: str | os.PathLike[str], extra_files: Mapping[str, str]) -> list[str]:
        """Returns what the program will refuse."""
        folder = os.path.dirname(os.path.realpath(path))
        main, training, graph = self.export(False), None, ""
        try:
            training = self.export(True)
            graph = _archive.training_graph(training, main, folder)
        except Exception as error:  # The model's own code may raise anything.
            self.manifest.training.refusal = (
                f"the model does not export in training mode ({_first_line(error)})"
            )
        state = taper.get_rng_state()
        with tempfile.TemporaryFile(dir=folder) as file:
            try:
                draft = _archive.write_draft(file, main, graph, self.manifest, extra_files)
                self.check(main, draft, False)
                if graph:
                    self.check_training(training, draft)
            finally:
                taper.set_rng_state(state)
            taper._C._finish_export(draft, path, self.manifest.text())
        records = {"eval": self.manifest.eval, "training": self.manifest.training}
        notes = (
            [f"train() is refused: {self.manifest.training.refusal}"]
            if self.manifest.training.refusal
            else []
        )
        return notes + [
            f"in {mode} mode, a gradient is refused: {r.reason}" for mode, r in records.items() if r.reason
        ]

    def check_training(self, exported: Any, draft: str) -> None:
        try:
            self.check(exported, draft, True)
        except Exception as error:
            self.manifest.training.refusal = f"in training mode, {_first_line(error)}"
