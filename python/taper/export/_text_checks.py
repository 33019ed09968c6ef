"""Compares the tokenizer, the chat template and a draft, as the text library runs them, with transformers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

import taper
import taper.text

from . import _tasks
from ._draws import to_taper, to_torch
from ._outcomes import IN_TAPER, Mismatch, check_value
from ._text_files import CHAT_TEMPLATE, TOKENIZER

_TEXTS = (
    "Where is the station?",
    "It's 3.14 km away, isn't it? Take bus 12045, and don't hurry.",
    "",
    "  def f(x):\n\treturn x**2  # squares\r\n\n",
    "Crème brûlée, İstanbul, Straße, ΟΔΟΣ, Привет, ﬁn",
    "中文と日本語 한국어 हिन्दी عربي 🙂",
)
_CONVERSATION = (
    {"role": "system", "content": "Answer briefly."},
    {"role": "user", "content": ' What is "2 < 3"?\n'},
    {"role": "assistant", "content": "It is true."},
    {"role": "user", "content": "Danke schön"},
)
_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Gives the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "The city."}},
            "required": ["city"],
        },
    },
}
# The lengths of the sequences in one batch. The longest takes more than one page of the cache.
_LENGTHS = (6, 1, 37)
_ACTIVATIONS = {"tanh": torch.tanh, "relu": torch.relu, "gelu": torch.nn.functional.gelu}


class Differs(taper.Error):
    """The text library refuses the file, or its results are not transformers'."""


def _check_same(what: str, actual: Any, expected: Any) -> None:
    if actual != expected:
        raise Mismatch(f"{what} is {actual!r} in Taper, and {expected!r} in transformers")


def _check_chat_template(tokenizer: Any, template: str) -> None:
    cases = [(_CONVERSATION[1:2], None), (_CONVERSATION, None), (_CONVERSATION[1:], [_TOOL])]
    for messages, tools in cases:
        options: dict[str, Any] = {"add_generation_prompt": True, "tools": tools}
        try:
            expected = tokenizer.apply_chat_template(list(messages), tokenize=False, **options)
        except Exception:  # A template may refuse a conversation, such as one with a system message.
            continue
        actual = taper.text.render_chat_template(
            template, messages, **options, **tokenizer.special_tokens_map
        )
        _check_same("the text of a conversation", actual, expected)


def _check_ids_and_texts(tokenizer: Any, own: taper.text.Tokenizer, task: str) -> None:
    if task == "ctc":
        ids = torch.randint(len(tokenizer), (99,), generator=torch.Generator().manual_seed(0))
        ids = ids.repeat_interleave(torch.arange(99) % 3).tolist()
        expected = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        _check_same("the text of some ids", own.decode(ids, skip_special_tokens=False).strip(), expected)
        return
    for text in (*_TEXTS, "a" + " b ".join(tokenizer.all_special_tokens[:3])):
        ids = tokenizer(text).input_ids
        _check_same(f"the encoding of {text!r}", own.encode(text), ids)
        expected = tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        _check_same(f"the text of {ids}", own.decode(ids), expected)
    _check_same("the encoding of a pair", own.encode(*_TEXTS[:2]), tokenizer(*_TEXTS[:2]).input_ids)


def check_tokenizer(tokenizer: Any, files: Mapping[str, str], task: str) -> None:
    """Raises an error that names what Taper cannot reproduce of a tokenizer or its chat template."""
    part = "tokenizer"
    try:
        _check_ids_and_texts(tokenizer, taper.text.Tokenizer.from_str(files[TOKENIZER]), task)
        if CHAT_TEMPLATE in files:
            part = "chat template"
            _check_chat_template(tokenizer, files[CHAT_TEMPLATE])
    except taper.Error as error:
        raise taper.Error(
            f"Taper cannot reproduce the {part}: {error}. `--task tensors` exports the network alone"
        ) from None


def check_reads_its_prompt(model: Any) -> None:
    """Refuses a model for which transformers adds tokens, such as a mask token, to each prompt."""
    ids = _tasks.token_ids(model, 1, 5)
    try:
        given = model.prepare_inputs_for_generation(ids, attention_mask=torch.ones_like(ids))["input_ids"]
    except Exception:  # Some models need more of generate()'s arguments.
        return
    if given is not None and given.shape[-1] > ids.shape[-1]:
        raise taper.Error(
            f"Taper cannot reproduce {type(model).__name__}.prepare_inputs_for_generation, which adds "
            "tokens to the prompt. `--task tensors` exports the network alone"
        )


def _pooled(features: Any, mode: str, first: int) -> Any:
    """Pools one text's features, from the token `first` on, as sentence-transformers does."""
    weights = torch.arange(1, len(features) + 1)[first:, None]
    features = features[first:]
    return {
        "cls": features[0],
        "max": features.amax(0),
        "mean": features.mean(0),
        "mean_sqrt_len_tokens": features.sum(0) / len(features) ** 0.5,
        "weightedmean": (features * weights).sum(0) / weights.sum(),
        "lasttoken": features[-1],
    }[mode]


def _check_close(what: str, actual: Any, expected: Any) -> None:
    actual = to_torch(actual) if isinstance(actual, taper.Tensor) else actual
    if actual.shape != expected.shape:
        raise Mismatch(f"{what} have the shape {list(actual.shape)}, and not {list(expected.shape)}")
    try:
        check_value(what, actual, expected, IN_TAPER)
    except Mismatch:
        error = ((actual - expected).abs().max() / expected.abs().max()).item()
        raise Mismatch(f"{what} differ from transformers' by {error:.2g} of the largest") from None


class ModelCheck:
    """Runs a draft's task on inputs of several lengths, alone and in one batch."""

    def __init__(self, model: Any, tokenizer: Any, extractor: Any, manifest: Mapping[str, Any]) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.extractor = extractor
        self.manifest = manifest
        self.task = manifest["task"]

    def run(self, draft: str) -> None:
        """Raises Differs if the text library refuses the draft, or gives other results."""
        try:
            with torch.no_grad():
                self.check_task(taper.text.load(draft, mmap=True))
        except taper.Error as error:
            raise Differs(str(error).replace(f"{draft}: ", "")) from None

    def check_task(self, loaded: taper.text.Model) -> None:
        if self.task in ("speech-to-text", "ctc") and self.tokenizer is not None:
            self.check_audio_features(loaded)
        if "generation" in self.manifest:
            self.check_decoder(loaded)
        elif self.task not in ("ctc", "object-detection"):
            self.check_encoder(loaded)

    def expected(self, **inputs: Any) -> Any:
        """Returns transformers' result for one input, which has no axis for the batch."""
        batch = {name: torch.as_tensor(value)[None] for name, value in inputs.items()}
        return _tasks.plain_result(self.model, batch)[0]

    def sequences(self, limit: int, seed: int) -> list[list[int]]:
        return [_tasks.text_ids(self.model, 1, min(n, limit), seed=seed + n)[0].tolist() for n in _LENGTHS]

    def check_audio_features(self, loaded: taper.text.Model) -> None:
        rate = self.extractor.sampling_rate
        samples = 0.1 * torch.randn(rate, generator=torch.Generator().manual_seed(0))
        features = self.extractor(samples.numpy(), sampling_rate=rate, return_tensors="pt")
        actual = loaded._model._audio_features(to_taper(samples))
        _check_close("the features of a sound", actual, features[self.model.main_input_name][0])

    def check_decoder(self, loaded: taper.text.Model) -> None:
        sequences = self.sequences(self.manifest["max_length"], 0)
        sources = []
        if self.task == "speech-to-text":
            sequences = sequences[::2]  # The encoder always reads a whole chunk, which takes long.
            shape = (self.extractor.feature_size, self.extractor.nb_max_frames)
            sources = list(torch.randn(len(sequences), *shape, generator=torch.Generator().manual_seed(0)))
        elif self.task == "text2text-generation":
            sources = [
                torch.tensor(ids) for ids in self.sequences(self.manifest["max_source_length"], 1)[::-1]
            ]
        if sources:
            pairs = zip(sources, sequences)
            logits = [self.expected(**{self.model.main_input_name: s}, decoder_input_ids=t) for s, t in pairs]
        else:
            logits = [self.expected(input_ids=ids) for ids in sequences]
        # Each case has a number of sequences, and the number of tokens that are read at once. A model with no
        # cache need not be causal, so it reads each sequence whole.
        is_whole = self.manifest["execution"] == "whole"
        for count, chunk in [(len(sequences), max(_LENGTHS))] if is_whole else [(len(sequences), 9), (1, 1)]:
            actual = loaded._model._step_logits(
                sequences[:count], chunk, list(map(to_taper, sources[:count]))
            )
            for pair in zip(actual, logits):
                _check_close("the logits", *pair)

    def check_encoder(self, loaded: taper.text.Model) -> None:
        sequences = self.sequences(self.manifest["max_length"], 0)
        expected = [self.expected(input_ids=ids) for ids in sequences]
        for count in (len(sequences), 1):
            for actual, wanted in zip(loaded._model._encode(sequences[:count]), expected):
                _check_close("the network's results", actual, wanted)
        if self.tokenizer is not None:
            self.check_answers(loaded, _TEXTS[:2])

    def read(self, loaded: taper.text.Model, *texts: str) -> Any:
        """Returns transformers' result for a text or a pair."""
        has_types = "token_type_ids" in {*loaded.program.input_names} & {*self.tokenizer.model_input_names}
        tokens = self.tokenizer(
            *texts, truncation=True, max_length=loaded.max_length, return_token_type_ids=has_types
        )
        return self.expected(**tokens)

    def embedding(self, loaded: taper.text.Model, text: str) -> Any:
        settings = self.manifest["embedding"]
        prompt = settings["prompts"].get(settings.get("default_prompt_name"), "")
        first = 0
        if prompt and not settings["include_prompt"]:
            ids = self.tokenizer(prompt).input_ids
            first = len(ids) - (ids[-1] in self.tokenizer.all_special_ids)
        features = self.read(loaded, prompt + text)
        vector = torch.cat([_pooled(features, mode, first) for mode in settings["pooling"]])
        for layer in settings["dense"]:
            vector = torch.tensor(layer["weight"]) @ vector + torch.tensor(layer["bias"])
            vector = _ACTIVATIONS.get(layer["activation"], torch.clone)(vector)
        return torch.nn.functional.normalize(vector, dim=0) if settings["normalize"] else vector

    def check_answers(self, loaded: taper.text.Model, texts: Sequence[str]) -> None:
        """Starts from texts. Asking for the usage keeps a text that is cut from giving a warning."""
        if self.task == "embedding":
            expected = torch.stack([self.embedding(loaded, text) for text in texts])
            _check_close("the embeddings", loaded.embed(texts, return_usage=True)[0], expected)
        elif self.task == "reranking":
            expected = torch.cat([self.read(loaded, texts[0], text) for text in texts])
            _check_close(
                "the passages' logits", loaded.rerank(texts[0], texts, return_usage=True)[0], expected
            )
        elif self.task == "text-classification":
            logits = torch.stack([self.read(loaded, text) for text in texts])
            scores = {"softmax": logits.softmax(1), "sigmoid": logits.sigmoid(), "none": logits}
            labels = loaded.classify(texts, return_usage=True)[0]
            actual = torch.tensor([label["score"] for label in labels])
            _check_close("the labels' scores", actual, scores[self.manifest["activation"]].amax(1))
