"""Times embedding real paragraphs, from text to vectors, beside ONNX Runtime and OpenVINO.

embedding.py FOLDER [--model NAME] [--threads N] [--seed N]

Each peer gets the `tokenizers` library, and is timed with each way of batching.
FOLDER keeps the exported files.
"""

import argparse
import json
import pydoc_data.topics
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from engines import memory
from measure import time_engines

PARAGRAPHS = 256
MAX_LENGTH = 256
# The size of a batch, and whether the texts are sorted by length first.
BATCHINGS = {"padded-32": (32, False), "sorted-32": (32, True), "sorted-4": (4, True), "single": (1, False)}
Embed = Callable[[list[str]], Any]


def paragraphs(seed: int) -> list[str]:
    """Paragraphs of Python's reference, as it comes with the interpreter."""
    found = {
        " ".join(part.split()) for topic in pydoc_data.topics.topics.values() for part in topic.split("\n\n")
    }
    return random.Random(seed).sample(sorted(text for text in found if len(text.split()) >= 10), PARAGRAPHS)


def prepare(name: str, stem: Path, seed: int) -> None:
    import torch
    from sentence_transformers import SentenceTransformer

    from prepare import write_once

    oracle = SentenceTransformer(name, device="cpu")
    oracle.max_seq_length = min(oracle.max_seq_length or MAX_LENGTH, MAX_LENGTH)

    class MeanOfTokens(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = oracle[0].auto_model

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            hidden = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
            return torch.nn.functional.normalize((hidden * attention_mask[..., None]).sum(1), dim=-1)

    def export(path: Path) -> None:
        subprocess.run(
            [sys.executable, "-m", "taper.export", name, "-o", path, "--inference-only"], check=True
        )

    def export_onnx(path: Path) -> None:
        batch = oracle.tokenizer(
            ["An example.", "A longer second example."], padding=True, return_tensors="pt"
        )
        sizes = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
        inputs = (batch.input_ids, batch.attention_mask)
        torch.onnx.export(
            MeanOfTokens().eval(),
            inputs,
            path,
            dynamic_shapes=(sizes, sizes),
            external_data=False,
            verbose=False,
        )

    write_once(Path(f"{stem}.pt2"), export)
    write_once(Path(f"{stem}.onnx"), export_onnx)
    oracle.tokenizer.backend_tokenizer.save(f"{stem}.tokenizer.json")
    texts = paragraphs(seed)
    Path(f"{stem}.texts.json").write_text(json.dumps(texts))
    np.save(f"{stem}.expected.npy", oracle.encode(texts, normalize_embeddings=True))


def taper_embed(form: str, stem: str, threads: int) -> Embed:
    import taper

    taper.set_num_threads(threads)
    model = taper.text.load(f"{stem}.pt2", max_length=MAX_LENGTH)
    if form == "single":
        return lambda texts: np.stack([model.embed(text, return_usage=True)[0].numpy() for text in texts])
    return lambda texts: model.embed(texts, return_usage=True)[0].numpy()


def peer_network(name: str, stem: str, threads: int) -> Callable[[Any, Any], Any]:
    if name == "onnxruntime":
        import onnxruntime as ort

        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        session = ort.InferenceSession(f"{stem}.onnx", options, providers=["CPUExecutionProvider"])
        return lambda ids, mask: session.run(None, {"input_ids": ids, "attention_mask": mask})[0]
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or importing it reports usage.
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = ov.Core().compile_model(f"{stem}.onnx", "CPU", settings).create_infer_request()
    return lambda ids, mask: request.infer([ids, mask], share_inputs=True)[0]


def peer_embed(name: str, form: str, stem: str, threads: int) -> Embed:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(f"{stem}.tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_LENGTH)
    network = peer_network(name, stem, threads)
    size, is_sorted = BATCHINGS[form]

    def embed(texts: list[str]) -> Any:
        tokens = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda i: len(tokens[i]) if is_sorted else i)
        vectors = []
        for start in range(0, len(order), size):
            batch = [tokens[i] for i in order[start : start + size]]
            ids, mask = np.zeros((2, len(batch), max(map(len, batch))), np.int64)
            for row, own in enumerate(batch):
                ids[row, : len(own)] = own
                mask[row, : len(own)] = 1
            vectors.append(network(ids, mask))
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


def run_engine(engine: str, stem: str, threads: int) -> None:
    name, _, form = engine.partition(":")
    embed = taper_embed(form, stem, threads) if name == "taper" else peer_embed(name, form, stem, threads)
    texts = json.loads(Path(f"{stem}.texts.json").read_text())
    vectors = embed(texts)
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    error = float(np.abs(vectors - np.load(f"{stem}.expected.npy")).max())
    if not error < 1e-5:
        sys.exit(f"{engine} is wrong: its largest error is {error:.2g}")
    print(json.dumps({"error": error}), flush=True)
    for _ in sys.stdin:  # A call takes about a second, so each turn is one call.
        start = time.perf_counter()
        embed(texts)
        print(json.dumps({"time": time.perf_counter() - start, "memory": memory("VmHWM")}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="one that pools by the mean"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0, help="it draws the paragraphs")
    parser.add_argument("--rounds", type=int, default=3, help="0 only prepares the files")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    stem = options.folder / Path(options.model).name
    prepare(options.model, stem, options.seed)
    if options.rounds == 0:
        return
    engines = ["taper", "taper:single", *(f"onnxruntime:{form}" for form in BATCHINGS)]
    engines += ["openvino:sorted-4", "openvino:single"]
    results = time_engines(stem, engines, options.threads, options.rounds, 0, script="embedding.py")
    print("| Engine | Seconds | Taper's lead | Peak memory, MB |\n| --- | ---: | ---: | ---: |")
    for engine, result in results.items():
        lead = result.time / results["taper"].time
        print(f"| {engine} | {result.time:.3f} | {lead:.2f} | {result.memory / 1e6:.0f} |")


if __name__ == "__main__":
    if len(sys.argv) == 4 and sys.argv[1].partition(":")[0] in ("taper", "onnxruntime", "openvino"):
        run_engine(sys.argv[1], sys.argv[2], int(sys.argv[3]))
    else:
        main()
