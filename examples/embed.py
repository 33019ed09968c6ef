"""Prints how similar each sentence is to the first, by the vectors of all-MiniLM-L6-v2.

    python embed.py "A cat sits on the mat." "A kitten is on the rug." "Stocks fell sharply."

The first run exports the model, which needs PyTorch and transformers. Later runs need only the file.
"""

import subprocess
import sys
from pathlib import Path

import taper.text

NAME = "sentence-transformers/all-MiniLM-L6-v2"

if __name__ == "__main__":
    texts = sys.argv[1:] or sys.exit(__doc__)
    path = Path("minilm.text.pt2")
    if not path.exists():
        export = ["-m", "taper.export", NAME, "-o", str(path), "--inference-only"]
        subprocess.run([sys.executable, *export], check=True, stdout=sys.stderr)
    vectors = taper.text.load(path).embed(texts)
    for text, similarity in zip(texts, (vectors @ vectors[0]).tolist()):
        print(f"{similarity:5.2f}  {text}")
