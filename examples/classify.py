"""Names what a photograph shows, with ResNet-50.

python -m taper.export microsoft/resnet-50 -o resnet50.pt2
python classify.py photo.jpg
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image

import taper

NAME = "microsoft/resnet-50"


def pixels(path: str) -> Any:
    """The shorter side scaled to 256, the middle 224 by 224, and ImageNet's normalization."""
    image = Image.open(path).convert("RGB")
    width, height = (side * 256 // min(image.size) for side in image.size)
    left, top = (width - 224) // 2, (height - 224) // 2
    image = image.resize((width, height), Image.Resampling.BICUBIC).crop((left, top, left + 224, top + 224))
    values = (np.asarray(image) / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return values.astype(np.float32).transpose(2, 0, 1)[None]


def classify(model: taper.Program, path: str) -> list[tuple[float, str]]:
    labels = json.loads(Path(hf_hub_download(NAME, "config.json")).read_text())["id2label"]
    chances, classes = model(pixels(path))[0].softmax(-1).topk(3)
    return [(chance, labels[str(index)]) for chance, index in zip(chances.tolist(), classes.tolist())]


if __name__ == "__main__":
    for chance, label in classify(
        taper.load("resnet50.pt2"), sys.argv[1] if sys.argv[1:] else sys.exit(__doc__)
    ):
        print(f"{chance:6.1%}  {label}")
