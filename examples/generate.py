"""Streams a language model's continuation of a text, taking the likeliest token each time.

    python generate.py "The Eiffel Tower is in the city of"

The first run exports the model, which needs PyTorch and transformers. Later runs need only the file.
"""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import taper

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def export(model: Any, path: Path, length: int = 1024, strict: bool = False) -> None:
    """The keys and values of `length` tokens become the program's state."""
    import torch
    from transformers import GenerationConfig
    from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

    model.generation_config = GenerationConfig(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(model.eval(), 1, length)
    count = torch.export.Dim("count", max=length - 1)
    inputs = {"input_ids": torch.ones(1, 3, dtype=torch.long), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: count}, "cache_position": {0: count}}
    with torch.no_grad():
        torch.export.save(torch.export.export(cached, (), inputs, dynamic_shapes=shapes, strict=strict), path)


def generate(model: taper.Program, prompt: list[int], count: int) -> Iterator[int]:
    """The first call reads the whole prompt, and each later one a single token."""
    conversation, position, tokens = model.clone(), 0, prompt
    for _ in range(count):
        positions = taper.arange(position, position + len(tokens))
        logits = conversation(input_ids=taper.tensor([tokens]), cache_position=positions)
        position, tokens = position + len(tokens), [int(logits[0, -1].argmax())]
        yield tokens[0]


if __name__ == "__main__":
    text = " ".join(sys.argv[1:]) or sys.exit(__doc__)
    name = os.environ.get("MODEL", NAME)
    path = Path(f"{Path(name).name}.pt2")
    if not path.exists():
        from transformers import AutoModelForCausalLM

        export(AutoModelForCausalLM.from_pretrained(name, dtype="float32"), path)
    tokenizer, stream = Tokenizer.from_pretrained(name), DecodeStream(skip_special_tokens=False)
    special = {index for index, token in tokenizer.get_added_tokens_decoder().items() if token.special}
    print(text, end="")
    for token in generate(taper.load(path), tokenizer.encode(text).ids, 100):
        if token in special:
            break
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()
