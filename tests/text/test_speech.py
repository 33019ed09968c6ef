"""The features and the decoding rules of speech models, on tiny random ones, against transformers."""

import concurrent.futures
import itertools

import numpy as np
import pytest
import torch
import transformers as hf

import taper
import taper.text
from speech_models import (
    RATE,
    WhisperOracle,
    chirps,
    encoded,
    save_tiny_ctc,
    save_tiny_whisper,
    text_and_segments,
    tiny,
    with_manifest,
)

# A part of a window, one window, one frame more than that, and several windows.
SOUNDS = [chirps(seconds, seed) for seed, seconds in enumerate([0.7, 2, 2.01, 5.3])]


@pytest.fixture(scope="module")
def whisper_path(tmp_path_factory):
    return tiny(save_tiny_whisper, tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def whisper(whisper_path):
    return taper.text.load(whisper_path)


@pytest.fixture
def oracle(whisper_path):
    return WhisperOracle(whisper_path.parent)


@pytest.fixture(scope="module")
def ctc_path(tmp_path_factory):
    return tiny(save_tiny_ctc, tmp_path_factory.mktemp("ctc"))


@pytest.mark.parametrize(
    "settings",
    [
        {"chunk_length": 30},
        {"feature_size": 128},
        {"n_fft": 511, "hop_length": 100},
        {"sampling_rate": 22050},
    ],
    ids=str,
)
def test_log_mel_features(whisper_path, tmp_path, settings):
    model = taper.text.load(with_manifest(whisper_path, tmp_path / "model.pt2", "audio", **settings))
    extractor = hf.WhisperFeatureExtractor(**{"chunk_length": 2} | settings)
    window = extractor.n_samples
    sound = chirps(window / RATE + 1)
    for length, gain in [(1, 1), (777, 1), (window - 90, 1), (window, 1e-3), (window + 4321, 1), (500, 0)]:
        samples = sound[:length] * np.float32(gain)
        padding = {"truncation": False, "padding": "longest"} if length > window else {}
        expected = extractor(samples, sampling_rate=extractor.sampling_rate, **padding).input_features[0]
        np.testing.assert_allclose(
            model._model._audio_features(taper.tensor(samples)).numpy(), expected, atol=2e-4
        )


@pytest.mark.parametrize("normalize", [True, False])
def test_waveform_features(ctc_path, tmp_path, normalize):
    model = taper.text.load(with_manifest(ctc_path, tmp_path / "model.pt2", "audio", do_normalize=normalize))
    for samples in (SOUNDS[0] + np.float32(0.1), SOUNDS[0] * 0):
        expected = hf.Wav2Vec2FeatureExtractor(do_normalize=normalize)(
            samples, sampling_rate=RATE
        ).input_values[0]
        np.testing.assert_allclose(
            model._model._audio_features(taper.tensor(samples)).numpy(), expected, atol=1e-5
        )


@pytest.mark.parametrize(
    ("member", "settings", "message"),
    [
        ("audio", {"feature_extractor_type": "Speech2TextFeatureExtractor"}, "Speech2TextFeatureExtractor"),
        ("audio", {"dither": 0.1}, "dither"),
        ("audio", {"n_fft": 10**9}, "n_fft"),
        ("audio", {"hop_length": 0}, "hop_length"),
        ("generation", {"lang_to_id": {"<|en|>": 10**6}}, "lang_to_id"),
        ("generation", {"forced_decoder_ids": [[2, 5]]}, "forced_decoder_ids"),
        ("generation", {"no_timestamps_token_id": None}, "no_timestamps_token_id"),
        ("generation", {"no_timestamps_token_id": 10**6}, "no_timestamps_token_id"),
    ],
)
def test_configurations_that_are_refused(whisper_path, tmp_path, member, settings, message):
    model = taper.text.load(with_manifest(whisper_path, tmp_path / "model.pt2", member, **settings))
    with pytest.raises(taper.Error, match=message):
        model.transcribe(SOUNDS[-1])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"num_beams": 3},
        {"language": "German"},
        {"task": "translate", "max_new_tokens": 9},
        {"language": "<|fr|>", "task": "translate", "prompt": " So far. "},
        {"condition_on_prev_tokens": True},
        {"condition_on_prev_tokens": True, "prompt": "Hi", "num_beams": 2},
    ],
    ids=str,
)
def test_decoding_equals_transformers(whisper, oracle, options):
    expected = [oracle(sound, timestamps=True, **options) for sound in SOUNDS]
    assert list(map(text_and_segments, whisper.transcribe_fully(SOUNDS, **options))) == expected
    assert text_and_segments(whisper.transcribe_fully(SOUNDS[-1], **options)) == expected[-1]
    assert whisper.transcribe(SOUNDS[:2], **options) == [oracle(sound, **options)[0] for sound in SOUNDS[:2]]
    assert len(expected[-1][1]) > 2


@pytest.mark.parametrize(
    "settings",
    [
        {"is_multilingual": False, "lang_to_id": None, "task_to_id": None, "forced_decoder_ids": [[1, 265]]},
        {"forced_decoder_ids": [[1, 259], [2, 261], [3, 265]]},
        {"forced_decoder_ids": None, "max_initial_timestamp_index": None},
        {"language": "french", "task": "translate", "num_beams": 2, "max_length": 40},
    ],
    ids=["English only", "forced language", "nothing forced", "fine-tuned"],
)
def test_generation_configurations(whisper_path, oracle, tmp_path, settings):
    model = taper.text.load(with_manifest(whisper_path, tmp_path / "model.pt2", "generation", **settings))
    for name, value in settings.items():
        setattr(oracle.model.generation_config, name, value)
        if value is None:
            delattr(oracle.model.generation_config, name)
    assert model.transcribe(SOUNDS[::3]) == [oracle(sound)[0] for sound in SOUNDS[::3]]
    if not settings.get("is_multilingual", True):
        assert model.transcribe_fully(SOUNDS[0], language="en", task="transcribe").language is None
        with pytest.raises(taper.Error, match="only transcribes English"):
            model.transcribe(SOUNDS[0], language="de")


def test_silent_windows_are_skipped(whisper, oracle):
    texts = set()
    for no_speech, logprob in [(0.0, 0.0), (1.0, 0.0), (0.0, -20.0), (0.0, -1.5), (1e-4, 0.0)]:
        options = {"no_speech_threshold": no_speech, "logprob_threshold": logprob, "temperature": 0.0}
        text = whisper.transcribe(SOUNDS[-1], **options)
        assert text == oracle(SOUNDS[-1], **options)[0]
        texts.add(text)
    assert "" in texts
    assert len(texts) > 2


def test_model_that_never_advances_ends(whisper_path, tmp_path):
    """It can write only <|0.00|>, on which transformers would read the same window for ever."""
    others = [token for token in range(367) if token != 266]
    path = with_manifest(whisper_path, tmp_path / "model.pt2", "generation", suppress_tokens=others)
    assert taper.text.load(path).transcribe(SOUNDS[0]) == ""


def test_long_prompt_keeps_its_end(whisper):
    ending = "and this is how the text ends"
    assert whisper.transcribe(SOUNDS[0], prompt="x" * 1000 + ending) == whisper.transcribe(
        SOUNDS[0], prompt=ending
    )


def test_temperature_draws(whisper):
    assert len(set(whisper.transcribe(SOUNDS[:1] * 5, temperature=2.0))) > 1


def test_threads_and_small_batches(whisper, whisper_path):
    expected = [whisper.transcribe(sound) for sound in SOUNDS]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(whisper.transcribe, SOUNDS * 2)) == expected * 2
    assert taper.text.load(whisper_path, max_batch=2).transcribe([*SOUNDS, SOUNDS[0][:0]]) == [*expected, ""]
    assert whisper.transcribe([]) == []


def test_cancelling(whisper):
    expected, polls = whisper.transcribe(SOUNDS[-1]), itertools.count()
    with pytest.raises(taper.CancelledError), taper.cancel_when(lambda: next(polls) > 0):
        whisper.transcribe(np.tile(SOUNDS[-1], 200))
    assert whisper.transcribe(SOUNDS[-1]) == expected


def test_forms_of_samples(whisper):
    pcm = (SOUNDS[0] * 127).astype(np.int8)
    samples = pcm / np.float32(128)
    stereo = np.stack([samples * 2, samples * 0])
    forms = [
        pcm,
        (pcm.astype(np.int16) + 128).astype(np.uint8),
        pcm.astype(np.int16) << 8,
        pcm.astype(np.int32) << 24,
        samples.astype(np.float64),
        samples[::-1].copy()[::-1],
        np.frombuffer(samples.tobytes(), np.float32),
        samples[None],
        stereo,
        stereo.T,
        samples.tolist(),
        torch.from_numpy(samples),
        taper.tensor(samples),
        {"array": samples, "sampling_rate": RATE},
        encoded(samples),
    ]
    assert whisper.transcribe(forms) == [whisper.transcribe(samples, RATE)] * len(forms)
    assert whisper.transcribe(samples.tolist()) == whisper.transcribe(samples)


@pytest.mark.parametrize(("rate", "seconds"), [(100, 9), (7999, 9), (44100, 9), (10_000_000, 0.2)])
def test_resampling(ctc_path, tmp_path, rate, seconds):
    """A tone that both rates can hold stays, and one that the model's rate cannot hold goes."""
    model = taper.text.load(with_manifest(ctc_path, tmp_path / "model.pt2", "audio", do_normalize=False))

    def tone(hertz, at_rate):
        phase = np.arange(round(seconds * at_rate)) / at_rate
        return np.sin(2 * np.pi * hertz * phase) * np.sin(np.pi * phase / seconds) ** 4 / 2

    low = min(rate, RATE) / 5
    samples = tone(low, rate) + (tone(9000, rate) if rate > 18000 else 0)
    resampled = model._model._audio_features(taper.tensor(samples), rate)
    np.testing.assert_allclose(resampled.numpy(), tone(low, RATE), atol=1e-3)
    for count in (0, 1):
        assert model.transcribe_fully(samples[:count], rate).duration == count / rate


@pytest.mark.parametrize(
    ("sound", "options", "message"),
    [
        (np.zeros(9, np.int64), {}, "not int64"),
        (np.zeros((5, 900)), {}, "several sounds as a list"),
        ([SOUNDS[0], np.array([0, np.nan])], {}, "sound 1: sample 1 of the sound is nan"),
        (np.array([1e30]), {}, "from -1 to 1"),
        (None, {}, "not NoneType"),
        (SOUNDS[0], {"sampling_rate": 0}, "sampling_rate"),
        (SOUNDS[0], {"sampling_rate": 16}, "sampling rate must be from"),
        (encoded(SOUNDS[0]), {"sampling_rate": 8000}, "rate of its own"),
        (SOUNDS[0], {"language": "klingon"}, "no language 'klingon', only: de, en, fr"),
        (SOUNDS[0], {"task": "sing"}, "'transcribe' or 'translate'"),
        (SOUNDS[0], {"prompt": "a <|translate|>"}, "plain text"),
        (SOUNDS[0], {"num_beams": 0}, "num_beams"),
        (SOUNDS[0], {"temperature": -1.0}, "temperature"),
        (SOUNDS[0], {"logprob_threshold": -1.0}, "without no_speech_threshold"),
        (SOUNDS[0], {"beams": 2}, "no option 'beams'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_calls(whisper, sound, options, message):
    with pytest.raises((taper.Error, TypeError, ValueError), match=message):
        whisper.transcribe(sound, **options)


@pytest.mark.parametrize("seconds", [0.3, 30, 30.004, 53.37])
def test_ctc_equals_the_pipeline(ctc_path, seconds):
    samples = chirps(seconds)
    pipeline = hf.pipeline("automatic-speech-recognition", str(ctc_path.parent), device="cpu")
    expected = pipeline(samples, chunk_length_s=30, return_timestamps="word")
    transcript = taper.text.load(ctc_path).transcribe_fully(samples)
    assert transcript.text == expected["text"]
    assert [(s.text, (s.start, s.end)) for s in transcript.segments] == [
        (word["text"], word["timestamp"]) for word in expected["chunks"]
    ]
    assert transcript.segments


def test_ctc_edges(ctc_path):
    model = taper.text.load(ctc_path)
    assert model.transcribe_fully(SOUNDS[0][:0]) == taper.text.Transcript("", None, 0, [])
    assert model.transcribe_fully(SOUNDS[0][:16]).duration == 0.001
    with pytest.raises(taper.Error, match="cannot take the option num_beams"):
        model.transcribe(SOUNDS[0], num_beams=2)
