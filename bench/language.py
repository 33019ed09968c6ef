"""llama.cpp as a peer with the same weights, and the text on which the two are compared."""

import json
import os
import pydoc_data.topics
import subprocess
import sys
from pathlib import Path
from typing import Any

import transformers as hf

from prepare import write_once

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEM = "smollm2-text"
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


def gguf_of(name: str, stem: Path, form: str) -> Path:
    """Returns llama.cpp's file of a Llama in a form such as Q8_0, which it writes on first use."""

    def write_floats(path: Path) -> None:
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        write_gguf(model, hf.AutoTokenizer.from_pretrained(name), path)

    file, floats = Path(f"{stem}.{form}.gguf"), Path(f"{stem}.F32.gguf")
    if not file.exists():
        write_once(floats, write_floats)
        write_once(file, lambda path: peer("quantize", floats, path, form))
    return file


def export(name: str, path: Path) -> None:
    command = [sys.executable, "-m", "taper.export", name, "-o", str(path), "--inference-only"]
    subprocess.run(command, check=True, stdout=sys.stderr)


def prose() -> str:
    """The start of Python's language reference."""
    return " ".join(" ".join(pydoc_data.topics.topics.values()).split())[:100_000]
