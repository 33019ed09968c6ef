"""Generating text, beside llama.cpp and CTranslate2 with the same weights at the same number of bits.

    python bench/generating.py [smollm2] [billion] [t5] [--prepare] [--folder FOLDER]

The files are made once and kept in the folder. Speculation and shared prefixes are off.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import language
import taper
import taper.text
from generating_engines import DECODER_WORK, SEQ2SEQ_TOKENS, SEQ2SEQ_WORK
from measure import HERE, measure_limits
from prepare import write_once
from report import Table, markdown

Rates = dict[str, float]

T5 = "google/flan-t5-small"
FORMS = {"int8-dynamic": "Q8_0", "int4-dynamic": "Q4_0"}
LABELS = {
    "prompt": "A prompt of 512 tokens",
    "decoding-64": "Decoding, 64 tokens cached",
    "decoding-1000": "Decoding, 1,000 tokens cached",
    "eight": "Eight at once",
    "one": "One prompt",
    "beams": "One prompt, four beams",
}
# The most by which a quantized model's perplexity on one chunk may differ from transformers'.
TOLERANCE = 0.35


def write_json(value: Any, path: Path) -> None:
    path.write_text(json.dumps(value))


def write_quantized(source: Path, scheme: str, path: Path) -> None:
    # Calibrating a billion random weights would take long, and would not change their speed.
    tokens = 0 if source.stat().st_size > 2**30 else None
    taper.quantize(taper.load(source, mmap=True), scheme, calibration_tokens=tokens).save(path)


def write_decoder_oracle(name: str, settings: dict[str, Any], path: Path) -> None:
    tokens, context = (
        hf.AutoTokenizer.from_pretrained(name).encode(language.prose()[:20_000]),
        settings["context"],
    )
    chunk = torch.tensor(tokens[:context])
    with torch.no_grad():
        logits = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")(chunk[None]).logits[0]
    loss = torch.nn.functional.cross_entropy(logits[context // 2 : -1], chunk[context // 2 + 1 :])
    write_json({"tokens": tokens, "perplexity": math.exp(loss), "tolerance": TOLERANCE, **settings}, path)


def prepare_decoder(name: str, stem: Path, settings: dict[str, Any]) -> None:
    write_once(Path(f"{stem}.json"), partial(write_decoder_oracle, name, settings))
    for scheme, form in FORMS.items():
        if not Path(f"{stem}.{scheme}.taper").exists():
            write_once(Path(f"{stem}.pt2"), partial(language.export, name))
            write_once(Path(f"{stem}.{scheme}.taper"), partial(write_quantized, Path(f"{stem}.pt2"), scheme))
        language.gguf_of(name, stem, form)


def prepare_smollm2(folder: Path) -> Path:
    prepare_decoder(
        language.NAME, folder / language.STEM, {"context": 512, "rows": list(DECODER_WORK), "repeats": 3}
    )
    return folder / language.STEM


def save_billion(path: Path) -> None:
    """Llama 3.2 1B's layers, with SmolLM2's vocabulary."""
    config = hf.AutoConfig.from_pretrained(language.NAME)
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config.update(sizes | {"num_attention_heads": 32, "num_key_value_heads": 8, "initializer_range": 0.02})
    torch.manual_seed(0)
    hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(path)
    hf.AutoTokenizer.from_pretrained(language.NAME).save_pretrained(path)


def prepare_billion(folder: Path) -> Path:
    stem = folder / "llama-1b"
    write_once(stem, save_billion)
    prepare_decoder(str(stem), stem, {"context": 64, "rows": ["decoding-64"], "repeats": 1})
    return stem


def write_t5_oracle(path: Path) -> None:
    words, tokenizer = language.prose().split(), hf.AutoTokenizer.from_pretrained(T5)
    prompts = ["Translate to German: " + " ".join(words[i * 900 : i * 900 + 30 + 4 * i]) for i in range(8)]
    model, oracle = hf.AutoModelForSeq2SeqLM.from_pretrained(T5, dtype="float32"), {}
    for row, (count, beams) in SEQ2SEQ_WORK.items():
        inputs = tokenizer(prompts[:count], return_tensors="pt", padding=True)
        lengths = {"min_new_tokens": SEQ2SEQ_TOKENS, "max_new_tokens": SEQ2SEQ_TOKENS}
        oracle[row] = model.generate(**inputs, num_beams=beams, **lengths)[:, 1:].tolist()
    write_json({"prompts": prompts, **oracle}, path)


def convert_t5(path: Path) -> None:
    import ctranslate2

    ctranslate2.converters.TransformersConverter(T5, copy_files=["tokenizer.json"]).convert(str(path))


def prepare_t5(folder: Path) -> Path:
    stem = folder / "flan-t5-small"
    write_once(Path(f"{stem}.json"), write_t5_oracle)
    write_once(Path(f"{stem}.ctranslate2"), convert_t5)
    write_once(Path(f"{stem}.pt2"), partial(language.export, T5))
    write_once(
        Path(f"{stem}.int8-dynamic.taper"), partial(write_quantized, Path(f"{stem}.pt2"), "int8-dynamic")
    )
    return stem


def run_engine(engine: str, model: str, stem: Path, threads: int, **environment: str) -> Rates:
    command = [
        sys.executable,
        str(HERE / "generating_engines.py"),
        engine,
        model,
        f"{stem}.json",
        str(threads),
    ]
    return json.loads(subprocess.check_output(command, env=os.environ | environment))


def run_llama_cpp(file: str, rows: list[str], threads: int, flash_attention: str) -> Rates:
    rates, common = {}, ["-m", file, "-t", threads, "-fa", flash_attention]
    for row in rows:
        conversations, length, count = DECODER_WORK[row]
        if conversations > 1:
            work = ["-npp", length, "-ntg", count, "-npl", conversations, "-c", 256 * conversations]
            log = language.peer("batched-bench", *common, *work, "--output-format", "jsonl")
            rates[row] = json.loads(next(line for line in log.splitlines() if line.startswith("{")))[
                "speed_tg"
            ]
        else:
            work = ["-p", 0, "-d", length, "-n", count] if count else ["-p", length, "-n", 0]
            [run] = json.loads(language.peer("bench", *common, *work, "-r", 1, "-o", "json"))
            rates[row] = run["avg_ts"]
    return rates


def alternate(engines: list[Callable[[], Rates]], rounds: int) -> list[Rates]:
    """Each engine's medians."""
    results = zip(*[[engine() for engine in engines] for _ in range(rounds)])
    return [{row: statistics.median(rates[row] for rates in runs) for row in runs[0]} for runs in results]


def beside_llama_cpp(stem: Path, scheme: str, threads: int, rounds: int) -> dict[str, tuple[float, float]]:
    """For each row, Taper's rate and llama.cpp's better one with and without flash attention."""
    rows, file = json.loads(Path(f"{stem}.json").read_text())["rows"], f"{stem}.{FORMS[scheme]}.gguf"
    peers = [partial(run_llama_cpp, file, rows, threads, flash) for flash in ("on", "off")]
    ours, *theirs = alternate(
        [partial(run_engine, "taper", f"{stem}.{scheme}.taper", stem, threads), *peers], rounds
    )
    return {row: (ours[row], max(rates[row] for rates in theirs)) for row in rows}


def compared(ours: float, theirs: float) -> list[str]:
    return [
        *(f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}" for rate in (ours, theirs)),
        f"{ours / theirs:.2f}",
    ]


def smollm2(folder: Path, threads: int, rounds: int = 3) -> Table:
    stem, table = prepare_smollm2(folder), [["SmolLM2-135M, tokens a second", "Taper", "llama.cpp", "Ratio"]]
    for scheme, form in FORMS.items():
        for row, rates in beside_llama_cpp(stem, scheme, threads, rounds).items():
            table.append([f"{LABELS[row]}, `{scheme}` and {form}", *compared(*rates)])
    return table


def billion(folder: Path, threads: int, rounds: int = 3) -> Table:
    """The head is tied to the embeddings, so each token reads all the weights: nearly the whole file."""
    stem = prepare_billion(folder)
    table = [
        [
            "Llama of 1.07 billion parameters, tokens a second",
            "Taper",
            "llama.cpp",
            "Ratio",
            "Taper's share of bandwidth",
        ]
    ]
    for scheme, form in FORMS.items():
        before = measure_limits(folder, threads).median_bandwidth
        ours, theirs = beside_llama_cpp(stem, scheme, threads, rounds)["decoding-64"]
        bandwidth = statistics.mean([before, measure_limits(folder, threads).median_bandwidth])
        share = ours * Path(f"{stem}.{scheme}.taper").stat().st_size / bandwidth
        label = f"{LABELS['decoding-64']}, `{scheme}` and {form}"
        table.append([label, *compared(ours, theirs), f"{share:.0%} of {bandwidth / 1e9:.0f} GB/s"])
    return table


def t5(folder: Path, threads: int, rounds: int = 3) -> Table:
    """In float32, CTranslate2 gets the better of its default and of MKL with packed weights.

    In int8 it keeps its default, because MKL is several times slower on a CPU where that is not the default.
    """
    stem, table = prepare_t5(folder), [["flan-t5-small, tokens a second", "Taper", "CTranslate2", "Ratio"]]
    for precision, file in {"float32": f"{stem}.pt2", "int8": f"{stem}.int8-dynamic.taper"}.items():
        peer = partial(run_engine, "ctranslate2", f"{stem}.ctranslate2:{precision}", stem, threads)
        packed = partial(peer, CT2_USE_MKL="1", CT2_USE_EXPERIMENTAL_PACKED_GEMM="1")
        peers = [peer, packed] if precision == "float32" else [peer]
        ours, *theirs = alternate([partial(run_engine, "taper-seq2seq", file, stem, threads), *peers], rounds)
        for row in SEQ2SEQ_WORK:
            if precision == "float32" and ours[f"{row}-equal"] < 1:
                sys.exit(f"{LABELS[row]}: Taper's tokens differ from transformers'")
            table.append(
                [f"{LABELS[row]}, {precision}", *compared(ours[row], max(rates[row] for rates in theirs))]
            )
    return table


PARTS = {"smollm2": (prepare_smollm2, smollm2), "t5": (prepare_t5, t5), "billion": (prepare_billion, billion)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--prepare", action="store_true", help="make the files, and time nothing")
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build/bench", help="keeps the files")
    parser.add_argument("--threads", type=int, default=taper.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or PARTS:
        prepare_part, time_part = PARTS[part]
        prepare_part(arguments.folder)
        if not arguments.prepare:
            print(
                markdown(time_part(arguments.folder, arguments.threads, arguments.rounds)),
                end="\n\n",
                flush=True,
            )
