"""Continues a text with distilgpt2, taking the likeliest token each time.

python -m taper.export distilbert/distilgpt2 -o distilgpt2.pt2
python generate.py "The Eiffel Tower is in the city of"
"""

import sys

from tokenizers import Tokenizer

import taper

NAME = "distilbert/distilgpt2"


def generate(model: taper.Program, tokens: list[int], count: int) -> list[int]:
    """This export has no key-value cache, so each step reads the whole text."""
    for _ in range(count):
        tokens = [*tokens, int(model(taper.tensor([tokens]))[0, -1].argmax())]
    return tokens


if __name__ == "__main__":
    tokenizer = Tokenizer.from_pretrained(NAME)
    prompt = tokenizer.encode(" ".join(sys.argv[1:]) or sys.exit(__doc__)).ids
    print(tokenizer.decode(generate(taper.load("distilgpt2.pt2"), prompt, 20)))
