"""Streams a language model's continuation of a text.

    python generate.py "The Eiffel Tower is in the city of"

The first run exports the model, which needs PyTorch and transformers. Later runs need only the file.
"""

import os
import subprocess
import sys
from pathlib import Path

import taper.text

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    text = " ".join(sys.argv[1:]) or sys.exit(__doc__)
    name = os.environ.get("MODEL", NAME)
    path = Path(f"{Path(name).name}.pt2")
    if not path.exists():
        export = ["-m", "taper.export", name, "-o", str(path), "--inference-only"]
        subprocess.run([sys.executable, *export], check=True, stdout=sys.stderr)
    model = taper.text.load(path)
    print(text, end="")
    for piece in model.stream(text, max_new_tokens=100):
        print(piece, end="", flush=True)
    print()
