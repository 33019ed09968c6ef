"""Generating text with tiny random models, beside transformers."""

import collections
import json
import math
import os
import signal
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import scipy.stats
import torch
import transformers as hf

import taper
import taper.text
import text_models

PROMPTS = ["the rain in spain", "a", "one two one two one two one", "état 世界"]
MESSAGES = [{"role": "user", "content": "the sea"}]
ENDLESS = {"max_new_tokens": 10**9, "eos_token_id": [], "slide_context": True}


@dataclass
class Pair:
    path: Path
    model: taper.text.Model
    oracle: Any
    tokenizer: Any

    def expected(self, prompt, **options):
        """transformers' new tokens."""
        ids = torch.tensor([self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt])
        output = self.oracle.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
        return output[1:] if self.oracle.config.is_encoder_decoder else output[ids.shape[1] :]

    def decode(self, tokens):
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def with_manifest(self, folder, **members):
        """The model with other members in parts of its manifest."""
        with zipfile.ZipFile(self.path) as old, zipfile.ZipFile(folder / "changed.pt2", "w") as new:
            for name in old.namelist():
                data = old.read(name)
                if name.endswith("taper/text.json"):
                    manifest = json.loads(data)
                    data = json.dumps(manifest | {key: manifest[key] | part for key, part in members.items()})
                new.writestr(name, data)
        return taper.text.load(folder / "changed.pt2")


def make_pair(kind, task, auto_class, folder):
    path = text_models.tiny(kind, folder, task)
    oracle, tokenizer = auto_class.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    return Pair(path, taper.text.load(path), oracle, tokenizer)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return make_pair("llama", "text-generation", hf.AutoModelForCausalLM, tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def bart(tmp_path_factory):
    return make_pair(
        "bart", "text2text-generation", hf.AutoModelForSeq2SeqLM, tmp_path_factory.mktemp("bart")
    )


# Each makes options from the tokens that the first prompt gets with none.
OPTIONS = {
    "plain": lambda t: {},
    "repetition_penalty": lambda t: {"repetition_penalty": 1.8},
    "repetition_reward": lambda t: {"repetition_penalty": 0.3},
    "no_repeat_1": lambda t: {"repetition_penalty": 0.3, "no_repeat_ngram_size": 1},
    "no_repeat_3": lambda t: {"repetition_penalty": 0.1, "no_repeat_ngram_size": 3},
    "encoder_no_repeat": lambda t: {"repetition_penalty": 0.1, "encoder_no_repeat_ngram_size": 1},
    "end_tokens": lambda t: {"eos_token_id": [t[6], t[3]]},
    "min_new_tokens": lambda t: {"eos_token_id": t[:3], "min_new_tokens": 4},
    "min_length": lambda t: {"eos_token_id": t[:3], "min_length": 5},
    "bad_words": lambda t: {"bad_words_ids": [t[1:3], [t[4]], [t[5]]], "eos_token_id": t[5]},
    "suppress": lambda t: {"suppress_tokens": t[1:4], "begin_suppress_tokens": t[:1]},
    "forced": lambda t: {"forced_bos_token_id": 9, "forced_eos_token_id": 11, "begin_suppress_tokens": t},
    "renormalize": lambda t: {"renormalize_logits": True, "suppress_tokens": list(range(0, 300, 2))},
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_each_option_gives_the_tokens_of_transformers(kind, case, beams, request):
    pair = request.getfixturevalue(kind)
    plain = pair.model.complete(PROMPTS[0], max_new_tokens=8, eos_token_id=[]).tokens
    options = {"max_new_tokens": 12, "num_beams": beams, **OPTIONS[case](plain)}
    expected = [pair.expected(prompt, **options) for prompt in PROMPTS[:3]]
    for guesses in (0, 3):
        results = pair.model.complete(PROMPTS[:3], prompt_lookup_num_tokens=guesses, **options)
        assert [result.tokens for result in results] == expected
        assert [result.text for result in results] == list(map(pair.decode, expected))


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.5])
def test_beams_end_as_in_transformers(llama, early_stopping, length_penalty):
    options = {"num_beams": 4, "max_new_tokens": 14, "eos_token_id": list(range(5, 300, 9))}
    options |= {"early_stopping": early_stopping, "length_penalty": length_penalty}
    results = llama.model.complete(PROMPTS, **options)
    assert [result.tokens for result in results] == [llama.expected(prompt, **options) for prompt in PROMPTS]


def logits_after(pair, tokens):
    with torch.no_grad():
        return pair.oracle(torch.tensor([tokens])).logits[0]


def assert_drawn_from(counts, probabilities):
    assert all(probabilities[outcome] > 0 for outcome in counts)
    expected = probabilities / probabilities.sum() * counts.total()
    observed, is_common = np.array([counts[i] for i in range(len(expected))]), expected >= 5
    bins = [
        [*each[is_common], *[each[~is_common].sum()] * bool(expected[~is_common].any())]
        for each in (observed, expected)
    ]
    assert len(bins[0]) == 1 or scipy.stats.chisquare(*bins).pvalue > 1e-4


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [
        (1.0, 0, 1.0, 0),
        (0.5, 7, 1.0, 0),
        (0.4, 0, 0.6, 0),
        (2.0, 0, 0.1, 0),
        (0.6, 0, 1.0, 0.3),
        (0.5, 40, 0.8, 0.1),
        (1.0, 0, 0.0, 0),
    ],
)
def test_draws_have_the_distribution_of_transformers(llama, temperature, top_k, top_p, min_p):
    scores = logits_after(llama, [40, 41])[-1:] / temperature
    warpers = [hf.TopKLogitsWarper(top_k or 300), hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)]
    probabilities = hf.LogitsProcessorList(warpers)(None, scores)[0].double().softmax(0).numpy()
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    taper.manual_seed(0)
    results = llama.model.complete([[40, 41]] * 3000, do_sample=True, max_new_tokens=1, **options)
    assert_drawn_from(collections.Counter(result.tokens[0] for result in results), probabilities)


def test_drawn_beams_have_the_distribution_of_transformers(llama):
    options = {
        "do_sample": True,
        "num_beams": 2,
        "max_new_tokens": 2,
        "top_k": 12,
        "top_p": 0.9,
        "temperature": 0.8,
    }
    torch.manual_seed(0)
    taper.manual_seed(0)
    ids = torch.tensor([[40, 41]] * 600)
    theirs = llama.oracle.generate(ids, attention_mask=torch.ones_like(ids), **options)[:, 2].tolist()
    ours = [result.tokens[0] for result in llama.model.complete(ids.numpy(), **options)]
    table = [[tokens.count(token) for token in {*ours, *theirs}] for tokens in (ours, theirs)]
    assert len(table[0]) > 2 and scipy.stats.chi2_contingency(table).pvalue > 1e-4


def test_a_seed_gives_the_same_text_in_any_batch(llama):
    options = {"do_sample": True, "max_new_tokens": 20, "top_p": 0.9}
    alone = [llama.model.generate(prompt, seed=5, **options) for prompt in PROMPTS]
    assert llama.model.generate(PROMPTS, seed=5, prompt_lookup_num_tokens=4, **options) == alone
    assert llama.model.generate(PROMPTS[0], seed=6, **options) != alone[0]
    assert len(set(llama.model.generate(["a"] * 4, **options))) == 4


def test_openai_penalties_and_the_log_probability(llama):
    tokens, bias, total = [40, 41], {7: 4.0, 8: 5.0, 9: -100.0}, 0.0
    for _ in range(20):
        scores = logits_after(llama, tokens)[-1]
        for token, count in collections.Counter(tokens[2:]).items():
            scores[token] -= 0.7 + 0.4 * count
        scores[list(bias)] += torch.tensor(list(bias.values()))
        tokens.append(int(scores.argmax()))
        total += float(scores.log_softmax(0).max())
    penalties = {"presence_penalty": 0.7, "frequency_penalty": 0.4, "logit_bias": bias}
    result = llama.model.complete([40, 41], max_new_tokens=20, eos_token_id=[], **penalties)
    assert result.tokens == tokens[2:] and result.log_probability == pytest.approx(total, rel=1e-4)


def test_a_text_ends_before_its_stop_string_and_a_stream_never_shows_it(llama):
    options = {"max_new_tokens": 40, "eos_token_id": [], "do_sample": True, "seed": 1}
    whole = llama.model.generate("a", **options)
    assert "".join(llama.model.stream("a", **options)) == whole
    for start in range(0, 30, 3):
        stop = whole[start : start + 3]
        stops, expected = [whole[start - 2 : start + 1] + "never", stop], whole[: whole.index(stop)]
        stream = llama.model.stream("a", stop_strings=stops, **options)
        pieces = list(stream)
        assert "".join(pieces) == stream.result().text == expected and all(pieces)
        assert stream.result().finish_reason == "stop"
        assert (
            llama.model.generate("a", stop_strings=stop, include_stop_string=True, **options)
            == expected + stop
        )
    unfinished = llama.model.complete("a", stop_strings=whole[-2:] + "never", **options)
    assert (unfinished.text, unfinished.finish_reason) == (whole, "length")
    special = llama.model.complete("a", stop_strings="<s>", logit_bias={1: 100}, **options)
    assert (special.text, special.tokens, special.finish_reason) == ("", [1], "stop")


@pytest.mark.parametrize("beams", [1, 3])
def test_stop_strings_end_at_the_token_where_transformers_ends(llama, beams):
    letters = set(llama.tokenizer.encode("b c d f g k l m p u v w x y z".replace(" ", "")))
    options = {"max_new_tokens": 20, "num_beams": beams, "suppress_tokens": sorted(set(range(300)) - letters)}
    options["stop_strings"] = [llama.model.generate("a", **options)[5:7], "zz"]
    assert llama.model.complete("a", **options).tokens == llama.expected(
        "a", tokenizer=llama.tokenizer, **options
    )


def test_spaces_are_cleaned_up_if_the_tokenizer_asks(llama, tmp_path):
    model = llama.with_manifest(tmp_path, tokenizer={"clean_up_tokenization_spaces": True})
    bias = {llama.tokenizer.encode(piece)[0]: 30 for piece in " '.,nts"} | {
        llama.tokenizer.encode(" ")[0]: 31
    }
    options = {"max_new_tokens": 40, "do_sample": True, "temperature": 2, "logit_bias": bias}
    results = [model.complete("a", seed=seed, **options) for seed in range(20)]
    raw = [llama.decode(result.tokens) for result in results]
    assert [result.text for result in results] == list(map(llama.tokenizer.clean_up_tokenization, raw)) != raw


def test_the_configuration_gives_the_defaults(llama, tmp_path):
    settings = {"num_beams": 2, "max_length": 9, "repetition_penalty": 1.5, "early_stopping": "never"}
    model = llama.with_manifest(tmp_path, generation=settings)
    assert model.complete("a").tokens == llama.expected("a", **settings)
    changes = {"num_beams": 1, "max_new_tokens": 12}
    assert model.complete("a", top_k=None, **changes).tokens == llama.expected(
        "a", repetition_penalty=1.5, **changes
    )
    with pytest.raises(taper.Error, match="sets guidance_scale"):
        llama.with_manifest(tmp_path, generation={"guidance_scale": 2.0}).generate("a")


def test_each_kind_of_prompt(llama):
    model, options = llama.model, {"max_new_tokens": 5}
    text, ids = model.generate("the sea", **options), llama.tokenizer.encode("the sea")
    assert model.generate(ids, **options) == model.generate(np.array(ids), **options) == text
    assert (
        model.generate(("the sea", ids), **options)
        == model.generate(torch.tensor([ids] * 2), **options)
        == [text] * 2
    )
    assert model.generate([]) == []
    assert model.complete("", **options).tokens == llama.expected(
        [llama.oracle.generation_config.bos_token_id], **options
    )

    ids = llama.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    answer = llama.decode(llama.expected(ids, **options))
    assert model.chat(MESSAGES, **options) == "".join(model.stream(MESSAGES, **options)) == answer
    assert model.chat([MESSAGES] * 2, **options) == [answer] * 2
    assert model.complete(MESSAGES, **options).cached_tokens == len(ids) - 1
    assert model.complete(MESSAGES, continue_final_message=True, **options).prompt_tokens < len(ids)


@pytest.mark.parametrize(
    ("prompt", "options", "error", "message"),
    [
        ("a", {"max_tokens": 3}, TypeError, "'max_tokens' is not an option"),
        ("a", {"top_k": 0.5, "do_sample": True}, TypeError, "top_k cannot be the float 0.5"),
        ("a", {"early_stopping": "soon"}, TypeError, "early_stopping"),
        ("a", {"stop_strings": [1]}, TypeError, "stop_strings"),
        ("a", {"max_new_tokens": 0}, taper.Error, "max_new_tokens must be at least 1"),
        ("a", {"max_new_tokens": 2**63 - 1}, taper.Error, "max_new_tokens must be at most"),
        ("a", {"max_new_tokens": 10**6}, taper.Error, "do not fit in the model's context"),
        ("a", {"temperature": math.nan, "do_sample": True}, taper.Error, "temperature must be from 0"),
        ("a", {"top_p": 1.5, "do_sample": True}, taper.Error, "top_p must be from 0 to 1"),
        ("a", {"repetition_penalty": 0}, taper.Error, "repetition_penalty"),
        ("a", {"num_beams": 10**6}, taper.Error, "num_beams must be at most 256"),
        ("a", {"stop_strings": [""]}, taper.Error, "stop_strings must be at least 1"),
        ("a", {"logit_bias": {300: 1}}, taper.Error, "logit_bias has the token id 300"),
        ("a", {"bad_words_ids": [[]]}, taper.Error, "empty list"),
        ("a", {"suppress_tokens": list(range(300))}, taper.Error, "ban them all"),
        ("ab" * 10**4, {}, taper.Error, "no room in the model's context"),
        ([-1], {}, taper.Error, "token id -1"),
        ([1.5], {}, TypeError, "1.5 is no token id"),
        (b"a", {}, TypeError, "a prompt is a str"),
        ("\ud800", {}, UnicodeError, "surrogate"),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_request_is_refused_by_name(llama, prompt, options, error, message):
    with pytest.raises(error, match=message):
        llama.model.generate(prompt, **options)


def test_a_setting_for_draws_warns_without_do_sample(llama):
    with pytest.warns(UserWarning, match="temperature will have no effect"):
        text = llama.model.generate("a", temperature=0.7, max_new_tokens=5)
    assert text == llama.model.generate("a", temperature=0, do_sample=True, max_new_tokens=5)


def test_a_full_context_ends_the_text_or_slides(llama):
    model = taper.text.load(llama.path, max_length=16)
    result = model.complete([40, 41], eos_token_id=[])
    assert (len(result.tokens), result.finish_reason) == (14, "length")
    context, expected = [40, 41], []
    for _ in range(30):
        context = context if len(context) <= 16 else context[:4] + context[-6:]
        expected.append(int(logits_after(llama, context)[-1].argmax()))
        context.append(expected[-1])
    assert model.complete([40, 41], **ENDLESS | {"max_new_tokens": 30}).tokens == expected


@pytest.mark.parametrize("kind", ["llama", "bart"])
def test_threads_join_and_leave_one_batch(kind, request):
    pair = request.getfixturevalue(kind)
    model = taper.text.load(pair.path, max_batch=3, max_cache_bytes=200_000)

    def answer(model, i):
        options = {
            "max_new_tokens": 3 + i % 17,
            "num_beams": 1 + i % 3 // 2,
            "do_sample": i % 2 == 1,
            "seed": i,
        }
        next(model.stream(PROMPTS[i % 3], max_new_tokens=9), None)  # It is dropped unfinished.
        return "".join(model.stream(PROMPTS[i % 4] + str(i // 8), **options))

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(answer, [model] * 48, range(48))) == [answer(pair.model, i) for i in range(48)]
    statistics = model.generation_statistics()
    assert statistics["running"] == statistics["waiting"] == 0 and statistics["cache_bytes"] <= 200_000


def open_conversations(model):
    statistics = model.generation_statistics()
    return statistics["running"] + statistics["waiting"]


def test_closing_or_dropping_a_stream_cancels_it(llama):
    stream = llama.model.stream("a", **ENDLESS)
    next(stream)
    assert open_conversations(llama.model) == 1
    del stream
    assert open_conversations(llama.model) == 0
    with ThreadPoolExecutor(1) as pool, llama.model.stream("a", **ENDLESS) as stream:
        first, waiter = next(stream), pool.submit(stream.result)
    assert waiter.result().finish_reason == "cancelled" and waiter.result().text.startswith(first)
    assert list(stream) == [] and open_conversations(llama.model) == 0


def test_ctrl_c_ends_only_the_callers_work(llama, request):
    # A background job inherits the signal as ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    other = llama.model.stream("a", **ENDLESS | {"max_new_tokens": 300})
    timer = threading.Timer(0.05, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        llama.model.generate("b", **ENDLESS)
    assert open_conversations(llama.model) <= 1
    assert other.result().tokens[:50] == llama.model.complete("a", **ENDLESS | {"max_new_tokens": 50}).tokens


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_child_that_was_forked_in_the_middle_of_a_step_generates(llama):
    expected = llama.model.generate("a", max_new_tokens=5)
    with ThreadPoolExecutor(1) as pool, llama.model.stream("b", **ENDLESS) as stream:
        pool.submit(stream.result)
        for _ in range(3):
            time.sleep(0.01)
            if (child := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.alarm(60)
                    os._exit(llama.model.generate("a", max_new_tokens=5) != expected)
                finally:
                    os._exit(2)
            assert os.waitpid(child, 0)[1] == 0


def test_a_change_of_weights_changes_the_next_answer(llama):
    model, oracle = taper.text.load(llama.path), hf.AutoModelForCausalLM.from_pretrained(llama.path.parent)
    before = model.complete(PROMPTS[0], max_new_tokens=8).tokens
    for network in (model.program, oracle):
        for name, weight in dict(network.named_parameters()).items():
            if "v_proj.weight" in name:
                weight.detach().mul_(-3)
    expected = Pair(llama.path, model, oracle, llama.tokenizer).expected(PROMPTS[0], max_new_tokens=8)
    assert model.complete(PROMPTS[0], max_new_tokens=8).tokens == expected != before


@pytest.mark.parametrize("context", [3, 16, 33])
def test_perplexity_is_over_the_second_half_of_each_whole_chunk(llama, bart, context):
    text = "the rain in spain stays mainly in the plain, they say. " * 2
    tokens = llama.tokenizer.encode(text)
    chunks = [tokens[i : i + context] for i in range(0, len(tokens) - context + 1, context)]
    half = context // 2
    losses = [
        torch.nn.functional.cross_entropy(
            logits_after(llama, chunk)[half:-1], torch.tensor(chunk[half + 1 :])
        )
        for chunk in chunks
    ]
    expected = pytest.approx(math.exp(sum(losses) / len(losses)), rel=1e-4)
    assert (
        llama.model.perplexity(text, context) == llama.model.perplexity(tokens, context=context) == expected
    )
    with pytest.raises(taper.Error, match="the text has 1 tokens"):
        llama.model.perplexity("a", context)
    with pytest.raises(taper.Error, match="cannot measure perplexity"):
        bart.model.perplexity(text, context)
