"""Finds a timm, torchvision or transformers model by name, and exports it."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

import torch

import taper

from ._exporter import Exporter
from ._options import Options, Report


def _timm(name: str, options: Options) -> tuple[Any, Any]:
    import timm

    model = timm.create_model(name, pretrained=options.pretrained, num_classes=options.num_labels)
    return model, torch.randn(2, *model.pretrained_cfg["input_size"])


def _take_other_heads(model: Any, untrained: Any) -> None:
    """Gives `model` each linear layer or convolution of `untrained` that has another number of outputs."""
    others = dict(untrained.named_modules())
    for name, layer in list(model.named_modules()):
        is_layer = isinstance(layer, (torch.nn.Linear, torch.nn.Conv2d)) and name in others
        if is_layer and len(layer.weight) != len(others[name].weight):
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, others[name])


def _torchvision(name: str, options: Options) -> tuple[Any, Any]:
    from torchvision import models

    if name not in models.list_models(models):
        raise taper.Error(
            f"'{name}' is not one of torchvision's classifiers. Pass other models to taper.export.module"
        )
    weights = models.get_model_weights(name).DEFAULT
    side = weights.transforms().crop_size[0]
    if not options.num_labels:
        model = models.get_model(name, weights=weights if options.pretrained else None)
    elif options.pretrained:
        # The weights also choose options of the model, such as how GoogLeNet scales its input.
        model = models.get_model(name, weights=weights)
        _take_other_heads(model, models.get_model(name, num_classes=options.num_labels))
    else:
        model = models.get_model(name, num_classes=options.num_labels)
    return model, torch.randn(2, 3, side, side)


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


def export(name: str, path: str | os.PathLike[str], options: Options) -> Report:
    """Exports a model. `name` may start with its library, as in "timm:resnet18" or "timm/resnet18"."""
    if os.path.isdir(path) or not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise taper.Error(f"{os.fspath(path)} must name a file in a folder that exists")
    qualified = name.replace("/", ":", 1) if name.startswith("timm/") else name
    library, _, bare = qualified.partition(":")
    if library not in ("timm", "torchvision", "transformers") or not bare:
        library = _library_of(name)
        bare = name
    if library == "transformers":
        from ._checkpoint import Checkpoint

        return Checkpoint(bare, options).export(path)
    if options.task not in (None, "tensors"):
        raise taper.Error(f"a model of {library} takes images and gives logits, so its only task is tensors")
    model, images = (_timm if library == "timm" else _torchvision)(bare, options)
    return Report(library, notes=Exporter(model, (images,), (0,), options.only_inference).write(path, {}))
