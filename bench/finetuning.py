"""A step of LoRA and QLoRA on a language model, beside PEFT's in float32: its time, and its peak memory.

    finetuning.py [--model NAME] [--folder DIR] [--tokens N] [--targets A,B] [--threads N] [ENGINE...]

An engine is `peft`, or a scheme (`float`, `int8-dynamic`, `int4-dynamic`, ...) with any of `+chunked` for the
loss in chunks and `+budget` for a memory budget. Each runs in a process of its own. Memory is the peak of the
resident set above what that process held after its imports, so it includes loading the model.
"""

import argparse
import importlib
import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from engines import Call, memory, serve
from measure import time_engines
from report import markdown, milliseconds

ENGINES = [
    "peft",
    "float",
    "int8-dynamic",
    "int4-dynamic",
    "int4-dynamic+chunked",
    "int4-dynamic+chunked+budget",
]
RANK, ALPHA, BUDGET = 8, 16, 0.1
# The parent's options reach each engine's process through this variable.
SETTINGS = "FINETUNING_SETTINGS"


def model_file(stem: Path, scheme: str) -> Path:
    return Path(f"{stem}.pt2" if scheme == "float" else f"{stem}.{scheme}.taper")


def prepare(model: str, stem: Path, scheme: str) -> None:
    """Calibration would change no time and no size, so there is none."""
    exported = model_file(stem, "float")
    if not exported.exists():
        subprocess.run([sys.executable, "-m", "taper.export", model, "-o", exported], check=True)
    if not model_file(stem, scheme).exists():
        import taper

        taper.quantize(taper.load(exported), scheme, calibration_tokens=0).save(model_file(stem, scheme))


def next_token_loss(library: Any, logits: Any, labels: Any) -> Any:
    return library.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


def with_peft(settings: dict[str, Any]) -> tuple[Any, Any]:
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(settings["model"], dtype=torch.float32)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=settings["targets"])
    model = peft.get_peft_model(base, config).train()
    return model, lambda ids, labels: next_token_loss(torch, model(ids, use_cache=False).logits, labels)


def with_taper(settings: dict[str, Any], path: Path, variants: list[str]) -> tuple[Any, Any]:
    import taper

    model = taper.lora.add(taper.load(path), settings["targets"], rank=RANK, alpha=ALPHA).train()
    chunked = taper.lora.with_cross_entropy(model) if "chunked" in variants else None

    def loss_of(ids: Any, labels: Any) -> Any:
        return chunked(ids, target=labels) if chunked else next_token_loss(taper, model(ids), labels)

    return model, taper.compile(loss_of, memory_budget=BUDGET) if "budget" in variants else loss_of


def training_step(library: Any, model: Any, loss_of: Any, tokens: int) -> Call:
    text = library.tensor([random.Random(0).choices(range(1000), k=tokens + 1)])
    optimizer = library.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)

    def step() -> Any:
        optimizer.zero_grad()
        loss = loss_of(text[:, :-1], text[:, 1:])
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def run_engine(engine: str, stem: str, threads: str) -> None:
    """Answers as engines.py does."""
    settings = json.loads(os.environ[SETTINGS])
    scheme, *variants = engine.split("+")
    library: Any = importlib.import_module("torch" if engine == "peft" else "taper")
    for name in ("peft", "transformers.models.llama.modeling_llama") if engine == "peft" else ("taper.lora",):
        importlib.import_module(name)
    library.set_num_threads(int(threads))
    resident = memory("VmRSS")
    if engine == "peft":
        model, loss_of = with_peft(settings)
    else:
        model, loss_of = with_taper(settings, model_file(Path(stem), scheme), variants)
    step = training_step(library, model, loss_of, settings["tokens"])
    print(json.dumps({"loss": step()}), flush=True)
    serve(step, resident)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("engines", nargs="*", default=ENGINES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("build/bench"))
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--targets", type=lambda text: text.split(","), default=["q_proj", "v_proj"])
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    stem = options.folder / Path(options.model).name
    for scheme in {engine.split("+")[0] for engine in options.engines} - {"peft"}:
        prepare(options.model, stem, scheme)
    os.environ[SETTINGS] = json.dumps({name: vars(options)[name] for name in ("model", "tokens", "targets")})
    results = time_engines(stem, options.engines, options.threads, options.rounds, 0.5, Path(__file__).name)

    # A new adapter changes nothing, so each first loss is that of the model itself.
    losses = {engine: result.facts["loss"] for engine, result in results.items()}
    if not math.isclose(min(losses.values()), max(losses.values()), rel_tol=0.1):
        sys.exit(f"the engines disagree on the loss: {losses}")
    rows = [
        [f"A step of {options.tokens} tokens", "Time, ms", "Lead over PEFT", "Peak memory, MB", "First loss"]
    ]
    for engine, result in results.items():
        lead = f"{results['peft'].time / result.time:.2f}" if "peft" in results else ""
        memory_and_loss = [f"{result.memory / 1e6:.0f}", f"{losses[engine]:.3f}"]
        rows.append([engine.replace("+", ", "), milliseconds(result.time), lead, *memory_and_loss])
    print(markdown(rows))


if __name__ == "__main__":
    if SETTINGS in os.environ:
        run_engine(*sys.argv[1:])
    else:
        main()
