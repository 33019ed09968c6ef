"""Exports a transformers checkpoint for its task, with the fastest execution that gives the right results."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import transformers
from torch.utils import _pytree as pytree

import taper

from .._optional import HAS_TEXT
from . import _sentence_modules, _tasks, _text_checks, _text_files
from ._exporter import DEFAULTS, Exporter, first_line, in_mode
from ._options import Options, Report
from ._outcomes import preserving_state
from ._steps import Stepper

_WITH_LABELS = ("reranking", "text-classification", "token-classification", "object-detection", "tensors")
_STEP_DOES_NOT_TRAIN = (
    "the program is one step of a decoder. To train the model, export it with --task tensors"
)


class _Calls(torch.overrides.TorchFunctionMode):
    """Records the calls that a model makes to PyTorch, apart from dropout with a probability of 0."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Any] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is not torch.nn.functional.dropout or kwargs["p"] != 0:
            arguments = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.shape, (args, kwargs))
            self.calls.append((function, repr(arguments), torch.is_grad_enabled()))
        return function(*args, **kwargs)


class _NetworkExporter(Exporter):
    """Exports a model of transformers. `check_text` is called with the path of the draft."""

    check_text: Callable[[str], None] | None = None

    def has_one_mode(self) -> bool:
        """Most decoders have no dropout. Their second trace and its check would double the export's time."""
        modes = []
        for training in (False, True):
            with in_mode(self.model, training), preserving_state(self.model), _Calls() as recorded:
                self.model(*self.examples)
            modes.append(recorded.calls)
        return modes[0] == modes[1]

    def check(self, exported: Any, draft: str, training: bool) -> None:
        if self.check_text and not training:
            self.check_text(draft)
        super().check(exported, draft, training)

    def assume_defaults(self) -> None:
        """Lets the draft's caller omit the mask and the token types, as the text library does."""
        for name in sorted(DEFAULTS.keys() & self.main.graph_signature.user_inputs):
            self.manifest.defaults[name] = {"like": "input_ids", "value": DEFAULTS[name]}

    def longest(self, name: str) -> int | None:
        """Returns the greatest length of an input for which the traced graph holds, if it has a limit."""
        node = next((node for node in self.main.graph.nodes if node.name == name), None)
        size = node.meta["val"].shape[1] if node else None
        if not isinstance(size, torch.SymInt):
            return None
        upper = size.node.shape_env.bound_sympy(size.node.expr).upper
        return int(upper) if upper.is_Integer else None


class _StepExporter(_NetworkExporter):
    """Exports one step of a decoder. Only the text library can give it inputs that make sense."""

    def check(self, exported: Any, draft: str, training: bool) -> None:
        assert self.check_text
        self.check_text(draft)


class Checkpoint:
    """A model of transformers, with its tokenizer and the other files that its task needs."""

    def __init__(self, name: str, options: Options) -> None:
        self.name = name
        self.options = options
        modules = _sentence_modules.listed(name)
        subfolder = modules[0][1] if modules and modules[0][0] == "Transformer" else ""
        config = transformers.AutoConfig.from_pretrained(name, subfolder=subfolder, trust_remote_code=False)
        has_sentence_modules = len(modules) > 1 and not options.num_labels
        own_task = "embedding" if has_sentence_modules else _tasks.task_of(config, options.num_labels)
        # `inputs_task` decides the network's head, inputs and results, even where no tokenizer goes with it.
        self.task = options.task or (own_task if HAS_TEXT else "tensors")
        self.inputs_task = own_task if self.task == "tensors" else self.task
        if options.num_labels and self.inputs_task not in _WITH_LABELS:
            raise taper.Error(f"--num-labels does not apply to the task {self.inputs_task}")
        self.sentence = _sentence_modules.read(name, modules if self.task == "embedding" else [])
        self.tokenizer = self.load_tokenizer(subfolder)
        self.files = {}
        if self.tokenizer is not None and self.task != "tensors":
            if self.sentence.lower_case:
                _text_files.add_lower_casing(self.tokenizer)
            self.files = _text_files.tokenizer_files(self.tokenizer, self.task)
            _text_checks.check_tokenizer(self.tokenizer, self.files, self.task)
        self.model = _tasks.load(name, config, self.inputs_task, options, subfolder)
        self.extractor = self.load_extractor()
        if self.task == "reranking" and config.num_labels != 1:
            raise taper.Error(f"a reranker has one label, and this model has {config.num_labels}")
        self.report = Report("transformers", self.task)
        # Only the text library would keep to the limit.
        self.rotary_limit = None if self.task == "tensors" else _tasks.freeze_rotary_frequencies(self.model)

    def load_tokenizer(self, subfolder: str) -> Any:
        try:
            return _text_files.load_tokenizer(self.name, subfolder)
        except (OSError, ValueError, TypeError, ImportError):
            if self.task == "tensors":  # The tokenizer would only tell whether the model takes token types.
                return None
            raise

    def load_extractor(self) -> Any:
        """Returns what prepares the model's sound or images, if it has such inputs."""
        if self.inputs_task in ("speech-to-text", "ctc"):
            extractor = transformers.AutoFeatureExtractor.from_pretrained(self.name, trust_remote_code=False)
            if self.inputs_task == "speech-to-text" and not hasattr(extractor, "nb_max_frames"):
                raise taper.Error(
                    f"Taper cannot reproduce {type(extractor).__name__}. It makes log-mel features of chunks "
                    "of a fixed length, as Whisper takes them"
                )
            return extractor
        if self.task == "object-detection" and _sentence_modules.find_file(
            self.name, "preprocessor_config.json"
        ):
            return transformers.AutoImageProcessor.from_pretrained(self.name, trust_remote_code=False)
        return None

    def shown_name(self) -> str:
        """Returns the model's name for the file, which should not show this machine's paths."""
        return os.path.basename(os.path.abspath(self.name)) if os.path.isdir(self.name) else self.name

    def write(self, exporter: _NetworkExporter, path: str | os.PathLike[str], **members: Any) -> Report:
        """Checks the file with these members in its manifest, and writes it."""
        manifest = _text_files.manifest_of(
            self.shown_name(), self.model, self.task, self.tokenizer, self.extractor
        )
        manifest |= members
        if self.task == "embedding":
            manifest["embedding"] = self.sentence.embedding
            manifest["max_length"] = self.sentence.max_length or manifest["max_length"]
        self.limit_lengths(manifest, exporter)
        exporter.assume_defaults()
        check = _text_checks.ModelCheck(self.model, self.tokenizer, self.extractor, manifest)
        exporter.check_text = check.run
        self.report.notes += exporter.write(path, self.files | {_text_files.MANIFEST: json.dumps(manifest)})
        self.report.execution = manifest["execution"]
        return self.report

    def limit_lengths(self, manifest: dict[str, Any], exporter: _NetworkExporter) -> None:
        """Lowers the manifest's lengths to those for which the graph is the model."""
        inputs = {"max_length": "past_mask" if manifest["execution"] == "stepwise" else "input_ids"}
        if self.model.config.is_encoder_decoder and "generation" in manifest:
            inputs = {"max_length": "decoder_input_ids", "max_source_length": "input_ids"}
        for key, name in inputs.items():
            limits = [manifest.get(key), self.rotary_limit, exporter.longest(name)]
            if key in manifest:
                manifest[key] = min(limit for limit in limits if limit)

    def network_exporter(self, axes: Sequence[Any] | None = None) -> _NetworkExporter:
        has_types = self.options.token_types or _tasks.takes_token_types(self.model, self.tokenizer)
        inputs, own_axes = _tasks.example_of(self.model, self.inputs_task, has_types, self.extractor)
        self.model.forward = _tasks.plain_forward(self.model, list(inputs))
        return _NetworkExporter(
            self.model, tuple(inputs.values()), axes or own_axes, self.options.only_inference
        )

    def note_failure(self, what: str, error: Exception) -> None:
        self.report.notes.append(f"{what}: {first_line(error)}")

    @contextlib.contextmanager
    def attempt(self, note: str | None) -> Iterator[None]:
        """Turns a failure into a note, so that the next way can be tried. A failure to write is final."""
        try:
            yield
        except OSError:
            raise
        except Exception as error:  # The model's own code may raise anything.
            if note:
                self.note_failure(note, error)

    def write_step(self, stepper: Stepper, state: dict[str, Any], path: str | os.PathLike[str]) -> Report:
        with torch.no_grad():
            inputs, axes = stepper.example(state)
        with mock.patch.object(self.model, "forward", stepper.forward()):
            exporter = _StepExporter(self.model, inputs, axes, _STEP_DOES_NOT_TRAIN)
            return self.write(exporter, path, execution="stepwise", state=state)

    def export_steps(self, stepper: Stepper, path: str | os.PathLike[str]) -> Report:
        """Exports a decoder with explicit state, for several tokens at once if that works."""
        with torch.no_grad():
            *better, last = stepper.descriptions()
        for state in better:
            with self.attempt(None):
                return self.write_step(stepper, state, path)
        return self.write_step(stepper, last, path)

    def export_decoder(self, path: str | os.PathLike[str]) -> Report:
        """Tries packed execution, then stepwise execution, and last the model with no cache."""
        _text_checks.check_reads_its_prompt(self.model)
        stepper = None
        with self.attempt(None):
            stepper = Stepper(self.model)
        exporter = self.network_exporter()
        if not (stepper and stepper.is_recurrent):
            with self.attempt("the execution cannot be packed"):
                return self.write(exporter, path, execution="packed")
        with self.attempt("the execution cannot be stepwise"):
            return self.export_steps(stepper or Stepper(self.model), path)
        return self.write(exporter, path, execution="whole")

    def export_detector(self, path: str | os.PathLike[str]) -> Report:
        with self.attempt("the size of the images is fixed"):
            return self.write(self.network_exporter(), path, execution="whole")
        return self.write(self.network_exporter([(0,)]), path, execution="whole")

    def export(self, path: str | os.PathLike[str]) -> Report:
        if self.task == "text-generation":
            return self.export_decoder(path)
        if self.task == "object-detection":
            return self.export_detector(path)
        exporter = self.network_exporter()
        if self.task == "tensors":
            self.report.notes += exporter.write(path, {})
            return self.report
        if self.task != "ctc":
            try:
                return self.write(exporter, path, execution="packed")
            except _text_checks.Differs as error:
                self.note_failure("the execution cannot be packed", error)
        return self.write(exporter, path, execution="whole")
