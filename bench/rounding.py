"""The rounding error of the paired matmul kernel, on pretrained transformers and real text.

rounding.py STEM    prints one model's error, with the kernel that TAPER_PAIRED_MATMUL chooses
"""

import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

import taper

NAMES = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]


def export(stem: Path, name: str) -> None:
    import torch
    import transformers as hf

    from workloads import First

    ids = hf.AutoTokenizer.from_pretrained(name)(topics["types"][:2000], return_tensors="pt").input_ids[
        :, :128
    ]
    model = hf.AutoModel.from_pretrained(name, dtype=torch.float32)
    module = First(model, ["input_ids"], use_cache=False).eval()
    torch.export.save(torch.export.export(module, (ids,)), f"{stem}.pt2")
    with torch.no_grad():
        np.savez(f"{stem}.npz", ids=ids.numpy(), exact=module.double()(ids).numpy())


def paired_error(folder: Path, threads: int) -> list[list[str]]:
    table = [["Error against float64", "Plain kernel", "Paired kernel", "Ratio"]]
    for name in NAMES:
        stem = folder / f"pretrained-{name.split('/')[1]}"
        if not Path(f"{stem}.npz").exists():
            export(stem, name)
        command = [sys.executable, __file__, str(stem)]
        plain, paired = (
            float(subprocess.check_output(command, env=os.environ | {"TAPER_PAIRED_MATMUL": choice}))
            for choice in "01"
        )
        table.append([name.split("/")[1], f"{plain:.2g}", f"{paired:.2g}", f"{paired / plain:.2f}"])
    return table


if __name__ == "__main__":
    arrays = np.load(f"{sys.argv[1]}.npz")
    result = taper.load(f"{sys.argv[1]}.pt2")(arrays["ids"]).numpy()
    print(np.linalg.norm(result - arrays["exact"]) / np.linalg.norm(arrays["exact"]))
