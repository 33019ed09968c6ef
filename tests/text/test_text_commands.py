"""`taper generate`, `chat`, `embed`, `rerank`, `classify` and `transcribe` give the library's answers."""

import json
import os
import pty
import re
import signal
import subprocess

import numpy as np
import pytest

import taper.text
from front_ends import SPOKEN, speak, tiny_model
from oracle import COMMAND, command, report
from text_models import exported

LINES = ["A cat sits on the mat.", "", "Crème brûlée 中文", "-5 degrees"]


def piped(text, *arguments, status=0):
    """Returns what the command prints, with no translation of line breaks, and its messages."""
    data = text if isinstance(text, bytes) else text.encode()
    done = subprocess.run([COMMAND, *map(str, arguments)], input=data, capture_output=True, timeout=300)
    assert done.returncode == status, done.stderr
    return done.stdout.decode(), done.stderr.decode()


def json_lines(output):
    return [json.loads(line) for line in output.removesuffix("\n").split("\n")]


def printable(text):
    return re.sub("[\0-\x08\x0b-\x1f\x7f-\x9f]", "?", text.replace("\r", ""))


@pytest.fixture(scope="module")
def talker():
    return taper.text.load(tiny_model("talker"))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("", {}),
        ("--greedy --no-optimize --mmap --threads 1 --prompt-lookup 3", {}),
        ("--temperature 0.7 --seed 1", {"do_sample": True, "temperature": 0.7, "seed": 1}),
        ("--top-k 5 --top-p 0.9 --seed 2", {"do_sample": True, "top_k": 5, "top_p": 0.9, "seed": 2}),
        (
            "--do-sample --seed 3 --stop e --stop t",
            {"do_sample": True, "seed": 3, "stop_strings": ["e", "t"]},
        ),
        ("--num-beams 2 --repetition-penalty 1.3", {"num_beams": 2, "repetition_penalty": 1.3}),
    ],
)
def test_generate(talker, flags, options):
    prompts = ["Once upon a time", "two\nlines"]
    expected = [talker.generate(prompt, max_new_tokens=20, **options) for prompt in prompts]
    arguments = ["generate", tiny_model("talker"), "-n", 20, *flags.split()]
    assert [each["text"] for each in json_lines(piped("", *arguments, *prompts, "--json")[0])] == expected
    assert piped("\ufefftwo\r\nlines\r\n", *arguments)[0] == printable(expected[1]) + "\n"


def test_a_model_cannot_steer_the_terminal(talker):
    """A random model of bytes writes every kind of control character."""
    prompts = list("abcdefghijklmnop")
    options = {"max_new_tokens": 300, "do_sample": True, "top_k": 0, "seed": 0}
    expected = [talker.generate(prompt, **options) for prompt in prompts]
    assert re.search("[\0-\x08\x0e-\x1f]", "".join(expected))
    arguments = ["generate", tiny_model("talker"), *prompts, "-n", 300, "--top-k", 0, "--seed", 0]
    assert piped("", *arguments)[0] == "".join(printable(text) + "\n" for text in expected)

    passage = "a\x1b[2Jb\x9b2Jc\x7f"
    assert command("rerank", tiny_model("ranker"), "q", passage).stdout.endswith("  a?[2Jb?2Jc?\n")
    output = command("rerank", tiny_model("ranker"), "q", passage, "--json").stdout
    assert output == printable(output) and json.loads(output)["results"][0]["text"] == passage


def test_chat_keeps_its_history(talker):
    def answer(*turns):
        roles = ["system", "user", "assistant", "user"]
        return talker.chat([{"role": r, "content": c} for r, c in zip(roles, turns)], max_new_tokens=8)

    first = answer("Be brief.", "one")
    expected = [first, answer("Be brief.", "one", first, "two"), answer("Be brief.", "three")]
    arguments = ["chat", tiny_model("talker"), "--system", "Be brief.", "-n", 8]
    output, messages = piped("\ufeffone\r\n\r\ntwo\r\n/clear\r\nthree\r\n/exit\r\nfour", *arguments, "--json")
    answers = json_lines(output)
    assert ([each["text"] for each in answers], messages) == (expected, "")
    assert answers[1]["prompt_tokens"] > answers[0]["prompt_tokens"] + 8
    assert piped("", *arguments, "one", "two")[0] == "".join(printable(text) + "\n" for text in expected[:2])


def test_a_chat_that_fills_the_context():
    arguments = ["chat", tiny_model("talker"), "--max-length", 64, "-n", 8]
    assert "--slide-context" in piped("hello\n" * 5, *arguments, status=1)[1]
    assert len(json_lines(piped("hello\n" * 5, *arguments, "--slide-context", "--json")[0])) == 5


def read_until(pipe, end):
    text = b""
    while not text.endswith(end):
        text += pipe.read(1) or pytest.fail(f"the pipe was closed after {text}")


def test_ctrl_c_stops_an_answer_and_not_the_chat():
    keyboard, terminal = pty.openpty()
    arguments = [
        COMMAND,
        "chat",
        exported("smollm2"),
        "--greedy",
        "-n",
        "2000",
        "--repetition-penalty",
        "0.1",
    ]
    with subprocess.Popen(arguments, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        try:
            read_until(chat.stderr, b"\n> ")
            for _ in range(2):
                os.write(keyboard, b"Go on.\n")
                output = os.read(chat.stdout.fileno(), 10_000)
                chat.send_signal(signal.SIGINT)
                read_until(chat.stderr, b"\n> ")
                output += os.read(chat.stdout.fileno(), 10_000)
                assert output.endswith(b"\n") and len(output) < 1000
            os.write(keyboard, b"\x04")
            assert chat.wait(60) == 0
        finally:
            chat.kill()
            os.close(keyboard)
            os.close(terminal)


def test_embed(scratch):
    model = tiny_model("embedder")
    expected = taper.text.load(model).embed(LINES).numpy()
    for text in ("\n".join(LINES), "\ufeff" + "\r\n".join(LINES) + "\r\n \r\n\r\n", "\r".join(LINES) + "\r"):
        output, messages = piped(text, "embed", model)
        assert messages == ""
        np.testing.assert_array_equal(np.float32(json_lines(output)), expected)
    np.testing.assert_array_equal(
        np.float32(json_lines(command("embed", model, "--", *LINES).stdout)), expected
    )
    with open("texts.txt", "w") as file:
        file.write("\n".join(LINES * 600))
    assert report("embed", model, "--file", "texts.txt", "-o", "vectors.npy")["shape"] == [2400, 64]
    np.testing.assert_allclose(np.load("vectors.npy"), np.tile(expected, (600, 1)), atol=1e-5)


def test_embed_says_when_texts_were_cut():
    done = command("embed", tiny_model("embedder"), "a", "b" * 20, "--max-length", 10, "--json")
    answer = json.loads(done.stdout)
    assert (answer["tokens"], answer["truncated_tokens"], len(answer["embeddings"])) == ([3, 10], [0, 12], 2)
    assert "1 of 2 texts had over 10 tokens" in done.stderr and "text 2" in done.stderr


def test_rerank():
    logits = taper.text.load(tiny_model("ranker")).rerank("cat", LINES).tolist()
    best = sorted(range(4), key=lambda i: -logits[i])
    results = json.loads(piped("\n".join(LINES), "rerank", tiny_model("ranker"), "cat", "--json")[0])[
        "results"
    ]
    assert [(each["index"], each["logit"]) for each in results] == [
        (i, pytest.approx(logits[i])) for i in best
    ]
    output = piped("\n".join(LINES), "rerank", tiny_model("ranker"), "cat", "--top", 1)[0]
    assert output == f"{logits[best[0]]:8.4f}  {LINES[best[0]]}\n"


def test_arguments_stay_whole():
    texts = ["[a,b]", "[CLS] a [SEP]", "++", "{}", "%%", "run", "-5", "a=b", ""]
    results = report("rerank", tiny_model("ranker"), "[q]", *texts)["results"]
    assert [each["text"] for each in sorted(results, key=lambda each: each["index"])] == texts
    logits = taper.text.load(tiny_model("ranker")).rerank("[q]", texts).tolist()
    assert [each["logit"] for each in results] == pytest.approx(sorted(logits, reverse=True))


def test_classify():
    texts = ["A wonderful film.", "A dull film."]
    assert re.fullmatch(r"POSITIVE \S+\nNEGATIVE \S+\n", command("classify", exported("sst2"), *texts).stdout)
    results = report("classify", exported("sst2"), *texts, "--top", 0)["results"]
    for labels, expected in zip(results, taper.text.load(exported("sst2")).classify(texts), strict=True):
        assert labels[0] == pytest.approx(expected) and len(labels) == 2


def test_transcribe(scratch):
    model, sound = exported("whisper-tiny"), speak("speech.wav")
    with open(sound, "rb") as file:
        assert piped(file.read(), "transcribe", model, "-", "--language", "en")[0] == SPOKEN + "\n"
    answer = report("transcribe", model, sound, "--timestamps")
    (segment,) = answer["segments"]
    assert (answer["text"], answer["language"], segment["text"]) == (SPOKEN, "en", SPOKEN)
    command("transcribe", model, sound, "-o", "speech.srt", "--language", "en")
    times = " --> ".join(f"00:00:{segment[key]:06.3f}".replace(".", ",") for key in ("start", "end"))
    with open("speech.srt") as file:
        assert file.read() == f"1\n{times}\n{SPOKEN}\n\n"


@pytest.mark.parametrize(
    ("model", "line", "data", "status", "words"),
    [
        ("talker", "embed", b"", 1, "a model for text-generation cannot embed"),
        ("embedder", "chat", b"", 1, "a model for embedding cannot generate"),
        ("embedder", "embed", b"", 1, "standard input has no text"),
        ("embedder", "embed", b"a\n\xe9\n", 1, "line 2 is not text in UTF-8"),
        ("embedder", "embed", "a\n".encode("utf-16-le"), 1, "line 1 has a null byte"),
        ("embedder", "embed --file missing.txt", b"", 1, "missing.txt: No such file"),
        ("embedder", "embed --file .", b"", 1, ".: Is a directory"),
        ("embedder", "embed a --file b", b"", 2, "excludes"),
        ("embedder", "embed a -o vectors.xyz", b"", 1, "vectors.xyz"),
        ("embedder", "embed a --prompt-name unknown", b"", 1, "unknown"),
        ("talker", "generate", b"\n", 1, "standard input has no text"),
        ("talker", "generate a --greedy --temperature 1", b"", 2, "excludes"),
        ("talker", "generate a --temperature nan", b"", 1, "temperature"),
        ("talker", "generate a -n 99999", b"", 1, "16384"),
        ("talker", "transcribe a.wav b.wav --format srt", b"", 1, "one file"),
        ("talker", "transcribe a.wav -o a.wav", b"", 1, "a.wav"),
    ],
)
def test_refusals(scratch, model, line, data, status, words):
    name, *arguments = line.split()
    output, messages = piped(data, name, tiny_model(model), *arguments, status=status)
    assert output == "" and words in messages


def test_a_program_without_a_tokenizer_is_refused(pytestconfig):
    digits = pytestconfig.rootpath / "examples/digits/digits.pt2"
    assert "python -m taper.export" in command("generate", digits, "a", status=1).stderr


@pytest.mark.unsanitized
def test_the_command_needs_only_the_base_system():
    libraries = re.findall(r"(?m)^\s*lib([\w+]+)\.so", subprocess.check_output(["ldd", COMMAND], text=True))
    assert {name for name in libraries if not name.startswith("taper")} <= {"c", "m", "z", "gcc_s", "stdc++"}
    assert "text" in report("config")["optional_parts"]
