"""Compares an exported decoder's logits and greedy tokens with those of transformers' model."""

import json

import torch

import taper
import taper.text
from oracle import assert_close_to_largest

NEW_TOKENS = 12
PROMPTS = [[5], [17, 8, 40, 9], list(range(50, 71))]


@torch.no_grad()
def assert_generates_like(model, path):
    """The prompts run in one batch and alone, and are read in chunks and one token at a time."""
    loaded = taper.text.load(path)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    sequences = [model.generate(torch.tensor([prompt]), **options)[0].tolist() for prompt in PROMPTS]
    completions = loaded.complete(PROMPTS, **options)
    completions += [loaded.complete(prompt, **options) for prompt in PROMPTS]
    for completion, prompt, sequence in zip(completions, PROMPTS * 2, sequences * 2):
        expected = sequence[len(prompt) :]
        assert completion.tokens == expected, f"the greedy tokens are {completion.tokens}, not {expected}"
    if json.loads(loaded.program.extra_files["taper/text.json"])["execution"] == "whole":
        return  # Such a model need not be causal, so its earlier logits may depend on the chunks.
    logits = [model(input_ids=torch.tensor([ids]), use_cache=False).logits[0] for ids in sequences]
    for chunk in (1, 9):
        assert_close_to_largest(loaded._model._step_logits(sequences, chunk), logits)
