"""Small decoders with a static key-value cache."""

import torch
import transformers as hf

LENGTH = 200
SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": lambda: hf.LlamaConfig(**GROUPED),
    "llama-eager": lambda: hf.LlamaConfig(**GROUPED, attn_implementation="eager"),
    "qwen3": lambda: hf.Qwen3Config(**GROUPED),
    "gpt2": lambda: hf.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
}


def step(program, tokens, start, end):
    return program(input_ids=tokens[:, start:end], cache_position=torch.arange(start, end))
