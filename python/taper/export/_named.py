"""Finds a timm, torchvision or transformers model by name, with example inputs for it."""

from __future__ import annotations

import importlib.util
import inspect
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

import taper


@dataclass
class Found:
    library: str
    module: Any
    inputs: tuple[Any, ...]
    dynamic: tuple[int, ...] = (0,)


def _timm(name: str, pretrained: bool) -> Found:
    import timm

    model = timm.create_model(name, pretrained=pretrained)
    return Found("timm", model, (torch.randn(2, *model.pretrained_cfg["input_size"]),))


def _torchvision(name: str, pretrained: bool) -> Found:
    from torchvision import models

    if name not in models.list_models(models):
        raise taper.Error(
            f"'{name}' is not one of torchvision's classifiers. Pass other models to taper.export.module"
        )
    weights = models.get_model_weights(name).DEFAULT
    side = weights.transforms().crop_size[0]
    return Found(
        "torchvision",
        models.get_model(name, weights=weights if pretrained else None),
        (torch.randn(2, 3, side, side),),
    )


def _with_plain_forward(model: Any, names: Sequence[str], **options: Any) -> Any:
    """Has a transformers model take those tensors by position, and return tensors.

    The model itself is changed, and not wrapped, so that its weights keep their names.
    """
    original = model.forward

    def run(**inputs: Any) -> Any:
        outputs = original(**{name: inputs[name] for name in names}, **options)
        if "start_logits" in outputs:
            return outputs.start_logits, outputs.end_logits
        return outputs["logits" if "logits" in outputs else "last_hidden_state"]

    def of_images(pixel_values: Any) -> Any:
        return run(pixel_values=pixel_values)

    def of_text(input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Any:
        return run(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)

    model.forward = of_images if "pixel_values" in names else of_text
    return model


def _takes_token_types(name: str, model: Any) -> bool:
    import transformers

    if "token_type_ids" not in inspect.signature(model.forward).parameters:
        return False
    if getattr(model.config, "type_vocab_size", 0) > 1:
        return True
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError, ImportError):  # A folder may hold the weights alone.
        return False
    return "token_type_ids" in tokenizer.model_input_names


def _transformers(name: str, pretrained: bool, token_types: bool) -> Found:
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.is_encoder_decoder:
        raise taper.Error(
            f"'{name}' is an encoder-decoder model. Export its two halves with taper.export.module"
        )
    architecture = (config.architectures or [""])[0]
    causal = architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    # A checkpoint that was only pretrained, such as a masked language model, is wanted as an encoder.
    has_head = causal or architecture.endswith(("Classification", "QuestionAnswering"))
    kind = getattr(transformers, architecture) if has_head else transformers.AutoModel
    if pretrained:
        model = kind.from_pretrained(name, dtype=torch.float32)
    else:
        model = (kind(config) if has_head else kind.from_config(config)).float()
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        size = (side, side) if isinstance(side, int) else tuple(side)
        images = torch.randn(2, getattr(config, "num_channels", 3), *size)
        return Found("transformers", _with_plain_forward(model, ["pixel_values"]), (images,))
    if model.main_input_name != "input_ids":
        raise taper.Error(
            f"'{name}' takes {model.main_input_name}. Export it with taper.export.module and an example input"
        )
    ids = torch.randint(model.get_input_embeddings().num_embeddings, (2, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    if token_types or _takes_token_types(name, model):
        inputs["token_type_ids"] = (
            (torch.arange(8) >= 4).long() * mask * (getattr(config, "type_vocab_size", 2) > 1)
        )
    options = {"use_cache": False} if causal else {}
    return Found(
        "transformers", _with_plain_forward(model, list(inputs), **options), (*inputs.values(),), (0, 1)
    )


def _library_of(name: str) -> str:
    if os.path.isdir(name) or "/" in name:
        return "transformers"
    if importlib.util.find_spec("timm") and importlib.import_module("timm").is_model(name):
        return "timm"
    if (
        importlib.util.find_spec("torchvision")
        and name in importlib.import_module("torchvision.models").list_models()
    ):
        return "torchvision"
    return "transformers"


def find(name: str, pretrained: bool, token_types: bool) -> Found:
    """`name` may start with its library, as in "timm:resnet18"; otherwise the first that has it is used."""
    library, _, bare = (name.replace("/", ":", 1) if name.startswith("timm/") else name).partition(":")
    if library not in ("timm", "torchvision", "transformers") or not bare:
        library, bare = _library_of(name), name
    if library == "transformers":
        return _transformers(bare, pretrained, token_types)
    return (_timm if library == "timm" else _torchvision)(bare, pretrained)
