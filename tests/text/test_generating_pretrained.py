"""Greedy and beam search on pretrained models give transformers' tokens, alone and in one mixed batch."""

import pytest
import torch
import transformers as hf

import taper.text
import text_models

PROMPTS = [
    "The Eiffel Tower is in the city of",
    "Translate to German: The weather is very nice today, so we will walk to the station.",
    "Q: Who wrote Hamlet?\nA:",
]
OPTIONS = [{"max_new_tokens": 16}, {"max_new_tokens": 8, "num_beams": 3}]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("smollm2", 1),
        ("distilgpt2", 2),
        ("flan-t5-small", 3),
        pytest.param("smollm2", 3, marks=pytest.mark.repeat),
        pytest.param("gpt2", 3, marks=pytest.mark.repeat),
    ],
)
def test_the_tokens_are_those_of_transformers(name, count):
    model, full_name = taper.text.load(text_models.exported(name)), text_models.PRETRAINED[name]
    has_encoder = model.task == "text2text-generation"
    auto_class = hf.AutoModelForSeq2SeqLM if has_encoder else hf.AutoModelForCausalLM
    oracle, tokenizer = (
        auto_class.from_pretrained(full_name, dtype="float32"),
        hf.AutoTokenizer.from_pretrained(full_name),
    )
    cases = [(prompt, options) for prompt in PROMPTS[:count] for options in OPTIONS]
    if tokenizer.chat_template:
        cases.append(([{"role": "user", "content": "What is 2 + 2?"}], OPTIONS[0]))

    expected = []
    for prompt, options in cases:
        is_text = isinstance(prompt, str)
        text = (
            prompt
            if is_text
            else tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False)
        )
        ids = torch.tensor([tokenizer.encode(text)])
        output = oracle.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
        tokens = output[1:] if has_encoder else output[ids.shape[1] :]
        expected.append((tokens, tokenizer.decode(tokens, skip_special_tokens=True)))

    streams = [model.stream(prompt, prompt_lookup_num_tokens=3, **options) for prompt, options in cases]
    assert [(stream.result().tokens, "".join(stream)) for stream in streams] == expected
    alone = [model.complete(prompt, **options) for prompt, options in cases]
    assert [(result.tokens, result.text) for result in alone] == expected
