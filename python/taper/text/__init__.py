"""Models that take text or sound and give the answer.

model = taper.text.load("model.pt2")  # a file that `python -m taper.export NAME` wrote
print(model.chat([{"role": "user", "content": "Hello"}]))
"""

from ._chat import render_chat_template
from ._encoding import Usage
from ._generation import Completion, Stream
from ._model import Model, load
from ._quantization import Comparison, compare
from ._speech import Segment, Transcript, read_audio
from ._tokenizer import DecodeStream, Encoding, Tokenizer

__all__ = [
    "Comparison",
    "Completion",
    "DecodeStream",
    "Encoding",
    "Model",
    "Segment",
    "Stream",
    "Tokenizer",
    "Transcript",
    "Usage",
    "compare",
    "load",
    "read_audio",
    "render_chat_template",
]
