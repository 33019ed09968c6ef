"""One round of bench/generating.py for one engine, in a process of its own.

python generating_engines.py ENGINE MODEL ORACLE.json THREADS

It prints each row's tokens a second as JSON.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

# For each row: the number of conversations, of tokens in each prompt, and of new tokens in each.
DECODER_WORK = {
    "prompt": (1, 512, 0),
    "decoding-64": (1, 64, 64),
    "decoding-1000": (1, 1000, 64),
    "eight": (8, 64, 32),
}
# For each row: the number of prompts, and of beams. Every answer has exactly SEQ2SEQ_TOKENS tokens.
SEQ2SEQ_WORK = {"one": (1, 1), "beams": (1, 4), "eight": (8, 1)}
SEQ2SEQ_TOKENS = 48


def seconds_of(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def decoding_rate(model: Any, prompts: list[list[int]], count: int) -> float:
    """New tokens a second, once all prompts are read. With a count of 0, the prompts' tokens a second."""
    options = {"eos_token_id": [], "do_sample": False, "skip_special_tokens": False}
    if count == 0:
        return len(prompts[0]) / seconds_of(lambda: model.complete(prompts, max_new_tokens=1, **options))
    streams = [model.stream(prompt, max_new_tokens=count + 1, **options) for prompt in prompts]
    next(streams[-1])
    before = model.generation_statistics()["generated_tokens"]
    seconds = seconds_of(lambda: [stream.result() for stream in streams])
    return (model.generation_statistics()["generated_tokens"] - before) / seconds


def taper_decoder(path: str, oracle: dict[str, Any], threads: int) -> dict[str, float]:
    import taper.text

    model, tokens = taper.text.load(path, threads=threads, share_prefixes=False), oracle["tokens"]
    perplexity = model.perplexity(tokens[: oracle["context"]], oracle["context"])
    if abs(perplexity / oracle["perplexity"] - 1) > oracle["tolerance"]:
        sys.exit(f"{path}: the perplexity is {perplexity}, and transformers' is {oracle['perplexity']}")
    rates = {}
    for row in oracle["rows"]:
        conversations, length, count = DECODER_WORK[row]
        prompts = [tokens[i * length : (i + 1) * length] for i in range(conversations)]
        runs = [decoding_rate(model, prompts, count) for _ in range(oracle["repeats"] + 1)]
        rates[row] = statistics.median(runs[1:])
    return rates


def time_seq2seq(
    generate: Callable[[list[str], int], list[list[int]]], oracle: dict[str, Any]
) -> dict[str, float]:
    rates = {}
    for row, (count, beams) in SEQ2SEQ_WORK.items():
        prompts = oracle["prompts"][:count]
        answers = generate(prompts, beams)
        if any(len(answer) != SEQ2SEQ_TOKENS for answer in answers):
            sys.exit(f"{row}: the answers have {[len(answer) for answer in answers]} tokens")
        rates[f"{row}-equal"] = statistics.mean(a == b for a, b in zip(answers, oracle[row]))
        seconds = statistics.median(seconds_of(lambda: generate(prompts, beams)) for _ in range(3))  # noqa: B023
        rates[row] = count * SEQ2SEQ_TOKENS / seconds
    return rates


def taper_seq2seq(path: str, oracle: dict[str, Any], threads: int) -> dict[str, float]:
    import taper.text

    model = taper.text.load(path, threads=threads, share_prefixes=False)
    lengths = {"min_new_tokens": SEQ2SEQ_TOKENS, "max_new_tokens": SEQ2SEQ_TOKENS}

    def generate(prompts: list[str], beams: int) -> list[list[int]]:
        return [each.tokens for each in model.complete(prompts, num_beams=beams, **lengths)]

    return time_seq2seq(generate, oracle)


def ctranslate2_seq2seq(path: str, oracle: dict[str, Any], threads: int) -> dict[str, float]:
    sys.modules["torch"] = sys.modules["transformers"] = None  # type: ignore[assignment]  # Only for converting.
    import ctranslate2
    import tokenizers

    folder, _, compute_type = path.rpartition(":")
    translator = ctranslate2.Translator(folder, compute_type=compute_type, intra_threads=threads)
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    lengths = {"min_decoding_length": SEQ2SEQ_TOKENS, "max_decoding_length": SEQ2SEQ_TOKENS}

    def generate(prompts: list[str], beams: int) -> list[list[int]]:
        sources = [tokenizer.encode(prompt).tokens for prompt in prompts]
        results = translator.translate_batch(sources, beam_size=beams, **lengths)
        return [[tokenizer.token_to_id(token) for token in result.hypotheses[0]] for result in results]

    return time_seq2seq(generate, oracle)


ENGINES = {"taper": taper_decoder, "taper-seq2seq": taper_seq2seq, "ctranslate2": ctranslate2_seq2seq}

if __name__ == "__main__":
    engine, file, expected, thread_count = sys.argv[1:]
    print(json.dumps(ENGINES[engine](file, json.loads(Path(expected).read_text()), int(thread_count))))
