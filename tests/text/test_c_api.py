"""The text library's C API, called from C, gives what the Python module gives."""

import re
import subprocess
from pathlib import Path

import pytest
from check_layers import ROOT

import taper.text
from front_ends import SPOKEN, TINY, speak, tiny_model
from oracle import LIBRARY
from text_models import exported

PROGRAM = Path(__file__).with_name("c_program.c")
TEXTS = ["A wonderful film.", "A dull film, and far too long."]


def test_the_program_calls_every_function():
    declared = set(re.findall(r"(?m)^\w.* (taper_\w+)\(", (ROOT / "include/taper/text/c_api.h").read_text()))
    assert len(declared) > 20 and declared <= set(re.findall(r"taper_\w+", PROGRAM.read_text()))


@pytest.mark.unsanitized
@pytest.mark.filterwarnings("ignore:texts of over")
def test_results_from_c(scratch):
    talker = taper.text.load(tiny_model("talker"))
    Path("tokenizer.json").write_text(talker.program.extra_files["tokenizer.json"])
    flags = [
        "-std=c99",
        "-pedantic",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{ROOT}/include",
        f"-L{LIBRARY.parent}",
    ]
    libraries = ["-ltaper_text", "-ltaper", f"-Wl,-rpath,{LIBRARY.parent}"]
    subprocess.run(["cc", *flags, PROGRAM, *libraries, "-o", "program"], check=True)
    models = [*map(tiny_model, TINY), exported("sst2"), exported("whisper-tiny")]
    output = subprocess.check_output(
        ["./program", *models, speak("a.wav"), "tokenizer.json"], text=True, timeout=300
    )

    first, second = talker.generate(TEXTS, max_new_tokens=10)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    chat = talker.chat(messages, max_new_tokens=10, do_sample=True, seed=0, temperature=0.8, top_k=0)
    texts = {"first": first, "second": second, "chat": chat, "streamed": chat, "transcript": SPOKEN}
    expected = {name: list(text.encode()) for name, text in texts.items()} | {
        "ids": talker.tokenizer.encode(TEXTS[0]),
        "vectors": taper.text.load(tiny_model("embedder"), max_length=20).embed(TEXTS).flatten().tolist(),
        "logits": taper.text.load(tiny_model("ranker")).rerank("film", TEXTS).tolist(),
        "scores": [each["score"] for each in taper.text.load(exported("sst2")).classify(TEXTS)],
    }
    lines = [line.split() for line in output.splitlines()]
    assert {name for name, *_ in lines} == set(expected)
    for name, *values in lines:
        assert list(map(float, values)) == pytest.approx(expected[name], abs=1e-6), name
