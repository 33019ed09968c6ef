"""Models that take text or sound and give the answer.

model = taper.text.load("model.pt2")  # a file that `python -m taper.export NAME` wrote
print(model.chat([{"role": "user", "content": "Hello"}]))
"""

from ._chat import render_chat_template
from ._model import Model, load
from ._speech import Segment, Transcript, read_audio
from ._tokenizer import DecodeStream, Encoding, Tokenizer

__all__ = ["DecodeStream", "Encoding", "Model", "Segment", "Tokenizer", "Transcript", "load", "read_audio", "render_chat_template"]
