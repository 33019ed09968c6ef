"""Sentence vectors from all-MiniLM-L6-v2, at any batch size and length.

python embed.py "A cat sits on the mat." "A kitten is on the rug." "Stocks fell sharply."
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import taper

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def export(path: Path) -> None:
    """Needs PyTorch and transformers, once. The archive carries its tokenizer."""
    import torch
    import transformers

    class Embedder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(NAME)

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            hidden = self.model(input_ids=input_ids, attention_mask=attention_mask)[0]
            return torch.nn.functional.normalize((hidden * attention_mask[..., None]).sum(1), dim=-1)

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    batch = tokenizer(["An example.", "A longer second example."], padding=True, return_tensors="pt")
    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    extra = {"tokenizer.json": tokenizer.backend_tokenizer.to_str(), "vocab.txt": "\n".join(pieces)}
    taper.export.module(
        Embedder(), batch.input_ids, batch.attention_mask, path=path, dynamic=(0, 1), extra_files=extra
    )


def embed(model: taper.Program, sentences: list[str]) -> Any:
    tokenizer = Tokenizer.from_str(model.extra_files["tokenizer.json"])
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    batch = tokenizer.encode_batch(sentences)
    return model(np.array([e.ids for e in batch]), np.array([e.attention_mask for e in batch])).numpy()


if __name__ == "__main__":
    archive = Path("minilm.pt2")
    if not archive.exists():
        export(archive)
    texts = sys.argv[1:] or sys.exit(__doc__)
    vectors = embed(taper.load(archive), texts)
    for text, similarity in zip(texts, vectors @ vectors[0]):
        print(f"{similarity:5.2f}  {text}")
