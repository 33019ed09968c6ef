"""Exported text models for tests: pretrained ones, and tiny ones with random weights.

exported(name) keeps its files in ~/.cache/taper/text-models, or under $XDG_CACHE_HOME. They are made again
when the exporter or a library changes. If TAPER_TEST_MODELS names a folder, a file there such as minilm.pt2
is used as it is.
"""

import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import tokenizers
import torch
import transformers as hf

import taper
from small_configs import VOCABULARY, small_model
from taper.export import _named, _tasks
from taper.export._options import Options

PRETRAINED = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "distilgpt2": "distilbert/distilgpt2",
    "gpt2": "openai-community/gpt2",
    "flan-t5-small": "google/flan-t5-small",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "reranker": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "ner": "dslim/bert-base-NER",
    "whisper-tiny": "openai/whisper-tiny",
    "wav2vec2": "facebook/wav2vec2-base-960h",
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)


def _cache_folder():
    key = hashlib.sha256()
    for library in ("torch", "transformers", "tokenizers"):
        key.update(importlib.metadata.version(library).encode())
    for source in sorted((Path(taper.__file__).parent / "export").glob("*.py")):
        key.update(source.read_bytes())
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "taper", "text-models")
    folder = root / key.hexdigest()[:16]
    if not folder.exists():
        # The files are large, so only the two latest other versions stay.
        for old in sorted(root.glob("*"), key=lambda path: path.stat().st_mtime)[:-2]:
            shutil.rmtree(old, ignore_errors=True)
        folder.mkdir(parents=True, exist_ok=True)
    return folder


def exported(name):
    """Returns the path of a model of PRETRAINED, by its short or its full name. The file does not train."""
    short = {full: short for short, full in PRETRAINED.items()}.get(name, name)
    ready = os.environ.get("TAPER_TEST_MODELS")
    if ready and Path(ready, f"{short}.pt2").exists():
        return Path(ready, f"{short}.pt2")
    path = _cache_folder() / f"{short}.pt2"
    with open(path.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            command = ["-m", "taper.export", PRETRAINED[short], "-o", path, "--inference-only"]
            subprocess.run([sys.executable, *command], check=True)
    return path


def tiny_tokenizer(task="text-generation"):
    """A byte-level BPE of VOCABULARY tokens. <pad>, <s> and </s> are 0, 1 and 2."""
    names = ["<pad>", "<s>", "</s>", *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    merges = [(first, second) for first in "Ġtaeio" for second in "thensria"][: VOCABULARY - len(names)]
    names += ["".join(pair) for pair in merges]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({name: i for i, name in enumerate(names)}, merges))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if task != "text-generation":
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 1), ("</s>", 2)]
        )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE if task == "text-generation" else None,
    )


def save_tiny(kind, folder, task="text-generation", **settings):
    """Saves a tiny random model of a type such as "llama" with its tokenizer, and returns the model.

    `settings` replace those of the shrunk configuration.
    """
    torch.manual_seed(0)
    if task == "reranking":
        settings = {"num_labels": 1} | settings
    model = small_model(kind, getattr(hf, _tasks.AUTO_CLASSES[task]), **settings)
    model.save_pretrained(folder)
    tiny_tokenizer(task).save_pretrained(folder)
    return model


def export(folder, path, **options):
    """Does what the command does, in this process, and returns its report."""
    return _named.export(str(folder), path, Options(**{"inference_only": True} | options))


def tiny(kind, folder, task="text-generation", **settings):
    """Saves a model as save_tiny() does, exports it to model.pt2 in that folder, and returns that path.

    For the oracle, transformers' from_pretrained(folder) loads the same model and tokenizer.
    """
    save_tiny(kind, folder, task, **settings)
    export(folder, Path(folder, "model.pt2"), task=task)
    return Path(folder, "model.pt2")
