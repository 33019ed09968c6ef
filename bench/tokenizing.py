"""Taper's tokenizer beside `tokenizers`: loading, short and long texts, batches, offsets and decoding.

    python bench/tokenizing.py [--threads N] [--seconds S] [MODEL]...

Each engine has a process of its own, and both must give the same results. The figures are medians.
"""

import argparse
import hashlib
import json
import os
import pydoc_data.topics
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from huggingface_hub import hf_hub_download

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google/flan-t5-small",
    "FacebookAI/xlm-roberta-base",
]
# The first letter and the number of letters of some scripts.
ALPHABETS = [
    (0x61, 26),
    (0xE0, 23),
    (0x3B1, 24),
    (0x430, 32),
    (0x5D0, 27),
    (0x627, 20),
    (0x915, 37),
    (0xE01, 46),
]
ALPHABETS += [(0x3041, 86), (0x4E00, 3000), (0xAC00, 2000), (0x1F600, 64)]


class Engine(NamedTuple):
    load: Callable[[], Any]
    encoders: list[Callable[[str], list[int]]]  # Each way to encode one text. The fastest counts.
    encode_batch: Callable[[list[str]], list[list[int]]]
    offsets: Callable[[str], list[tuple[int, int]]]
    decode: Callable[[list[int]], str]


def taper_engine(path: str, threads: int) -> Engine:
    import taper.text

    taper.set_num_threads(threads)
    tokenizer = taper.text.Tokenizer.from_file(path).without_truncation_or_padding()
    return Engine(
        lambda: taper.text.Tokenizer.from_file(path),
        [tokenizer.encode],
        tokenizer.encode_batch,
        lambda text: tokenizer.encode_fully(text).offsets,
        tokenizer.decode,
    )


def peer_engine(path: str, threads: int) -> Engine:
    os.environ |= {"RAYON_NUM_THREADS": str(threads), "TOKENIZERS_PARALLELISM": "true"}
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_file(path)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return Engine(
        lambda: tokenizers.Tokenizer.from_file(path),
        [lambda text: tokenizer.encode(text).ids, lambda text: tokenizer.encode_batch_fast([text])[0].ids],
        lambda texts: [each.ids for each in tokenizer.encode_batch_fast(texts)],
        lambda text: tokenizer.encode(text).offsets,
        tokenizer.decode,
    )


def random_words(count: int) -> list[str]:
    """Texts of all scripts, whose words hardly repeat, so that no cache helps."""
    rng = random.Random(0)

    def word() -> str:
        first, size = rng.choice(ALPHABETS)
        return "".join(chr(first + rng.randrange(size)) for _ in range(rng.randint(1, 8)))

    return [" ".join(word() for _ in range(rng.randint(1, 20))) for _ in range(count)]


def measure(engine: Engine, seconds: float) -> dict[str, tuple[float, str]]:
    """For each case, the seconds that it takes and a digest of its result."""
    prose = " ".join(" ".join(text for _, text in sorted(pydoc_data.topics.topics.items())).split())
    sentences = prose.split(". ")
    mixed = random_words(5_000)
    ids = engine.encode_batch(sentences)

    def each(work: Callable[[Any], Any], inputs: Sequence[Any]) -> Callable[[], list[Any]]:
        return lambda: [work(item) for item in inputs]

    cases: dict[str, list[Callable[[], Any]]] = {
        "load": [lambda: engine.load().get_vocab_size()],
        "sentences, one by one": [each(encode, sentences) for encode in engine.encoders],
        "sentences, a batch": [lambda: engine.encode_batch(sentences)],
        "one long text": [each(encode, [prose]) for encode in engine.encoders],
        "all scripts, one by one": [each(encode, mixed) for encode in engine.encoders],
        "all scripts, a batch": [lambda: engine.encode_batch(mixed)],
        "sentences with offsets": [each(engine.offsets, sentences)],
        "decoding sentences": [each(engine.decode, ids)],
    }

    def timed(work: Callable[[], Any]) -> tuple[float, str]:
        digest = hashlib.sha256(ascii(work()).encode()).hexdigest()
        times: list[float] = []
        while len(times) < 3 or sum(times) < seconds:
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
        return statistics.median(times), digest

    return {name: min(map(timed, ways)) for name, ways in cases.items()}


def main() -> None:
    engines = {"taper": taper_engine, "tokenizers": peer_engine}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, metavar="MODEL")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=0.4, help="how long each case runs")
    parser.add_argument("--engine", choices=engines, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.engine:
        print(
            json.dumps(measure(engines[options.engine](options.models[0], options.threads), options.seconds))
        )
        return
    print("| Tokenizer | Case | Taper, ms | tokenizers, ms | Ratio |\n| --- | --- | --- | --- | --- |")
    for model in options.models:
        command = [sys.executable, __file__, hf_hub_download(model, "tokenizer.json")]
        command += [f"--threads={options.threads}", f"--seconds={options.seconds}"]
        ours, theirs = (
            json.loads(subprocess.check_output([*command, f"--engine={name}"])) for name in engines
        )
        for case, (seconds, digest) in ours.items():
            peer_seconds, peer_digest = theirs[case]
            if digest != peer_digest:
                raise SystemExit(f"{model}, {case}: the results differ")
            figures = f"{seconds * 1e3:.1f} | {peer_seconds * 1e3:.1f} | {peer_seconds / seconds:.1f}"
            print(f"| {model.partition('/')[2]} | {case} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
