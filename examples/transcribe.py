"""Transcribes WAV, FLAC, Ogg or MP3 files of any length and language with whisper-tiny.

python transcribe.py speech.wav [more.flac ...]
"""

import subprocess
import sys
from pathlib import Path

import taper.text

NAME = "openai/whisper-tiny"
PATH = Path("whisper-tiny.pt2")

if __name__ == "__main__":
    files = sys.argv[1:] or sys.exit(__doc__)
    if not PATH.exists():  # This needs PyTorch and transformers, once.
        subprocess.run(
            [sys.executable, "-m", "taper.export", NAME, "-o", PATH, "--inference-only"], check=True
        )
    for file, transcript in zip(files, taper.text.load(PATH).transcribe_fully(files), strict=True):
        print(f"{file}: {transcript.duration:.1f} s, language {transcript.language}")
        for segment in transcript.segments:
            print(f"{segment.start:8.2f} {segment.end:8.2f}  {segment.text}")
