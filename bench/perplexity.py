"""The perplexity and size of a quantized language model, beside llama.cpp's with the same weights.

    python bench/perplexity.py [--folder FOLDER] [--threads N] [--chunks N] [--alone]

The model calibrates on its own text, and is measured on Python's language reference. Sizes leave out the
tokenizer. The files are made once and kept in the folder.
"""

import argparse
import re
from functools import partial
from pathlib import Path

import language
import taper
import taper.text
from measure import HERE
from prepare import write_once
from report import Table, markdown

FORMS = {
    "float32": "F32",
    "int8-weight": "Q8_0",
    "int8-dynamic": "Q8_0",
    "int4-weight": "Q4_0",
    "int4-dynamic": "IQ4_NL",
}
CONTEXT, CHUNKS = 512, 12


def write_scheme(source: Path, scheme: str, path: Path) -> None:
    taper.quantize(taper.load(source), scheme).save(path)


def measure_taper(stem: Path, scheme: str, chunks: int) -> tuple[float, int]:
    file = source = Path(f"{stem}.pt2")
    if scheme != "float32":
        file = Path(f"{stem}.{scheme}.taper")
        write_once(file, partial(write_scheme, source, scheme))
    model = taper.text.load(file)
    tokens = model.tokenizer.encode(language.prose())[: chunks * CONTEXT]
    tokenizer = model.program.extra_files["tokenizer.json"]
    tokenizer_size = len(tokenizer.encode() if isinstance(tokenizer, str) else tokenizer)
    return model.perplexity(tokens, CONTEXT), file.stat().st_size - tokenizer_size


def measure_peer(stem: Path, form: str, chunks: int, threads: int) -> tuple[float, int]:
    import gguf

    file = language.gguf_of(language.NAME, stem, form)
    work = ["-f", f"{stem}.txt", "-c", CONTEXT, "--chunks", chunks]
    log = language.peer("perplexity", "-m", file, "-t", threads, *work)
    size = sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(file).tensors)
    return float(re.findall(r"PPL = ([\d.]+)", log)[0]), size


def quantized_perplexity(folder: Path, threads: int, chunks: int = CHUNKS, with_peer: bool = True) -> Table:
    stem = folder / language.STEM
    Path(f"{stem}.txt").write_text(language.prose())
    write_once(Path(f"{stem}.pt2"), partial(language.export, language.NAME))
    taper.set_num_threads(threads)
    rows = [
        [
            "SmolLM2-135M",
            "Perplexity",
            "MB",
            *["llama.cpp, with no importance matrix", "Perplexity", "MB"] * with_peer,
        ]
    ]
    floats: dict[bool, float] = {}

    def cells(is_peer: bool, perplexity: float, size: int) -> list[str]:
        gain = perplexity / floats.setdefault(is_peer, perplexity) - 1
        return [f"{perplexity:.2f} ({gain:+.1%})", f"{size / 1e6:.1f}"]

    for scheme, form in FORMS.items():
        rows.append([scheme, *cells(False, *measure_taper(stem, scheme, chunks))])
        if with_peer:
            rows[-1] += [form, *cells(True, *measure_peer(stem, form, chunks, threads))]
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--folder", type=Path, default=HERE.parent / "build/bench")
    parser.add_argument("--threads", type=int, default=taper.get_num_threads())
    parser.add_argument("--chunks", type=int, default=CHUNKS)
    parser.add_argument("--alone", action="store_true", help="leave llama.cpp out")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    print(markdown(quantized_perplexity(options.folder, options.threads, options.chunks, not options.alone)))


if __name__ == "__main__":
    main()
