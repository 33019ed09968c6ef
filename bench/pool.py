"""The public architectures that a rule chooses, for tools/survey and for the benchmark's draws."""

import collections
import re
from collections.abc import Callable, Iterator
from typing import Any

import timm
import torch
import torchvision.models as tv
import transformers as hf
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

SMALLNESS = "atto femto pico nano xxs xs tiny _t$ small _s$ b0 s0 ".split(" ")
MOST_PARAMETERS = 400e6


def chosen() -> Iterator[str]:
    """By name, in a fixed order."""
    families = collections.defaultdict(list)
    for name in tv.list_models():
        families[tv.get_model_builder(name).__module__].append(name)
    for family, names in sorted(families.items()):
        if not re.search("quantization|detection", family):
            yield "torchvision/" + min(
                names, key=lambda name: tv.get_model_weights(name).DEFAULT.meta["num_params"]
            )
    for family in timm.list_modules()[::2]:
        if names := timm.list_models(module=family):
            yield "timm/" + next(name for word in SMALLNESS for name in names if re.search(word, name))
    yield from (f"transformers/{kind}" for kind in sorted(MODEL_MAPPING_NAMES)[::4])


def causal() -> list[str]:
    """The chosen kinds of transformers that have a class for causal language modeling."""
    kinds = (name.removeprefix("transformers/") for name in chosen() if name.startswith("transformers/"))
    return [kind for kind in kinds if kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]


def randomized(module: nn.Module) -> nn.Module:
    """Some libraries start a head or a residual branch at zero, which would hide every error."""
    with torch.no_grad():
        for parameter in module.parameters():
            if not parameter.any():
                parameter.normal_(std=0.05)
    return module


def within_limit(build: Callable[[], nn.Module], most_parameters: float) -> nn.Module:
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    if count > most_parameters:
        raise ValueError(f"{count} parameters")
    return randomized(build()).float().eval()


def from_torchvision(name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    family = tv.get_model_builder(name).__module__
    options = {"weights_backbone": None} if "segmentation" in family else {}
    model = randomized(tv.get_model(name, **options)).eval()
    side = 299 if "inception" in family else 224
    shape = (1, 3, 16, side, side) if "video" in family else (1, 3, side, side)
    return model, tuple(torch.randn(shape) for _ in range(1 + ("optical_flow" in family)))


def from_timm(name: str, most_parameters: float) -> tuple[nn.Module, tuple[Tensor, ...]]:
    model = within_limit(lambda: timm.create_model(name), most_parameters)
    return model, (torch.randn(1, *model.default_cfg.get("input_size", (3, 224, 224))),)


def inputs_of(model: nn.Module, tokens: int, decoder_tokens: int, samples: int) -> dict[str, Tensor]:
    """For a model of transformers."""
    config = model.config
    side = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
    inputs = {
        "input_ids": torch.randint(3, 20, (1, tokens)),
        "pixel_values": torch.randn(1, 3, *([side] * 2 if isinstance(side, int) else side)),
        "input_values": torch.randn(1, samples),
    }
    names = [model.main_input_name, *["pixel_values"] * hasattr(model, "get_text_features")]
    decoder = {"decoder_input_ids": torch.randint(3, 20, (1, decoder_tokens))}
    return {name: inputs[name] for name in names} | (decoder if config.is_encoder_decoder else {})


def without_cache(config: Any) -> dict[str, bool]:
    return {"use_cache": False} if hasattr(config.get_text_config(), "use_cache") else {}


class FirstFloats(nn.Module):
    """Returns a model's first floating-point result. With `names`, it passes the inputs by those names."""

    def __init__(self, model: nn.Module, names: list[str] | None = None, **fixed: Any) -> None:
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs: Tensor) -> Tensor:
        result = (
            self.model(**dict(zip(self.names, inputs)), **self.fixed) if self.names else self.model(*inputs)
        )
        return next(t for t in pytree.tree_leaves(result) if isinstance(t, Tensor) and t.is_floating_point())


def at_real_size(library: str, name: str) -> tuple[nn.Module, tuple[Tensor, ...]]:
    """The library's default sizes, on one image, 128 tokens or two seconds of sound."""
    if library == "transformers":
        config = hf.AutoConfig.for_model(name)
        model = within_limit(lambda: hf.AutoModel.from_config(config), MOST_PARAMETERS)
        named = inputs_of(model, tokens=128, decoder_tokens=32, samples=32000)
        return FirstFloats(model, list(named), **without_cache(config)), tuple(named.values())
    model, inputs = from_timm(name, MOST_PARAMETERS) if library == "timm" else from_torchvision(name)
    return FirstFloats(model), inputs
