"""Exports a model in both modes, and runs the archive to find out which of the model's behaviour it keeps."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

import taper

from . import _archive, _detectors, _draws, _outcomes, _patches
from ._examples import Axis, copied, dynamic_axes, group_by_size, resized, shapes_of, varied
from ._outcomes import Mismatch, Outcome

# The values that transformers' models assume for these inputs when the caller omits them.
DEFAULTS = {"token_type_ids": 0, "attention_mask": 1}
# The sizes to try besides the example's. A model may accept only some sizes, such as even ones, or lengths
# that its position embedding covers.
_OTHER_SIZES: tuple[Callable[[int], int], ...] = (
    lambda n: n + 1,
    lambda n: 2 * n,
    lambda n: n - 1,
    lambda n: n // 2,
)


def first_line(error: Exception) -> str:
    """Returns a short form of an error to store in the archive, without the exporting machine's paths."""
    line = str(error).strip().partition("\n")[0]
    words = []
    for word in line.split():
        is_path = word.lstrip("\"'(").startswith("/")
        words.append(os.path.basename(word) if is_path else word)
    return " ".join(words)[:300]


@contextlib.contextmanager
def in_mode(model: Any, training: bool) -> Iterator[None]:
    """Puts the model in a mode, and afterwards restores its modes and `requires_grad` flags."""
    modes = [(module, module.training) for module in model.modules()]
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    try:
        if training:
            model.train()
        else:
            model.eval()
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for parameter, flag in flags:
            parameter.requires_grad_(flag)


@contextlib.contextmanager
def _rare_collections() -> Iterator[None]:
    """Tracing makes millions of objects that live on, which the garbage collector searches too often."""
    thresholds = gc.get_threshold()
    gc.set_threshold(max(thresholds[0], 200_000), *thresholds[1:])
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _ModeCheck:
    """Compares one mode of an archive with the model, which is in that mode.

    Taper and PyTorch draw different random numbers. So the model is compared with its graph, both in PyTorch
    and from one seed, and then that graph, with Taper's draws, is compared with Taper's program.
    """

    def __init__(self, model: Any, exported: Any, draft: str, training: bool) -> None:
        self.model = model
        self.exported = exported
        self.draft = draft
        self.is_random = _draws.is_random(exported)
        # Optimization may remove a random operator whose result is unused, which would shift later draws.
        program = taper.load(draft, mmap=True, optimize=not self.is_random, approximate_training=True)
        self.program = program.train(training)
        inputs = (spec for spec in exported.graph_signature.input_specs if spec.kind.name == "USER_INPUT")
        self.input_names = [spec.arg.name for spec in inputs]
        self.written = [name for name in program._written_weights() if name in dict(model.named_parameters())]
        # `strict` is for two runs in PyTorch, and `loose` is for Taper against PyTorch.
        if any(p.is_floating_point() and p.itemsize <= 2 for p in model.parameters()):
            self.strict = self.loose = _outcomes.IN_16_BITS
        else:
            self.strict = _outcomes.IN_PYTORCH
            self.loose = _outcomes.IN_TAPER

    @functools.cached_property
    def graph(self) -> Any:
        return self.exported.module()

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
        """Raises Mismatch if the results differ, or taper.Error if the program refuses the inputs."""
        actual = self.in_taper(inputs, False)
        expected = self.in_pytorch(self.model, inputs, False)
        if self.is_random:
            _outcomes.check_values(self.in_pytorch(self.graph, inputs, False), expected, self.strict)
            expected = self.with_tapers_draws(inputs, False)
        _outcomes.check_values(actual, expected, self.loose)

    def check_another_shape(self, examples: Any, dynamic: Sequence[Axis]) -> taper.Error | None:
        """Checks the values at the first of `_OTHER_SIZES` that the program accepts. If that is smaller than
        the example, this returns the program's refusal of a larger size."""
        if not dynamic:
            return None
        refusal = None
        for new_size in _OTHER_SIZES:
            try:
                self.check_values(resized(examples, dynamic, new_size))
                return refusal if new_size(2) < 2 else None
            except Mismatch:
                raise
            except taper.Error as error:
                refusal = refusal or error
        raise taper.Error(f"the export takes no shape but the example's: {refusal}")

    def is_wrong_on(self, inputs: Any) -> bool:
        """Returns whether the program gives a result where the model gives a different result or an error."""
        try:
            self.check_values(inputs)
        except Exception as error:
            return isinstance(error, Mismatch) or not isinstance(error, taper.Error)
        return False

    def guards_against_size_one(self, examples: Any, groups: Sequence[list[Axis]]) -> list[str]:
        """Returns guards that refuse a size of 1 on each group of axes where the program would then be wrong.

        torch.export assumes that a dynamic size is never 1, and so records no branch for that case.
        """
        guarded: list[Axis] = []
        for axes in groups:
            if self.is_wrong_on(resized(examples, axes, lambda _: 1)):
                guarded += axes
        # One size, such as the batch's, may lie on different axes of two inputs. Those must change together.
        for axes in group_by_size(examples, sorted(set(itertools.chain(*groups)))):
            is_new = axes not in groups and not any(axis in guarded for axis in axes)
            if is_new and self.is_wrong_on(resized(examples, axes, lambda _: 1)):
                guarded += axes
        return [f"L['flat_args'][{leaf}].size()[{dim}] != 1" for leaf, dim in guarded]

    def check_gradients(self, inputs: Any, record: _archive.ModeRecord) -> None:
        """Notes in `record` each parameter and input whose gradient the archive does not reproduce."""
        parameter_names = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
        everything = parameter_names | set(self.input_names)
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
            del eager  # Frees one set of gradients before the next is computed.
            expected = self.with_tapers_draws(inputs, True) if self.is_random else traced
            actual = self.in_taper(inputs, True)
            record.lose_gradients(
                _outcomes.differing_gradients(actual, expected, self.loose, set(actual.gradients)),
                "on the example, Taper's differs from PyTorch's",
            )
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            record.lose_gradients(everything, f"it could not be compared with eager's ({first_line(error)})")


class Exporter:
    """Exports one model: traces both modes, writes a draft archive, checks the draft, and finishes it.

    With `only_inference`, a reason, the archive refuses train() and gradients, and they are not checked.
    """

    def __init__(
        self, model: Any, inputs: tuple[Any, ...], dynamic: Sequence[Any], only_inference: str = ""
    ) -> None:
        self.model = model
        self.only_inference = only_inference
        self.inputs = inputs
        groups = dynamic_axes(inputs, dynamic)
        if _detectors.is_detector(model):
            groups.pop(0, None)
        self.groups = list(groups.values())
        self.dynamic = [axis for axes in self.groups for axis in axes]
        # torch.export makes an axis of size 1 static, so such axes grow to 2. Copying also separates a tensor
        # that was passed as two inputs.
        self.examples = resized(inputs, self.dynamic, lambda n: max(n, 2))
        self.manifest = _archive.Manifest()

    def export(self, training: bool) -> Any:
        """Traces the model in one mode, and returns the ExportedProgram."""
        examples = copied(self.examples)
        shapes = torch.export.ShapesCollection()
        for index, leaf in enumerate(pytree.tree_leaves(examples)):
            if isinstance(leaf, torch.Tensor):
                dims = (axis.dim for axis in self.dynamic if axis.leaf == index)
                shapes[leaf] = dict.fromkeys(dims, torch.export.Dim.DYNAMIC)
        # With gradients off, the model's own no_grad blocks would leave no trace.
        with (
            in_mode(self.model, training),
            _outcomes.preserving_state(self.model),
            _patches.exportable(self.model),
            torch.enable_grad(),
            _rare_collections(),
        ):
            return torch.export.export(self.model, examples, dynamic_shapes=shapes if self.dynamic else None)

    @functools.cached_property
    def main(self) -> Any:
        """The ExportedProgram of eval mode."""
        return self.export(False)

    def has_one_mode(self) -> bool:
        """Returns whether the model is known to do the same in training mode as in eval mode."""
        return False

    def trace_training(self, folder: str) -> tuple[Any, str]:
        """Returns the ExportedProgram of training mode, if that needs a check of its own, and its JSON."""
        if self.only_inference:
            self.manifest.training.refusal = self.only_inference
            inputs = set(self.main.graph_signature.user_inputs)
            parameters = {name for name, _ in self.model.named_parameters(remove_duplicate=False)}
            self.manifest.eval.lose_gradients(parameters | inputs, self.only_inference)
            return None, ""
        try:
            if self.has_one_mode():
                self.manifest.training = self.manifest.eval
                return None, _archive.SAME_GRAPH
            training = self.export(True)
            return training, _archive.training_graph(training, self.main, folder)
        except Exception as error:  # The model's own code may raise anything.
            self.manifest.training.refusal = (
                f"the model does not export in training mode ({first_line(error)})"
            )
            return None, ""

    def check(self, exported: Any, draft: str, training: bool) -> None:
        """Checks one mode of the draft, and records the findings in the manifest."""
        record = self.manifest.training if training else self.manifest.eval
        with in_mode(self.model, training):
            check = _ModeCheck(self.model, exported, draft, training)
            examples = varied(self.examples) if training else self.examples
            check.check_values(examples)
            # In training, the guards against a size of 1 cover the caller's own example.
            if not training and shapes_of(self.inputs) != shapes_of(self.examples):
                check.check_values(self.inputs)
            if (refusal := check.check_another_shape(examples, self.dynamic)) and not training:
                warnings.warn(
                    f"the export refuses sizes above the example's: {refusal}. If the model itself takes "
                    "them, export from a larger example, in which no layer shrinks a varying size to 1",
                    stacklevel=4,
                )
            record.guards = check.guards_against_size_one(examples, self.groups)
            if not self.only_inference:
                check.check_gradients(varied(self.examples), record)
            if not training:
                self.find_defaults(check)

    def find_defaults(self, check: _ModeCheck) -> None:
        """Records the inputs that a caller may omit, because the model then behaves as with a constant."""
        given = dict(zip(check.input_names, self.examples))
        parameters = inspect.signature(self.model.forward).parameters
        if len(check.input_names) != len(self.examples) or "input_ids" not in given:
            return
        for name in sorted(DEFAULTS.keys() & given.keys() & parameters.keys()):
            if getattr(given[name], "shape", None) != given["input_ids"].shape:
                continue
            filled = given | {name: torch.full_like(given[name], DEFAULTS[name])}
            if parameters[name].default is None:
                omitted = given | {name: None}
                without = check.in_pytorch(self.model, tuple(omitted.values()), False)
                with_default = check.in_pytorch(self.model, tuple(filled.values()), False)
                try:
                    _outcomes.check_values(with_default, without, check.strict)
                except Mismatch:
                    continue
            elif name != "token_type_ids":
                continue
            self.manifest.defaults[name] = {"like": "input_ids", "value": DEFAULTS[name]}

    def write(self, path: str | os.PathLike[str], extra_files: Mapping[str, str]) -> list[str]:
        """Writes the archive, and returns a sentence for each thing that the loaded program will refuse."""
        folder = os.path.dirname(os.path.realpath(path))
        main = self.main
        state = taper.get_rng_state()
        with _rare_collections(), tempfile.TemporaryFile(dir=folder) as file:
            training, graph = self.trace_training(folder)
            try:
                draft = _archive.write_draft(file, main, graph, self.manifest, extra_files)
                self.check(main, draft, False)
                if training:
                    self.check_training(training, draft)
            finally:
                taper.set_rng_state(state)
            _archive.finish(draft, path, self.manifest)
        return self.refusals()

    def refusals(self) -> list[str]:
        if self.only_inference:
            return []
        sentences = []
        if self.manifest.training.refusal:
            sentences.append(f"train() is refused: {self.manifest.training.refusal}")
        for mode, record in (("eval", self.manifest.eval), ("training", self.manifest.training)):
            if record.reason:
                sentences.append(f"in {mode} mode, a gradient is refused: {record.reason}")
        return sentences

    def check_training(self, exported: Any, draft: str) -> None:
        """Checks training mode. A failure only disables that mode, and the archive is still written."""
        try:
            self.check(exported, draft, True)
        except Exception as error:
            self.manifest.training.refusal = f"in training mode, {first_line(error)}"
