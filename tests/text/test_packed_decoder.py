"""The paged cache gives the logits that transformers gives for each whole sequence alone."""

import itertools
import json

import pytest
import torch
import transformers as hf

import taper
import text_models
from oracle import assert_close_to_largest

# They end inside a page, at its end and after several, and one is a single token.
LENGTHS = (150, 1, 64, 23)
DECODERS = {
    "grouped heads and rotary positions": ("llama", {}),
    "a window, and a cap on the scores": ("gemma2", {"sliding_window": 70, "attn_logit_softcapping": 2.0}),
    "a bias for each head": ("mpt", {}),
    "positions that are counted from the ids": ("roberta", {}),
}


def load_packed(path, **options):
    model = taper.text.load(path, **options)
    assert json.loads(model.program.extra_files["taper/text.json"])["execution"] == "packed"
    return model


def random_ids(lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(3, 290, (length,), generator=generator) for length in lengths]


def assert_right_in_any_chunks(model, sequences, expected, sources=()):
    for chunk in (1, 5, 37, 1000):
        logits = model._model._step_logits([ids.tolist() for ids in sequences], chunk, list(sources))
        assert_close_to_largest(logits, expected)


@pytest.mark.parametrize("case", DECODERS)
@torch.no_grad()
def test_causal_decoder(tmp_path, case):
    kind, settings = DECODERS[case]
    model = load_packed(text_models.tiny(kind, tmp_path, **settings))
    eager = hf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    sequences = random_ids(LENGTHS)
    assert_right_in_any_chunks(model, sequences, [eager(ids[None]).logits[0] for ids in sequences])


@torch.no_grad()
def test_weights_that_fit_in_16_bits_lose_nothing(tmp_path):
    """The weights are exact in bfloat16, in float16 or in neither. Some take the paired kernel."""
    eager = text_models.save_tiny("llama", tmp_path, hidden_size=160, intermediate_size=330)
    dtypes = itertools.cycle([torch.bfloat16, torch.float16, torch.float32])
    for layer in eager.model.layers:
        for part in (layer.self_attn, layer.mlp):
            part.to(next(dtypes)).float()
    eager.lm_head.half().float()
    eager.save_pretrained(tmp_path)
    text_models.export(tmp_path, tmp_path / "m.pt2")
    sequences = random_ids(LENGTHS)
    logits = load_packed(tmp_path / "m.pt2")._model._step_logits([ids.tolist() for ids in sequences], 1)
    assert_close_to_largest(logits, [eager(ids[None]).logits[0] for ids in sequences], 2e-5)


@torch.no_grad()
def test_encoder_and_decoder(tmp_path):
    model = load_packed(text_models.tiny("t5", tmp_path, "text2text-generation"))
    eager = hf.AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    sequences, sources = random_ids(LENGTHS), random_ids((3, 200, 1, 64))
    expected = [
        eager(source[None], decoder_input_ids=ids[None]).logits[0] for source, ids in zip(sources, sequences)
    ]
    assert_right_in_any_chunks(model, sequences, expected, [taper.from_dlpack(ids) for ids in sources])


@pytest.mark.parametrize("head_dim", [16, 80, 10])
@torch.no_grad()
def test_a_quantized_model_keeps_its_cache_in_bfloat16(tmp_path, head_dim):
    """With 10 features, the cache stays in float32."""
    path = text_models.tiny("mistral", tmp_path, head_dim=head_dim, sliding_window=70)
    program = taper.quantize(taper.load(path), "int8-weight")
    sequences = random_ids(LENGTHS)
    expected = torch.cat([torch.from_dlpack(program(ids[None]))[0] for ids in sequences])
    for chunk in (1, 5, 37):
        logits = taper.text.Model(program)._model._step_logits([ids.tolist() for ids in sequences], chunk)
        errors = (torch.from_dlpack(taper.cat(logits)) - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.max() < 0.03 and (errors.mean() > 1e-4) == (head_dim != 10)


@torch.no_grad()
def test_other_forms_of_the_program(tmp_path):
    path = text_models.tiny("llama", tmp_path)
    program = taper.load(path)
    program.save(tmp_path / "m.taper")
    sequences = random_ids(LENGTHS)
    for form in (
        taper.load(tmp_path / "m.taper"),
        taper.load(path, optimize=False),
        taper.load(path).requires_grad_(),
    ):
        expected = [torch.from_dlpack(program(ids[None]))[0] for ids in sequences]
        logits = taper.text.Model(form)._model._step_logits([ids.tolist() for ids in sequences], 37)
        assert_close_to_largest(logits, expected)
    with pytest.raises(IndexError, match="out of"):
        taper.text.Model(program)._model._step_logits([[1, 10_000]], 1)
