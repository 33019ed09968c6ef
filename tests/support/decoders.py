"""Small decoders with a static key-value cache."""

import torch
import transformers as hf
from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

LENGTH = 200
SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": lambda: hf.LlamaConfig(**GROUPED),
    "llama-eager": lambda: hf.LlamaConfig(**GROUPED, attn_implementation="eager"),
    "qwen3": lambda: hf.Qwen3Config(**GROUPED),
    "gpt2": lambda: hf.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
}


def export(model, path, length, strict):
    """The keys and values of `length` tokens become the program's state."""
    model.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleWithStaticCache(model.eval(), 1, length)
    count = torch.export.Dim("count", max=length - 1)
    inputs = {"input_ids": torch.ones(1, 3, dtype=torch.long), "cache_position": torch.arange(3)}
    shapes = {"input_ids": {1: count}, "cache_position": {0: count}}
    with torch.no_grad():
        torch.export.save(torch.export.export(cached, (), inputs, dynamic_shapes=shapes, strict=strict), path)


def step(program, tokens, start, end):
    return program(input_ids=tokens[:, start:end], cache_position=torch.arange(start, end))
