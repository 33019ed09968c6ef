"""Decoders exported with transformers' static key-value cache."""

import math

import pytest
import torch
import transformers as hf

import taper
from decoders import LENGTH, MODELS, export, step
from oracle import assert_close_to_largest, report


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("name", "strict"), [*((name, False) for name in MODELS), ("llama", True)])
def test_conversations_keep_their_own_caches_and_never_copy_them(name, strict, tmp_path):
    torch.manual_seed(0)
    model, path = hf.AutoModelForCausalLM.from_config(MODELS[name]()).eval(), tmp_path / "m.pt2"
    texts = torch.randint(99, (2, 1, 90))
    with torch.no_grad():
        expected = [model(text, use_cache=False).logits for text in texts]
    export(model, path, LENGTH, strict)

    taper.load(path).save(path := tmp_path / "m.taper")
    assert bytes(LENGTH * 16 * 4) not in path.read_bytes()
    first = taper.load(path)
    conversations = [first, first.clone()]
    for start, end in [(0, 5), (5, 6), (6, 7), (7, 88), (88, 89), (89, 90), (0, 2), (2, 3)]:
        for program, text, logits in zip(conversations, texts, expected):
            assert_close_to_largest(step(program, text, start, end), logits[:, start:end])

    plan = report("inspect", path, "--plan")["plan"]
    assert all(call["planned"] for call in plan)
    assert [call["operator"] for call in plan].count("taper::attention") == 2
    # Only the writes of new keys and values may have a result as large as a cache.
    whole = [call["operator"] for call in plan if f"{LENGTH}, 16]" in call["result"]]
    assert len(whole) == 4 and all(operator.endswith("_") for operator in whole), whole

    # What lies past the filled part is not even read.
    for _, cache in first.named_buffers():
        if cache.shape[-2:] == (LENGTH, 16):
            cache[:, :, 128:] = math.nan
    assert_close_to_largest(step(first, texts[0], 3, 4), expected[0][:, 3:4])
    with pytest.raises(IndexError, match="out of range"):
        first(input_ids=texts[0][:, :2], cache_position=torch.tensor([LENGTH - 1, LENGTH]))
