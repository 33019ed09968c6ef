"""Compares Taper with eager on architectures that a rule chooses. A whole run writes docs/coverage.md."""

import argparse
import fnmatch
import os
import signal
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers as hf
from torch.utils import _pytree as pytree
from tqdm import tqdm

import pool
import taper
from onnx_runner import open_checked, run
from oracle import assert_close_to_largest, save

from . import generation_survey
from .running import in_processes, write_section

MOST_PARAMETERS, MOST_SECONDS = 120e6, 120
SHALLOW = {
    "num_hidden_layers": 2,
    "num_layers": 2,
    "encoder_layers": 2,
    "decoder_layers": 2,
    "num_decoder_layers": 2,
}
NARROW = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "head_dim": 16}
NARROW |= {"num_attention_heads": 4, "num_key_value_heads": 2, "ffn_dim": 96}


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
    model = pool.within_limit(lambda: hf.AutoModel.from_config(config), MOST_PARAMETERS)
    inputs = pool.inputs_of(model, tokens=12, decoder_tokens=5, samples=4000)
    return Tensors(model, pool.without_cache(config)), (), inputs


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
    if library == "timm":
        return [lambda: (*pool.from_timm(bare, MOST_PARAMETERS), {})]
    return [lambda: (*pool.from_torchvision(bare), {})]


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
    parser.add_argument(
        "--generation",
        action="store_true",
        help="generate with the pool's causal models. Names such as 'qwen*' choose among all causal models",
    )
    options = parser.parse_args()
    patterns = options.names
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity(hf.logging.CRITICAL)
    if options.generation:
        sys.exit(generation_survey.main(patterns))
    names = [name for name in pool.chosen() if any(fnmatch.fnmatchcase(name, p) for p in patterns or "*")]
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
