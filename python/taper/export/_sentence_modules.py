"""Reads what sentence-transformers does around a model: prompts, pooling, dense layers and normalization."""

from __future__ import annotations

import json
import posixpath
from dataclasses import dataclass, field
from typing import Any

from transformers.utils import cached_file

import taper

# Older checkpoints have a flag for each mode. The results are joined in this order.
_POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = {"Identity": "identity", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu"}
# Settings that change the embedding, and that Taper does not have.
_UNSUPPORTED = (
    "truncate_dim",
    "use_residual",
    "processing_kwargs",
    "query_length",
    "document_length",
    "query_expansion",
)


def _by_the_mean() -> dict[str, Any]:
    return {
        "pooling": ["mean"],
        "normalize": False,
        "prompts": {},
        "include_prompt": True,
        "dense": [],
    }


@dataclass
class SentenceModules:
    """`embedding` is the manifest's member of that name. The defaults are those of a bare encoder."""

    embedding: dict[str, Any] = field(default_factory=_by_the_mean)
    lower_case: bool = False
    max_length: int | None = None


def find_file(name: str, *path: str) -> str | None:
    """Returns the local path of a file of a checkpoint, or None if the checkpoint has no such file."""
    return cached_file(name, posixpath.join(*path), _raise_exceptions_for_missing_entries=False)


def _read_json(name: str, *path: str) -> Any:
    found = find_file(name, *path)
    if found is None:
        return {}
    with open(found, encoding="utf-8-sig") as file:
        try:
            return json.load(file)
        except ValueError as error:
            raise taper.Error(f"{posixpath.join(*path)} is not JSON: {error}") from None


def _refusal(what: str) -> taper.Error:
    return taper.Error(
        f"Taper cannot reproduce sentence-transformers' {what}. `--task tensors` exports the network alone"
    )


def _read_settings(name: str, *path: str) -> dict[str, Any]:
    settings: dict[str, Any] = _read_json(name, *path)
    for key in _UNSUPPORTED:
        if settings.get(key):
            raise _refusal(f"setting {key}")
    for key in ("module_input_name", "module_output_name"):
        if path[-1] == "config.json" and settings.get(key) not in (None, "sentence_embedding"):
            raise _refusal(f"setting {key}={settings[key]!r}")
    return settings


def _pooling(settings: dict[str, Any]) -> list[str]:
    modes = settings.get("pooling_mode") or [
        mode for key, mode in _POOLING_FLAGS.items() if settings.get(key)
    ]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    for mode in modes:
        if mode not in _POOLING_FLAGS.values():
            raise _refusal(f"pooling mode {mode!r}")
    return modes


def _dense(name: str, folder: str) -> dict[str, Any]:
    activation = _read_settings(name, folder, "config.json").get("activation_function", "Tanh")
    if activation.rpartition(".")[2] not in _ACTIVATIONS:
        raise _refusal(f"activation {activation}")
    path = find_file(name, folder, "model.safetensors") or find_file(name, folder, "pytorch_model.bin")
    if path is None:
        raise taper.Error(f"the folder {folder} has no weights")
    weights = taper.load_tensors(path)
    weight = weights["linear.weight"]
    return {
        "weight": weight.float().tolist(),
        "bias": weights.get("linear.bias", taper.zeros(weight.shape[0])).float().tolist(),
        "activation": _ACTIVATIONS[activation.rpartition(".")[2]],
    }


def listed(name: str) -> list[tuple[str, str]]:
    """Returns the class and the folder of each module of a sentence-transformers checkpoint."""
    try:
        modules = _read_json(name, "modules.json")
        return [(module["type"].rpartition(".")[2], module["path"]) for module in modules]
    except (KeyError, TypeError, AttributeError):
        raise taper.Error("modules.json must be a list of modules, each with a type and a path") from None


def read(name: str, modules: list[tuple[str, str]]) -> SentenceModules:
    """Takes what `listed` returned. The order must be a model, pooling, dense layers and a normalization."""
    found = SentenceModules()
    if not modules:
        return found
    embedding = found.embedding
    for index, (kind, folder) in enumerate(modules):
        if (index, kind) == (0, "Transformer"):
            settings = _read_settings(name, folder, "sentence_bert_config.json")
            found.max_length = settings.get("max_seq_length")
            found.lower_case = bool(settings.get("do_lower_case"))
        elif (index, kind) == (1, "Pooling"):
            settings = _read_settings(name, folder, "config.json")
            embedding["pooling"] = _pooling(settings)
            embedding["include_prompt"] = settings.get("include_prompt", True)
        elif index > 1 and kind == "Dense" and not embedding["normalize"]:
            embedding["dense"].append(_dense(name, folder))
        elif index > 1 and kind == "Normalize":
            _read_settings(name, folder, "config.json")
            embedding["normalize"] = True
        elif kind != "Dropout":
            raise _refusal(f"module {kind} at position {index}")
    settings = _read_settings(name, "config_sentence_transformers.json")
    # sentence-transformers gives every model these two.
    embedding["prompts"] = {"query": "", "document": ""}
    embedding["prompts"] |= {key: text or "" for key, text in (settings.get("prompts") or {}).items()}
    if settings.get("default_prompt_name"):
        embedding["default_prompt_name"] = settings["default_prompt_name"]
    return found
