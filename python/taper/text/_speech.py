"""The methods of a model that transcribe."""

from __future__ import annotations

import dataclasses
import numbers
import os
from collections.abc import Mapping
from typing import Any

from .._C import Tensor
from .._creation import as_tensor
from .._optional import text as bindings

_DECODING_OPTIONS = (
    "language",
    "task",
    "prompt",
    "num_beams",
    "max_new_tokens",
    "temperature",
    "condition_on_prev_tokens",
    "no_speech_threshold",
    "logprob_threshold",
)


@dataclasses.dataclass(frozen=True)
class Segment:
    """A phrase, or for a CTC model a word. Its times are in seconds from the start of the sound."""

    start: float
    end: float
    text: str


@dataclasses.dataclass(frozen=True)
class Transcript:
    """All that transcribing finds. `language` is a code such as "en", or None if the model has only one."""

    text: str
    language: str | None
    duration: float
    segments: list[Segment]


def read_audio(file: Any, *, max_seconds: float | None = None) -> tuple[Tensor, int]:
    """Returns the samples and the sampling rate of a WAV, FLAC, Ogg or MP3 file, with its channels averaged.

    `file` is a path, the file's bytes or a binary file object. A sound that is longer than `max_seconds` is
    refused. By default a path has no such limit, and the others have one of three hours.
    """
    if not _is_file(file):
        raise TypeError(f"read_audio() takes a path, bytes or a binary file, not {type(file).__name__}")
    audio = _decode(file, max_seconds)
    return audio.samples, audio.sampling_rate


def _is_file(sound: Any) -> bool:
    return isinstance(sound, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(sound, "read")


def _decode(file: Any, max_seconds: float | None) -> Any:
    if isinstance(file, str | os.PathLike):
        return bindings.Audio.from_file(os.fsencode(file), max_seconds)
    contents = file.read() if hasattr(file, "read") else file
    if not isinstance(contents, bytes | bytearray | memoryview):
        raise TypeError("a file of sound must be opened in binary mode, with 'rb'")
    return bindings.Audio.from_bytes(bytes(contents), max_seconds)


def _has_own_rate(sound: Any) -> bool:
    return _is_file(sound) or isinstance(sound, Mapping)


def _as_audio(sound: Any, sampling_rate: int | None, max_seconds: float | None) -> Any:
    if _is_file(sound):
        return _decode(sound, max_seconds)
    if isinstance(sound, Mapping):
        if "sampling_rate" not in sound or not {"array", "raw"} & sound.keys():
            raise TypeError("a sound in a dict needs the keys 'array' and 'sampling_rate'")
        sound, sampling_rate = sound.get("array", sound.get("raw")), sound["sampling_rate"]
    if not isinstance(sound, list | tuple) and not hasattr(sound, "shape"):
        raise TypeError(f"a sound is a path, bytes, a binary file or samples, not {type(sound).__name__}")
    if sampling_rate is not None and (sampling_rate <= 0 or sampling_rate != int(sampling_rate)):
        raise ValueError(f"sampling_rate must be a positive whole number, not {sampling_rate}")
    return bindings.Audio.from_tensor(as_tensor(sound), int(sampling_rate or 0))


def _is_several(audio: Any) -> bool:
    return isinstance(audio, list | tuple) and not any(isinstance(item, numbers.Number) for item in audio[:2])


class SpeechMethods:
    _model: Any  # The C++ model.

    def transcribe(self, audio: Any, sampling_rate: int | None = None, **options: Any) -> Any:
        """Returns what is said in a sound of any length: a string, or a list of them for a list of sounds.

        A sound is a WAV, FLAC, Ogg or MP3 file (a path, bytes or a binary file object), or samples in an
        array or a tensor. Samples are at `sampling_rate`, which by default is the model's own. The options
        are `language`, `task`, `prompt`, `num_beams`, `max_new_tokens`, `temperature`,
        `condition_on_prev_tokens`, `no_speech_threshold` and `logprob_threshold`, as in transformers, and
        read_audio()'s `max_seconds`.
        """
        result = self.transcribe_fully(audio, sampling_rate, **{"timestamps": False, **options})
        return [transcript.text for transcript in result] if isinstance(result, list) else result.text

    def transcribe_fully(
        self,
        audio: Any,
        sampling_rate: int | None = None,
        *,
        timestamps: bool = True,
        max_seconds: float | None = None,
        **options: Any,
    ) -> Any:
        """Does what transcribe() does, but returns a Transcript, with the language, duration and segments.

        Without `timestamps` there are no segments, and the text is exactly that of transcribe().
        """
        for name in options.keys() - _DECODING_OPTIONS:
            raise TypeError(f"transcribing has no option '{name}', only: {', '.join(_DECODING_OPTIONS)}")
        several = _is_several(audio)
        given = audio if several else [audio]
        if sampling_rate is not None and given and all(map(_has_own_rate, given)):
            raise ValueError("sampling_rate is only for bare samples. This sound has a rate of its own")
        sounds = [_as_audio(sound, sampling_rate, max_seconds) for sound in given]
        chosen = {name: value for name, value in options.items() if value is not None}
        transcripts = [
            Transcript(text, language or None, duration, [Segment(*segment) for segment in segments])
            for text, language, duration, segments in self._model.transcribe(sounds, timestamps, **chosen)
        ]
        return transcripts if several else transcripts[0]
