"""Whisper from samples to text, beside CTranslate2, in float32 and in int8.

python bench/speech.py [--model openai/whisper-base] [--threads N] [--beams N]

Both engines get the same samples, language and threads, and no timestamps. In float32 both must write
transformers' text. In int8 a text may differ a little, and the table gives each engine's count of tokens.
"""

import argparse
import difflib
import io
import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

from engines import serve
from measure import time_engines

ROOT = Path(__file__).resolve().parents[1]
RATE = 16000
SPEECH = (
    "Good morning, and welcome to the station. The next train leaves in ten minutes, and it stops in every "
    "village. Please keep your ticket with you at all times. You can buy coffee and water on the train. "
    "The weather is very nice today, and we hope that you have a good time. Thank you very much for "
    "listening."
)
START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
# CTranslate2 chooses its libraries by the CPU's vendor, and another choice may be faster.
PEER_SETTINGS = {
    "default": {},
    "mkl": {"CT2_USE_MKL": "1", "CT2_USE_EXPERIMENTAL_PACKED_GEMM": "1"},
    "avx512": {"CT2_FORCE_CPU_ISA": "AVX512"},
}


def prepare(name: str, stem: Path, beams: int) -> None:
    import ctranslate2
    import scipy.signal
    import soundfile
    import transformers as hf

    from prepare import write_once

    def export(path: Path) -> None:
        subprocess.run(
            [sys.executable, "-m", "taper.export", name, "-o", path, "--inference-only"], check=True
        )

    def quantize(path: Path) -> None:
        subprocess.run(
            ["taper", "quantize", f"{stem}.float32.pt2", path, "--scheme", "int8-dynamic"], check=True
        )

    def convert(path: Path) -> None:
        converter = ctranslate2.converters.TransformersConverter(name, copy_files=["tokenizer.json"])
        converter.convert(str(path), force=True)

    def write_case(path: Path) -> None:
        wave = subprocess.check_output(["espeak-ng", "-s", "150", "--stdout", SPEECH])
        samples, rate = soundfile.read(io.BytesIO(wave))
        samples = scipy.signal.resample_poly(samples, RATE, rate).astype(np.float32)
        processor = hf.WhisperProcessor.from_pretrained(name)
        model = hf.WhisperForConditionalGeneration.from_pretrained(name)
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        tokens = model.generate(features, language="en", num_beams=beams)[0]
        text = processor.decode(tokens, skip_special_tokens=True).strip()
        np.savez(path, samples=samples, text=text, filters=processor.feature_extractor.mel_filters.T)

    write_once(Path(f"{stem}.float32.pt2"), export)
    write_once(Path(f"{stem}.int8.taper"), quantize)
    write_once(Path(f"{stem}.ctranslate2"), convert)
    write_once(Path(f"{stem}.{beams}.npz"), write_case)


def taper_call(stem: str, form: str, beams: int, threads: int) -> Callable[[], str]:
    import taper.text

    taper.set_num_threads(threads)
    model = taper.text.load(f"{stem}.int8.taper" if form == "int8" else f"{stem}.float32.pt2")
    samples = np.load(f"{stem}.{beams}.npz")["samples"]
    return lambda: str(model.transcribe(samples, language="en", num_beams=beams))


def ctranslate2_call(stem: str, form: str, beams: int, threads: int) -> Callable[[], str]:
    import ctranslate2
    import scipy.fft
    import scipy.sparse
    from tokenizers import Tokenizer

    model = ctranslate2.models.Whisper(f"{stem}.ctranslate2", compute_type=form, intra_threads=threads)
    tokenizer = Tokenizer.from_file(f"{stem}.ctranslate2/tokenizer.json")
    case = np.load(f"{stem}.{beams}.npz")
    # Sparse filters keep NumPy's own pool of threads from competing with the peer's.
    samples, filters = case["samples"], scipy.sparse.csr_array(case["filters"].astype(np.float32))
    window = np.hanning(401)[:-1].astype(np.float32)

    def call() -> str:
        # CTranslate2 has no features of its own. These skip the padding too.
        padded = np.pad(np.pad(samples, (200, 0), "reflect"), (0, 600))
        frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160]
        powers = filters @ (np.abs(scipy.fft.rfft(frames * window)) ** 2).T
        logs = np.full((1, len(powers), 3000), -10, np.float32)
        logs[0, :, : len(frames)] = np.log10(np.maximum(powers, 1e-10))
        features = ctranslate2.StorageView.from_array((np.maximum(logs, logs.max() - 8) + 4) / 4)
        return str(
            tokenizer.decode(model.generate(features, [START], beam_size=beams)[0].sequences_ids[0]).strip()
        )

    return call


def run_engine(engine: str, stem: str, threads: int) -> None:
    """Checks one engine's text, and then times it whenever time_engines() asks."""
    from tokenizers import Tokenizer

    name, form, beams, setting = engine.split(":")
    os.environ.update(PEER_SETTINGS[setting])
    call = {"taper": taper_call, "ctranslate2": ctranslate2_call}[name](stem, form, int(beams), threads)
    text, expected = call(), str(np.load(f"{stem}.{beams}.npz")["text"])
    agreement = difflib.SequenceMatcher(None, text.split(), expected.split()).ratio()
    if agreement < (1 if form == "float32" else 0.8):
        sys.exit(f"{engine} wrote {text!r}, and transformers {expected!r}")
    tokens = Tokenizer.from_file(f"{stem}.ctranslate2/tokenizer.json").encode(
        f" {text}", add_special_tokens=False
    )
    print(json.dumps({"tokens": len(tokens), "agreement": agreement}), flush=True)
    serve(call)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="openai/whisper-tiny")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--folder", type=Path, default=ROOT / "build/bench", help="keeps the prepared models")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    stem = options.folder / Path(options.model).name
    prepare(options.model, stem, options.beams)

    seconds = len(np.load(f"{stem}.{options.beams}.npz")["samples"]) / RATE
    print(f"{stem.name}, {seconds:.1f} s of speech, threads: {options.threads}, beams: {options.beams}\n")
    print("| Form | Taper, ms | CTranslate2, ms | Speed-up | Tokens | Right words | Peer's mode |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | --- |")
    for form in ("float32", "int8"):
        own = f"taper:{form}:{options.beams}:default"
        peers = [f"ctranslate2:{form}:{options.beams}:{setting}" for setting in PEER_SETTINGS]
        results = time_engines(
            stem, [own, *peers], options.threads, options.rounds, 0.5, "speech.py", peers[1:]
        )
        best = min(results.keys() - {own}, key=lambda peer: results[peer].time)
        ours, theirs = results[own], results[best]
        print(
            f"| {form} | {ours.time * 1e3:.0f} | {theirs.time * 1e3:.0f} | {theirs.time / ours.time:.2f} "
            f"| {ours.facts['tokens']} and {theirs.facts['tokens']} "
            f"| {ours.facts['agreement']:.0%} and {theirs.facts['agreement']:.0%} "
            f"| {best.rpartition(':')[2]} |"
        )


if __name__ == "__main__":
    if len(sys.argv) == 4 and sys.argv[1].startswith(("taper:", "ctranslate2:")):
        run_engine(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main()
