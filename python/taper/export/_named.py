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
class NamedModel:
    """A model from a library, with example inputs and the axes of those inputs that may vary."""

    library: str
    module: Any
    inputs: tuple[Any, ...]
    dynamic: tuple[int, ...] = (0,)


def _timm(name: str, pretrained: bool) -> NamedModel:
    import timm

    model = timm.create_model(name, pretrained=pretrained)
    return NamedModel("timm", model, (torch.randn(2, *model.pretrained_cfg["input_size"]),))


def _torchvision(name: str, pretrained: bool) -> NamedModel:
    from torchvision import models

    if name not in models.list_models(models):
        raise taper.Error(
            f"'{name}' is not one of torchvision's classifiers. Pass other models to taper.export.module"
        )
    weights = models.get_model_weights(name).DEFAULT
    side = weights.transforms().crop_size[0]
    return NamedModel(
        "torchvision",
        models.get_model(name, weights=weights if pretrained else None),
        (torch.randn(2, 3, side, side),),
    )


def _with_plain_forward(model: Any, names: Sequence[str], **options: Any) -> Any:
    """Makes a transformers model take the inputs in `names` by position, and return plain tensors.

    The model itself is changed, and not wrapped, so that its weights keep their names.
    """
    original = model.forward

    def run(**inputs: Any) -> Any:
        outputs = original(**{name: inputs[name] for name in names}, **options)
        if "start_logits" in outputs:
            return outputs.start_logits, outputs.end_logits
        return outputs["logits" if "logits" in outputs else "last_hidden_state"]

    def image_forward(pixel_values: Any) -> Any:
        return run(pixel_values=pixel_values)

    def text_forward(input_ids: Any, attention_mask: Any = None, token_type_ids: Any = None) -> Any:
        return run(input_ids=input_ids, attention_mask=attention_mask, token_type_ids=token_type_ids)

    model.forward = image_forward if "pixel_values" in names else text_forward
    return model


def _takes_token_types(name: str, model: Any) -> bool:
    """Returns whether a text model's config or tokenizer says that the model uses `token_type_ids`."""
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


def _transformers(name: str, pretrained: bool, token_types: bool) -> NamedModel:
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
    model_class = getattr(transformers, architecture) if has_head else transformers.AutoModel
    if pretrained:
        model = model_class.from_pretrained(name, dtype=torch.float32)
    elif has_head:
        model = model_class(config).float()
    else:
        model = model_class.from_config(config).float()
    if model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        size = (side, side) if isinstance(side, int) else tuple(side)
        images = torch.randn(2, getattr(config, "num_channels", 3), *size)
        return NamedModel("transformers", _with_plain_forward(model, ["pixel_values"]), (images,))
    if model.main_input_name != "input_ids":
        raise taper.Error(
            f"'{name}' takes {model.main_input_name}. Export it with taper.export.module and an example input"
        )
    # The example has two sequences of 8 tokens, the second of which ends in 2 tokens of padding.
    ids = torch.randint(model.get_input_embeddings().num_embeddings, (2, 8))
    mask = (torch.arange(8) < torch.tensor([[8], [6]])).long()
    inputs = {"input_ids": ids, "attention_mask": mask}
    if token_types or _takes_token_types(name, model):
        has_several_types = getattr(config, "type_vocab_size", 2) > 1
        second_half = (torch.arange(8) >= 4).long()
        inputs["token_type_ids"] = second_half * mask * has_several_types
    options = {"use_cache": False} if causal else {}
    return NamedModel(
        "transformers", _with_plain_forward(model, list(inputs), **options), tuple(inputs.values()), (0, 1)
    )


def _library_of(name: str) -> str:
    """Returns the first library that has a model of this name. Folders and hub names belong to
    transformers.
    """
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


def find(name: str, pretrained: bool, token_types: bool) -> NamedModel:
    """Loads a model. `name` may start with its library, as in "timm:resnet18" or "timm/resnet18"."""
    qualified = name.replace("/", ":", 1) if name.startswith("timm/") else name
    library, _, bare = qualified.partition(":")
    if library not in ("timm", "torchvision", "transformers") or not bare:
        library = _library_of(name)
        bare = name
    if library == "transformers":
        return _transformers(bare, pretrained, token_types)
    if library == "timm":
        return _timm(bare, pretrained)
    return _torchvision(bare, pretrained)
