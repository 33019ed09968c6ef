"""A pretrained language model with quantized weights, beside llama.cpp with the same weights."""

import json
import math
import os
import pydoc_data.topics
import re
import statistics
import subprocess
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

import generate
import taper
from prepare import write_once
from report import Table

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMS = {"float32": "F32", "int8-weight": "Q8_0", "int4-weight": "Q4_0"}
CONTEXT, CHUNKS, TOKENS = 512, 24, 64
# conda-forge's build uses no more than SSE3. LLAMA_CPP may name another's folder, which holds bin/.
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
PEER = Path(os.environ.get("LLAMA_CPP", CACHE / "taper/llama"))


def peer(tool: str, *arguments: Any) -> str:
    if not (PEER / "bin").exists():
        install = ["micromamba", "create", "-yq", "-p", str(PEER), "-c", "conda-forge", "llama.cpp=9222=cpu*"]
        subprocess.run(install, check=True)
    command = [f"{PEER}/bin/llama-{tool}", *map(str, arguments)]
    done = subprocess.run(command, check=True, capture_output=True, text=True, errors="replace")
    return done.stdout if tool == "bench" else done.stdout + done.stderr


def write_gguf(model: Any, tokenizer: Any, path: Path) -> None:
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_block_count(config.num_hidden_layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_add_bos_token(False)
    file.add_token_list(tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    file.add_token_merges([" ".join(pair) for pair in merges])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and transformers halves.
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        file.add_tensor(names.get_name(name, (".weight",)) or name, weight.detach().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def perplexity(program: taper.Program, ids: list[int]) -> float:
    """As llama.cpp measures it: on the second half of each chunk."""
    losses = []
    for chunk in np.array(ids[: CHUNKS * CONTEXT]).reshape(CHUNKS, CONTEXT):
        logits = torch.from_dlpack(program(input_ids=chunk[None], cache_position=np.arange(CONTEXT)))
        half = CONTEXT // 2
        losses.append(
            torch.nn.functional.cross_entropy(logits[0, half:-1], torch.tensor(chunk[half + 1 :])).item()
        )
    return math.exp(statistics.mean(losses))


def tokens_a_second(program: taper.Program) -> float:
    token, start = np.ones((1, 1), np.int64), time.perf_counter()
    for position in np.arange(TOKENS)[:, None]:
        program(input_ids=token, cache_position=position)
    return TOKENS / (time.perf_counter() - start)


def quantized_decoding(folder: Path, threads: int) -> Table:
    model = hf.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    tokenizer, stem = hf.AutoTokenizer.from_pretrained(NAME), folder / "smollm2"
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:100_000]
    Path(f"{stem}.txt").write_text(text)
    write_once(Path(f"{stem}.pt2"), lambda path: generate.export(model, path, 1024))
    write_once(Path(f"{stem}.F32.gguf"), lambda path: write_gguf(model, tokenizer, path))
    taper.set_num_threads(threads)
    rows = [["SmolLM2-135M", "Taper, tokens a second", "llama.cpp", "Taper's perplexity", "llama.cpp's"]]
    first: list[float] = []
    for scheme, form in FORMS.items():
        file = Path(f"{stem}.{form}.gguf")
        write_once(file, lambda path, form=form: peer("quantize", f"{stem}.F32.gguf", path, form))  # type: ignore[misc]
        program = taper.load(f"{stem}.pt2")
        program = program if scheme == "float32" else taper.quantize(program, scheme)
        tokens_a_second(program)
        ours, theirs = [], []
        for _ in range(5):
            ours.append(statistics.median(tokens_a_second(program) for _ in range(3)))
            runs = json.loads(
                peer(
                    "bench",
                    "-m",
                    file,
                    "-t",
                    threads,
                    "-p",
                    0,
                    "-n",
                    TOKENS,
                    "-r",
                    3,
                    "-fa",
                    "0,1",
                    "-o",
                    "json",
                )
            )
            theirs.append(max(statistics.median(run["samples_ts"]) for run in runs))
        log = peer(
            "perplexity", "-m", file, "-t", threads, "-f", f"{stem}.txt", "-c", CONTEXT, "--chunks", CHUNKS
        )
        scores = [perplexity(program, tokenizer.encode(text)), float(re.findall(r"PPL = ([\d.]+)", log)[0])]
        first = first or scores
        rates = [f"{statistics.median(each):.0f}" for each in (ours, theirs)]
        rows.append(
            [f"{scheme}, {form}", *rates, *(f"{s:.2f} ({s / f - 1:+.1%})" for s, f in zip(scores, first))]
        )
    return rows
