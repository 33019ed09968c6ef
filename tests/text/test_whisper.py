"""whisper-tiny on speech from espeak-ng, against transformers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import taper.text
from speech_models import RATE, WhisperOracle, encoded, speak, text_and_segments
from text_models import PRETRAINED, exported

SENTENCE = "Thank you very much for listening."
STORY = (
    "Good morning, and welcome to the station. The next train leaves at ten, and it stops in every village. "
    "Please keep your ticket with you. You can buy coffee and water on the train. "
)
GERMAN = "Guten Morgen. Ich habe heute keine Zeit, aber wir sehen uns am Montag."


@pytest.fixture(scope="module")
def model():
    return taper.text.load(exported("whisper-tiny"))


@pytest.fixture(scope="module")
def oracle():
    return WhisperOracle(PRETRAINED["whisper-tiny"])


@pytest.fixture(scope="module")
def sounds():
    return [speak(SENTENCE), speak(GERMAN, "de"), np.zeros(RATE, np.float32)]


@pytest.mark.parametrize("num_beams", [1, 3])
def test_alone_and_in_a_mixed_batch(model, oracle, sounds, num_beams):
    expected = [oracle(sound, num_beams=num_beams)[0] for sound in sounds]
    together = model.transcribe_fully(sounds, timestamps=False, num_beams=num_beams)
    assert [transcript.text for transcript in together] == expected
    assert [transcript.language for transcript in together[:2]] == ["en", "de"]
    assert model.transcribe(sounds[0], num_beams=num_beams) == expected[0]
    assert "Thank you very much" in expected[0]


def test_translation_with_a_prompt_and_timestamps(model, oracle, sounds):
    options = {"language": "de", "task": "translate", "prompt": "Two friends meet."}
    assert text_and_segments(model.transcribe_fully(sounds[1], **options)) == oracle(
        sounds[1], True, **options
    )


@pytest.mark.parametrize("num_beams", [1, pytest.param(4, marks=pytest.mark.repeat)])
def test_long_sound(model, oracle, num_beams):
    sound = np.concatenate([speak(STORY), np.zeros(9 * RATE, np.float32), speak(STORY + SENTENCE)])
    transcript = model.transcribe_fully(sound, language="en", num_beams=num_beams)
    assert text_and_segments(transcript) == oracle(sound, language="en", num_beams=num_beams)
    assert transcript.segments[-1].start > 30


def test_formats_and_rates(model):
    forms = [("WAV", None, 96000), ("FLAC", None, 22050), ("OGG", "VORBIS", 44100), ("OGG", "OPUS", 48000)]
    files = [encoded(np.stack([speak(SENTENCE, rate=rate)] * 2, 1), rate, *form) for *form, rate in forms]
    assert model.transcribe(files, language="en") == [model.transcribe(speak(SENTENCE))] * len(files)


def test_missing_resampler_is_named():
    script = "import sys, taper.text; taper.text.load(sys.argv[1]).transcribe([0.0], 8000)"
    command = [sys.executable, "-c", script, exported("whisper-tiny")]
    done = subprocess.run(command, env=os.environ | {"TAPER_SOXR": "libabsent.so"}, capture_output=True)
    assert b"Install libsoxr0" in done.stderr


def test_example(model, tmp_path):
    subprocess.run(["espeak-ng", "-s", "130", "-w", tmp_path / "speech.wav", SENTENCE], check=True)
    (tmp_path / "whisper-tiny.pt2").symlink_to(exported("whisper-tiny"))
    command = [sys.executable, Path(__file__).parents[2] / "examples/transcribe.py", "speech.wav"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert model.transcribe_fully(tmp_path / "speech.wav").segments[0].text in output
    assert "Thank you very much" in output
