"""Compares Taper with eager on architectures that a rule chooses. A whole run writes docs/coverage.md."""

import argparse
import collections
import fnmatch
import os
import re
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import timm
import torch
import torchvision.models as tv
import transformers as hf
from torch.utils import _pytree as pytree
from tqdm import tqdm
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

import taper
from architectures import randomized
from onnx_runner import open_checked, run
from oracle import assert_close_to_largest, save

from .running import in_processes, write_section

MOST_PARAMETERS, MOST_SECONDS = 120e6, 120
SMALLNESS = "atto femto pico nano xxs xs tiny _t$ small _s$ b0 s0 ".split(" ")
SHALLOW = {
    "num_hidden_layers": 2,
    "num_layers": 2,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "num_decoder_layers": 2,
}
NARROW = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "ffn_dim": 96}


def chosen():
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


def within_limit(build):
    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in build().parameters())
    assert count <= MOST_PARAMETERS, f"{count} parameters"
    return randomized(build()).float().eval()


def from_torchvision(name):
    family = tv.get_model_builder(name).__module__
    options = {"weights_backbone": None} if "segmentation" in family else {}
    model = randomized(tv.get_model(name, **options)).eval()
    side = 299 if "inception" in family else 224
    shape = (1, 3, 16, side, side) if "video" in family else (1, 3, side, side)
    return model, tuple(torch.randn(shape) for _ in range(1 + ("optical_flow" in family))), {}


def from_timm(name):
    model = within_limit(lambda: timm.create_model(name))
    return model, (torch.randn(1, *model.default_cfg.get("input_size", (3, 224, 224))),), {}


def shrunk(config, sizes):
    """The same architecture with smaller sizes, in every part."""
    own = {
        key: size
        for key, size in sizes.items()
        if isinstance(getattr(config, key, None), int) and getattr(config, key) > size
    }
    parts = {
        key: shrunk(getattr(config, key), sizes) for key in config.sub_configs if getattr(config, key, None)
    }
    return type(config)(**own, **parts)


def from_transformers(kind, sizes):
    config = shrunk(hf.AutoConfig.for_model(kind), sizes)
    model = within_limit(lambda: hf.AutoModel.from_config(config))
    side = getattr(getattr(config, "vision_config", config), "image_size", None) or 224
    inputs = {
        "input_ids": torch.randint(3, 20, (1, 12)),
        "pixel_values": torch.randn(1, 3, *([side] * 2 if isinstance(side, int) else side)),
        "input_values": torch.randn(1, 4000),
    }
    names = [model.main_input_name, *["pixel_values"] * hasattr(model, "get_text_features")]
    kwargs = {name: inputs[name] for name in names}
    kwargs |= {"decoder_input_ids": torch.randint(3, 20, (1, 5))} if config.is_encoder_decoder else {}
    return (
        Tensors(model, {"use_cache": False} if hasattr(config.get_text_config(), "use_cache") else {}),
        (),
        kwargs,
    )


class Tensors(torch.nn.Module):
    def __init__(self, model, options):
        super().__init__()
        self.model, self.options = model, options

    def forward(self, **inputs):
        leaves = pytree.tree_leaves(self.model(**inputs, **self.options))
        return [t for t in leaves if isinstance(t, torch.Tensor) and t.is_floating_point()][:1]


def attempts(name):
    library, bare = name.split("/")
    if library == "transformers":
        return [lambda sizes=sizes: from_transformers(bare, sizes) for sizes in (SHALLOW | NARROW, SHALLOW)]
    return [lambda: (from_timm if library == "timm" else from_torchvision)(bare)]


@torch.no_grad()
def examine(name):
    """Yields True and then "" or the failure; or nothing, if PyTorch cannot make, run or export the model."""
    signal.alarm(MOST_SECONDS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # An export that fails prints its whole graph.
    with tempfile.TemporaryDirectory() as folder:
        for build in attempts(name):
            try:
                torch.manual_seed(0)
                model, args, kwargs = build()
                expected = model(*args, **kwargs)
                assert all(0 < t.abs().max() < torch.inf for t in pytree.tree_leaves(expected))
                path = save(Path(folder, "model.pt2"), model, *args, kwargs=kwargs)
            except Exception:
                continue
            yield True
            signal.alarm(MOST_SECONDS)
            try:
                assert_close_to_largest(taper.load(path)(*args, **kwargs), expected)
                taper.load(path, optimize=False).save(Path(folder, "model.onnx"))
                results = run(open_checked(Path(folder, "model.onnx")), *args, *kwargs.values())
                assert_close_to_largest([x for name, x in results.items() if ".next" not in name], expected)
                yield ""
            except Exception as error:
                yield (
                    " ".join(str(error).replace(f"{path}: ", "").split())[:200]
                    or "the results differ in shape"
                )
            return


def main():
    parser = argparse.ArgumentParser(prog="tools/survey", description=__doc__)
    parser.add_argument("names", nargs="*", help="such as timm/*")
    patterns = parser.parse_args().names
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    names = [name for name in chosen() if any(fnmatch.fnmatchcase(name, p) for p in patterns or "*")]
    results = {}
    for name, found, status in tqdm(in_processes(examine, names), total=len(names), disable=None):
        if found:
            results[name] = found[1] if found[1:] else f"the process ended with {status}"
            tqdm.write(f"{name}: {results[name] or 'matches'}")
    lines = ["| Library | Chosen | Exported | Match | Which |", "| --- | ---: | ---: | ---: | --- |"]
    for library in ("torchvision/", "timm/", "transformers/"):
        own = {
            name.removeprefix(library): results[name]
            for name in names
            if name.startswith(library) and name in results
        }
        counts = sum(name.startswith(library) for name in names), len(own), list(own.values()).count("")
        lines.append(f"| {library[:-1]} | {' | '.join(map(str, counts))} | {', '.join(own)} |")
    failures = [f"- `{name}`: {results[name]}" for name in names if results.get(name)]
    lines += ["", f"Of {len(results)} that export, {len(results) - len(failures)} load and match.", *failures]
    print("\n".join(lines))
    if not patterns:
        write_section("tools/survey", lines)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
