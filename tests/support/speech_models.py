"""Speech from espeak-ng, tiny random speech models, and transformers' transcripts to compare with."""

import io
import json
import subprocess
import zipfile

import numpy as np
import scipy.signal
import soundfile
import tokenizers
import torch
import transformers as hf

import text_models

RATE = 16000
# The tiny Whisper reads two seconds at a time.
WINDOW_SECONDS = 2


def speak(text, voice="en", rate=RATE):
    command = ["espeak-ng", "-v", voice, "-s", "140", "--stdout", text]
    samples, own_rate = soundfile.read(io.BytesIO(subprocess.check_output(command)))
    return scipy.signal.resample_poly(samples, rate, own_rate).astype(np.float32)


def chirps(seconds, seed=0):
    """Tones and noise that change ten times a second, so that a random model has something to tell apart."""
    rng, count = np.random.default_rng(seed), round(seconds * RATE)
    hertz, loudness = (np.repeat(rng.uniform(0.01, 1, count // 1600 + 1), 1600)[:count] for _ in range(2))
    tones = np.sin(np.cumsum(hertz * 3000) * 2 * np.pi / RATE) + rng.normal(0, 0.05, count)
    return (tones * loudness**2 / 2).astype(np.float32)


def encoded(samples, rate=RATE, kind="WAV", subtype=None):
    """Returns the bytes of a file of sound."""
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def with_manifest(source, path, member, **settings):
    """Copies an archive, with other settings in one member of its manifest. None removes a setting."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            contents = old.read(name)
            if name.endswith("taper/text.json"):
                manifest = json.loads(contents)
                manifest[member] |= settings
                contents = json.dumps(manifest).encode()
            new.writestr(name, contents)
    return path


def save_tiny_whisper(folder):
    """Its tokens lie in Whisper's order: text, the end, the special tokens and then the timestamps."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    specials = (
        "endoftext startoftranscript en de fr translate transcribe startofprev nospeech notimestamps".split()
    )
    ids = {name: len(letters) + index for index, name in enumerate(specials)}
    tokenizer = hf.WhisperTokenizer(vocab={letter: index for index, letter in enumerate(letters)}, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{name}|>" for name in specials[1:]]})
    tokenizer.add_tokens([f"<|{step / 50:.2f}|>" for step in range(50 * WINDOW_SECONDS + 1)])
    assert tokenizer.convert_tokens_to_ids("<|notimestamps|>") == ids["notimestamps"]

    tokens = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), ids["endoftext"])
    tokens |= {
        "decoder_start_token_id": ids["startoftranscript"],
        "begin_suppress_tokens": [ids["endoftext"]],
    }
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    torch.manual_seed(0)
    config = hf.WhisperConfig(
        vocab_size=len(tokenizer),
        d_model=32,
        max_source_positions=50 * WINDOW_SECONDS,
        max_target_positions=40,
        init_std=0.4,
        **{f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()},
        **tokens,
    )
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        max_length=12,
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de", "fr")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        forced_decoder_ids=[[1, None], [2, ids["transcribe"]]],
        suppress_tokens=[ids[name] for name in specials[1:-1]],
        no_timestamps_token_id=ids["notimestamps"],
        prev_sot_token_id=ids["startofprev"],
        max_initial_timestamp_index=10,
        return_timestamps=False,
        **tokens,
    )
    for part in (model, tokenizer, hf.WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS)):
        part.save_pretrained(folder)


def save_tiny_ctc(folder):
    names = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAO'"]
    (folder / "vocab.json").write_text(json.dumps({name: index for index, name in enumerate(names)}))
    torch.manual_seed(0)
    config = hf.Wav2Vec2Config(
        vocab_size=len(names),
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=(8, 8, 8),
        conv_kernel=(10, 8, 8),
        conv_stride=(5, 8, 8),
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
    )
    tokenizer = hf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    for part in (hf.Wav2Vec2ForCTC(config), tokenizer, hf.Wav2Vec2FeatureExtractor()):
        part.save_pretrained(folder)


def tiny(save, folder):
    """Saves a model with one of the two functions above, and returns the path of its export."""
    save(folder)
    text_models.export(folder, folder / "model.pt2")
    return folder / "model.pt2"


class WhisperOracle:
    def __init__(self, name):
        self.model = hf.WhisperForConditionalGeneration.from_pretrained(name)
        self.extractor = hf.WhisperFeatureExtractor.from_pretrained(name)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def __call__(self, samples, timestamps=False, prompt=None, **options):
        """Returns the text, and the start, end and text of each segment that has any text."""
        is_long = len(samples) > self.extractor.n_samples
        padding = {"truncation": False, "padding": "longest"} if is_long else {}
        features = self.extractor(samples, sampling_rate=RATE, return_tensors="pt", **padding).input_features
        if prompt:
            options["prompt_ids"] = self.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
        with torch.no_grad():
            result = self.model.generate(
                features, return_timestamps=timestamps or is_long, return_segments=True, **options
            )

        def text_of(tokens):
            return self.tokenizer.decode(tokens.long(), skip_special_tokens=True).strip(" \t\n\v\f\r")

        def seconds_of(time):
            return round(min(float(time), len(samples) / RATE), 6)

        segments = [
            (seconds_of(segment["start"]), seconds_of(segment["end"]), text_of(segment["tokens"]))
            for segment in result["segments"][0]
        ]
        return text_of(result["sequences"][0]), [segment for segment in segments if segment[2]]


def text_and_segments(transcript):
    """Gives a Transcript the form of WhisperOracle's results."""
    return transcript.text, [(round(s.start, 6), round(s.end, 6), s.text) for s in transcript.segments]
