"""Reading files of sound, against soundfile."""

import io
import os
import random
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile

import taper
from speech_models import RATE, chirps, encoded
from taper.text import read_audio

SOUND = chirps(3)
FORMATS = [
    ("WAV", "PCM_U8", 8000, 1),
    ("WAV", "PCM_16", 44100, 2),
    ("WAV", "PCM_24", 96000, 1),
    ("WAV", "FLOAT", 12345, 3),
    ("WAV", "ULAW", 8000, 1),
    ("WAV", "IMA_ADPCM", 8000, 1),
    ("WAVEX", "PCM_32", 48000, 6),
    ("RF64", "DOUBLE", 16000, 1),
    ("AIFF", "PCM_16", 22050, 2),
    ("FLAC", "PCM_16", 22050, 1),
    ("FLAC", "PCM_24", 192000, 8),
    ("OGG", "VORBIS", 44100, 2),
    ("OGG", "OPUS", 48000, 2),
    ("OGG", "OPUS", 16000, 1),
    ("MP3", "MPEG_LAYER_III", 32000, 2),
]


def patched(data, offset, new):
    return data[:offset] + new + data[offset + len(new) :]


def flac_of_length(data, frames):
    """The length is the last 36 bits before the checksum in the header. 0 means that it is unknown."""
    return patched(data, 21, ((data[21] >> 4 << 36) | frames).to_bytes(5, "big"))


@pytest.mark.parametrize(("kind", "subtype", "rate", "channels"), FORMATS)
def test_formats(kind, subtype, rate, channels):
    data = encoded(np.stack([chirps(1, seed) for seed in range(channels)], 1), rate, kind, subtype)
    samples, found = read_audio(data)
    expected = soundfile.read(io.BytesIO(data), always_2d=True)[0].mean(1)
    assert found == rate
    # Opus allows decoders to differ a little, and soundfile brings its own.
    np.testing.assert_allclose(samples.numpy(), expected, atol=1e-3 if subtype == "OPUS" else 1e-5)


def test_paths_bytes_and_file_objects(tmp_path):
    data, path = encoded(SOUND, subtype="FLOAT"), tmp_path / os.fsdecode(b"no extension \xff")
    path.write_bytes(data)
    with open(path, "rb") as file:
        for source in (path, str(path), data, bytearray(data), memoryview(data), io.BytesIO(data), file):
            np.testing.assert_array_equal(read_audio(source)[0].numpy(), SOUND)
    with open(path, encoding="latin-1") as file, pytest.raises(TypeError, match="binary mode"):
        read_audio(file)
    with pytest.raises(taper.Error, match=r"missing\.wav"):
        read_audio(tmp_path / "missing.wav")


@pytest.mark.parametrize(
    ("whole", "size"), [(0, 0), (36, 0), (0xFFFFFFFF, 0), (0xFFFFFFFF,) * 2, (0x7FFFF024, 0x7FFFF000)]
)
def test_wav_of_unknown_length(whole, size):
    data = encoded(SOUND)
    streamed = patched(patched(data, 4, struct.pack("<I", whole)), 40, struct.pack("<I", size))
    assert read_audio(streamed)[0].equal(read_audio(data)[0])


def test_flac_of_unknown_length():
    data = encoded(SOUND, kind="FLAC")
    assert read_audio(flac_of_length(data, 0))[0].equal(read_audio(data)[0])


def test_tag_after_a_flac():
    data = encoded(SOUND, kind="FLAC")
    assert read_audio(data + b"TAG" + bytes(125))[0].equal(read_audio(data)[0])


def test_chained_ogg():
    links = [encoded(SOUND, RATE, "OGG", "VORBIS"), encoded(SOUND[:9000], RATE, "OGG", "OPUS")]
    assert read_audio(b"".join(links))[0].equal(taper.cat([read_audio(link)[0] for link in links]))
    with pytest.raises(taper.Error, match="raise max_seconds"):
        read_audio(links[0] * 3, max_seconds=8)
    with pytest.raises(taper.Error, match="rate changes"):
        read_audio(links[0] + encoded(SOUND, 8000, "OGG"))


def test_file_with_no_samples():
    data = encoded(SOUND[:0])
    with_comment = patched(data, 4, struct.pack("<I", 48)) + b"LIST\4\0\0\0INFO"
    assert [len(read_audio(file)[0]) for file in (data, with_comment)] == [0, 0]


FLAC, OGG = encoded(SOUND, kind="FLAC"), encoded(chirps(10), kind="OGG")
BAD_FILES = {
    "empty": (b"", "empty"),
    "text": (b"Hello, world", "WAV, FLAC, Ogg or MP3"),
    "m4a": (b"\0\0\0\x20ftypM4A ", "MP4 or M4A"),
    "webm": (b"\x1a\x45\xdf\xa3....", "WebM"),
    "half a header": (encoded(SOUND)[:30], "damaged"),
    "half a flac": (FLAC[: len(FLAC) // 2], "damaged"),
    "a hole in a flac": (patched(FLAC, len(FLAC) // 2, bytes(50)), "damaged"),
    "a hole in an ogg": (patched(OGG, len(OGG) // 2, bytes(50)), "damaged"),
    "two mp3 files": (2 * encoded(chirps(10), kind="MP3"), "as joined files do"),
    "a false length": (flac_of_length(FLAC, 10 * len(SOUND)), "damaged"),
    "a huge length": (flac_of_length(FLAC, 2**36 - 1), "limit of 10800 seconds"),
    "one sample a second": (encoded(SOUND, 1), "sampling rate must be from"),
    "nan": (encoded([0, 0, np.nan], subtype="FLOAT"), "sample 2 of the sound is nan"),
    "infinity": (encoded([np.inf], subtype="FLOAT"), "sample 0 of the sound is inf"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files(name):
    data, message = BAD_FILES[name]
    with pytest.raises(taper.Error, match=message):
        read_audio(data)


@pytest.mark.parametrize(
    ("rate", "channels", "counted"), [(RATE, 1, 10), (48000, 8, 10), (192000, 1, 40), (96000, 8, 20)]
)
def test_limit_of_length(rate, channels, counted):
    data = encoded(np.zeros((10 * rate, channels), np.int16), rate, "FLAC")
    for file in (data, flac_of_length(data, 0)):
        assert len(read_audio(file, max_seconds=counted)[0]) == 10 * rate
        with pytest.raises(taper.Error, match="raise max_seconds"):
            read_audio(file, max_seconds=counted - 0.5)


@pytest.mark.parametrize(
    ("kind", "subtype"), [("WAV", None), ("FLAC", None), ("OGG", "VORBIS"), ("OGG", "OPUS")]
)
def test_random_damage_gives_samples_or_an_error(kind, subtype):
    data, rng = encoded(SOUND[:4000], RATE, kind, subtype), random.Random(0)
    refused = 0
    for _ in range(150):
        damaged = patched(data, rng.randrange(rng.choice([64, len(data)])), rng.randbytes(rng.randint(1, 4)))
        try:
            assert read_audio(damaged[: rng.choice([None, rng.randrange(len(data))])])[0].isfinite().all()
        except taper.Error:
            refused += 1
    assert refused > 0


def test_missing_library_is_named():
    script = "import sys, taper.text; taper.text.read_audio(sys.stdin.buffer.read())"
    environment = os.environ | {"TAPER_SNDFILE": "libabsent.so"}
    done = subprocess.run([sys.executable, "-c", script], input=FLAC, env=environment, capture_output=True)
    assert b"Install libsndfile1" in done.stderr
