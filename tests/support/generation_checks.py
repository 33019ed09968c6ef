"""Compares an exported decoder's logits and greedy tokens with those of transformers' model."""

import torch

import taper
import taper.text
from oracle import assert_close_to_largest

NEW_TOKENS = 12
PROMPTS = [[5], [17, 8, 40, 9], list(range(50, 71))]


def greedy(model, prompt):
    """The model has no cache here, so that a flaw of transformers' cache cannot be the expected result."""
    ids = torch.tensor([prompt])
    for _ in range(NEW_TOKENS):
        ids = torch.cat([ids, model(input_ids=ids, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    return ids[0].tolist()


@torch.no_grad()
def assert_generates_like(model, path):
    """The prompts run in one batch and alone, and are read in chunks and one token at a time."""
    loaded = taper.text.load(path)
    sequences = [greedy(model, prompt) for prompt in PROMPTS]
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False}
    completions = loaded.complete(PROMPTS, **options)
    completions += [loaded.complete(prompt, **options) for prompt in PROMPTS]
    for completion, prompt, sequence in zip(completions, PROMPTS * 2, sequences * 2):
        expected = sequence[len(prompt) :]
        ends = [i + 1 for i, token in enumerate(expected) if token == model.generation_config.eos_token_id]
        expected = expected[: min(ends, default=NEW_TOKENS)]
        assert completion.tokens == expected, f"the greedy tokens are {completion.tokens}, not {expected}"
    if '"execution": "whole"' in loaded.program.extra_files["taper/text.json"]:
        return  # Such a model need not be causal, so its earlier logits may depend on the chunks.
    logits = [model(input_ids=torch.tensor([ids]), use_cache=False).logits[0] for ids in sequences]
    for chunk in (1, 9):
        assert_close_to_largest(loaded._model._step_logits(sequences, chunk), logits)
