"""Writes the tokenizer, the chat template and the manifest of the text library: see src/text/manifest.h."""

from __future__ import annotations

import json
from typing import Any

import tokenizers
import torch
import transformers

import taper

from ._sentence_modules import find_file

MANIFEST = "taper/text.json"
TOKENIZER = "tokenizer.json"
CHAT_TEMPLATE = "chat_template.jinja"
# The length of a model that states no limit, such as a recurrent one.
_UNLIMITED = 1 << 20
_TOKENIZER_FILES = (
    "tokenizer_config.json",
    TOKENIZER,
    "vocab.txt",
    "vocab.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
_LENGTH_KEYS = ("max_target_positions", "max_position_embeddings", "max_seq_len", "n_positions")


def _cleans_up_spaces(tokenizer: Any) -> bool:
    """transformers ignores the setting for a BPE tokenizer, unless a second setting insists."""
    insists = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
    is_bpe = type(getattr(getattr(tokenizer, "backend_tokenizer", None), "model", None)).__name__ == "BPE"
    return bool(tokenizer.clean_up_tokenization_spaces and (not is_bpe or getattr(tokenizer, insists, False)))


def load_tokenizer(name: str, subfolder: str) -> Any:
    """Returns None for a checkpoint of weights alone, where transformers would make an empty tokenizer."""
    if not any(find_file(name, subfolder, file) for file in _TOKENIZER_FILES):
        return None
    return transformers.AutoTokenizer.from_pretrained(name, subfolder=subfolder, trust_remote_code=False)


def add_lower_casing(tokenizer: Any) -> None:
    """Makes the tokenizer read all text in lower case, as sentence-transformers' `do_lower_case` does."""
    backend = tokenizer.backend_tokenizer
    steps = [tokenizers.normalizers.Lowercase(), *filter(None, [backend.normalizer])]
    backend.normalizer = tokenizers.normalizers.Sequence(steps)


def _ctc_tokenizer(tokenizer: Any) -> Any:
    """transformers' CTC tokenizer is Python code. This one decodes as that one does."""
    spelled = str.lower if getattr(tokenizer, "do_lower_case", False) else str
    vocabulary = {spelled(token): index for token, index in tokenizer.get_vocab().items()}
    blank, delimiter = spelled(str(tokenizer.pad_token)), spelled(str(tokenizer.word_delimiter_token))
    built = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, spelled(str(tokenizer.unk_token))))
    built.decoder = tokenizers.decoders.CTC(blank, delimiter, cleanup=True)
    # The blank separates repeated letters, so skipping special tokens must leave it to the decoder.
    special = map(spelled, tokenizer.all_special_tokens)
    built.add_special_tokens([token for token in special if token not in (blank, delimiter)])
    return built


def _chat_template(tokenizer: Any) -> str:
    """Returns one template, even if the model has a second one for conversations with tools."""
    plain: str = tokenizer.get_chat_template()
    with_tools = tokenizer.get_chat_template(tools=[])
    if with_tools == plain:
        return plain
    first, second = (template.removesuffix("\n") for template in (with_tools, plain))
    return f"{{% if tools is defined and tools is not none %}}\n{first}{{% else %}}\n{second}{{% endif %}}"


def tokenizer_files(tokenizer: Any, task: str) -> dict[str, str]:
    """Returns the tokenizer that transformers really uses, which may differ from the checkpoint's file."""
    if hasattr(tokenizer, "backend_tokenizer"):
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
    elif getattr(tokenizer, "word_delimiter_token", None):
        backend = _ctc_tokenizer(tokenizer)
    else:
        raise taper.Error(
            f"Taper cannot reproduce {type(tokenizer).__name__}, which is Python code with no "
            "tokenizer.json. `--task tensors` exports the network alone"
        )
    files = {TOKENIZER: backend.to_str()}
    if tokenizer.chat_template and task in ("text-generation", "text2text-generation"):
        files[CHAT_TEMPLATE] = _chat_template(tokenizer)
    return files


def _positions_of(model: Any) -> int | None:
    """Returns the most positions that the model's configuration allows."""
    config = model.config.get_text_config(decoder=True)
    limits = (getattr(config, key, None) for key in _LENGTH_KEYS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    # A table of positions with a row for padding numbers the tokens from the row after that one.
    for name, module in model.named_modules():
        is_table = name.endswith("position_embeddings") and isinstance(module, torch.nn.Embedding)
        if limit and is_table and module.padding_idx is not None:
            return min(limit, module.num_embeddings - module.padding_idx - 1)
    return limit


def _lengths(model: Any, task: str, tokenizer: Any) -> dict[str, int]:
    if task in ("ctc", "object-detection"):
        return {"max_length": _UNLIMITED}
    of_tokenizer = min(getattr(tokenizer, "model_max_length", _UNLIMITED), _UNLIMITED)
    positions = _positions_of(model)
    # An encoder's input is cut at the tokenizer's limit. transformers generates past that limit.
    reads = int(min(of_tokenizer, positions or _UNLIMITED))
    writes = positions or _UNLIMITED
    if task == "text2text-generation":
        return {"max_length": writes, "max_source_length": reads}
    return {"max_length": writes if task in ("text-generation", "speech-to-text") else reads}


def _activation(config: Any, task: str) -> str:
    """Returns what transformers' pipelines apply to the logits."""
    if task == "token-classification":
        return "softmax"
    if task == "reranking" or config.problem_type == "regression":
        return "none"
    is_independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    return "sigmoid" if is_independent else "softmax"


def manifest_of(name: str, model: Any, task: str, tokenizer: Any, extractor: Any) -> dict[str, Any]:
    """Returns the members that follow from the configurations. `extractor` prepares sound or images."""
    config = model.config
    manifest = {"version": 1, "name": name, "task": task, **_lengths(model, task, tokenizer)}
    if tokenizer is not None:
        manifest["tokenizer"] = {
            "special_tokens": {k: v for k, v in tokenizer.special_tokens_map.items() if isinstance(v, str)},
            "token_type_ids": "token_type_ids" in tokenizer.model_input_names,
            "truncation_side": tokenizer.truncation_side,
            "clean_up_tokenization_spaces": _cleans_up_spaces(tokenizer),
        }
    if task in ("reranking", "text-classification", "token-classification", "object-detection"):
        manifest["labels"] = [str(config.id2label[index]) for index in range(config.num_labels)]
        if task != "object-detection":
            manifest["activation"] = _activation(config, task)
    if task in ("text-generation", "text2text-generation", "speech-to-text"):
        settings = json.loads(model.generation_config.to_json_string(use_diff=False))
        manifest["generation"] = {
            key: value
            for key, value in settings.items()
            if value is not None and not key.startswith("_") and key != "transformers_version"
        }
    if extractor is not None:
        manifest["image" if task == "object-detection" else "audio"] = json.loads(extractor.to_json_string())
    return manifest
