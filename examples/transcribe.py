"""Transcribes up to 30 seconds of English speech with whisper-tiny.

python transcribe.py speech.wav      (16-bit PCM)
"""

import sys
import wave
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

import taper

NAME = "openai/whisper-tiny"
RATE = 16000
PROMPT = ("<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>")


def export(folder: Path) -> None:
    """Needs PyTorch and transformers, once. The encoder's archive includes the spectrogram."""
    import torch
    import transformers

    whisper = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(NAME)

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = whisper.model.encoder
            self.mel = torch.nn.Buffer(torch.from_numpy(extractor.mel_filters).float().T)

        def forward(self, samples: Any) -> Any:
            window = torch.hann_window(extractor.n_fft)
            z = torch.stft(samples, extractor.n_fft, extractor.hop_length, window=window, return_complex=True)
            log = (self.mel @ z[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
            return self.encoder((log.maximum(log.max() - 8) + 4) / 4)[0][0]

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.decoder, self.head = whisper.model.decoder, whisper.proj_out

        def forward(self, tokens: Any, audio: Any) -> Any:
            hidden = self.decoder(tokens[None], encoder_hidden_states=audio[None], use_cache=False)[0]
            return self.head(hidden[0, -1])

    samples = torch.randn(1, extractor.n_samples) / 10
    taper.export.module(Encoder(), samples, path=folder / "whisper_encoder.pt2", dynamic=())
    tokens, audio = torch.tensor([50258, 50259, 50359]), Encoder()(samples)
    taper.export.module(Decoder(), tokens, audio, path=folder / "whisper_decoder.pt2")


def read_wav(path: str) -> Any:
    """Mono at 16 kHz, cut or padded to 30 seconds."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            sys.exit(f"{path}: expected 16-bit samples")
        frames = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        times = np.arange(30 * RATE) * file.getframerate() / RATE
    return np.interp(times, np.arange(len(frames)), frames.mean(1) / 32768, right=0).astype(np.float32)


def transcribe(folder: Path, samples: Any) -> str:
    tokenizer = Tokenizer.from_pretrained(NAME)
    audio = taper.load(folder / "whisper_encoder.pt2")(samples[None])
    decoder = taper.load(folder / "whisper_decoder.pt2")
    tokens = [tokenizer.token_to_id(token) for token in PROMPT]
    while tokens[-1] != tokenizer.token_to_id("<|endoftext|>") and len(tokens) < 224:
        tokens.append(int(decoder(taper.tensor(tokens), audio).argmax()))
    return str(tokenizer.decode(tokens)).strip()


if __name__ == "__main__":
    recording = read_wav(sys.argv[1] if sys.argv[1:] else sys.exit(__doc__))
    if not Path("whisper_decoder.pt2").exists():
        export(Path())
    print(transcribe(Path(), recording))
