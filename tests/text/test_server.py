"""`taper serve` through the `openai` package: it answers as the library does, and refuses as OpenAI does."""

import json
import math
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import taper.text
from front_ends import SPOKEN, TINY, form, raw_post, serving, speak, tiny_model, wait_until
from text_models import exported

pytestmark = pytest.mark.filterwarnings("ignore:texts of over")

HELLO = [{"role": "user", "content": 'Héllo, "world"\n🙂'}]
TEXTS = ["A cat sits on the mat.", "", "中文 \x00 \\ 🙂", "word " * 200]


@pytest.fixture(scope="module")
def server():
    with serving(*map(tiny_model, TINY), exported("whisper-tiny")) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    return server.client


@pytest.fixture(scope="module")
def talker():
    return taper.text.load(tiny_model("talker"))


@pytest.fixture(scope="module")
def speech(tmp_path_factory):
    return speak(tmp_path_factory.mktemp("speech") / "speech.wav")


def test_models_and_health(server, client):
    listed = {model.id: model for model in client.models.list()}
    assert list(listed) == [*TINY, "whisper-tiny"]
    assert (listed["embedder"].task, listed["embedder"].max_model_len) == ("embedding", 128)
    assert client.models.retrieve("openai/whisper-tiny").id == "whisper-tiny"
    with pytest.raises(openai.NotFoundError, match="The server has: talker, embedder"):
        client.models.retrieve("gpt-4")
    assert server.exchange(b"GET /health?x=1 HTTP/1.1\r\n\r\n") == (200, b'{"status": "ok"}')


@pytest.mark.parametrize(
    ("sent", "options"),
    [
        ({}, {}),
        ({"temperature": 0, "user": "u", "tools": [], "logprobs": False, "stop": None}, {}),
        ({"temperature": 0.7, "seed": 3}, {"do_sample": True, "temperature": 0.7, "seed": 3}),
        ({"top_p": 0.5, "seed": 4}, {"do_sample": True, "top_p": 0.5, "seed": 4}),
        ({"extra_body": {"top_k": -1}, "seed": 5}, {"do_sample": True, "top_k": 0, "seed": 5}),
        ({"extra_body": {"repetition_penalty": 1.5}}, {"repetition_penalty": 1.5}),
        ({"extra_body": {"num_beams": 2}}, {"num_beams": 2}),
        (
            {"frequency_penalty": 1.5, "presence_penalty": 1},
            {"frequency_penalty": 1.5, "presence_penalty": 1},
        ),
        ({"logit_bias": {"70": 100}}, {"logit_bias": {70: 100}}),
    ],
)
def test_chat_whole_and_streamed(client, talker, sent, options):
    expected = talker.chat(HELLO, max_new_tokens=12, **options)
    request = {"model": "talker", "messages": HELLO, "max_completion_tokens": 12, **sent}
    whole = client.chat.completions.create(**request)
    assert (whole.choices[0].message.role, whole.choices[0].message.content) == ("assistant", expected)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [chunk.choices[0].finish_reason for chunk in chunks[-2:]] == [None, whole.choices[0].finish_reason]
    assert (last.choices, last.usage.total_tokens) == ([], whole.usage.total_tokens)
    assert whole.usage.prompt_tokens == len(talker.tokenizer.encode(talker.apply_chat_template(HELLO)))
    assert whole.id != last.id == chunks[0].id


def test_the_forms_of_messages(client, talker):
    first = client.chat.completions.create(model="talker", messages=HELLO, max_tokens=3).choices[0].message
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    sent = [{"role": "developer", "content": "Be brief."}, *HELLO, first.model_dump()]
    plain = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "content": first.content},
    ]
    answer = client.chat.completions.create(
        model="talker", messages=[*sent, {"role": "user", "content": parts}], max_tokens=8
    )
    plain.append({"role": "user", "content": "one\ntwo"})
    assert answer.choices[0].message.content == talker.chat(plain, max_new_tokens=8)
    assert answer.usage.prompt_tokens == len(talker.tokenizer.encode(talker.apply_chat_template(plain)))


def test_completions(client, talker):
    prompts = ["Once upon a time", "the end"]
    options = {"max_new_tokens": 16, "do_sample": True, "temperature": 1.0}
    expected = [talker.generate(prompt, seed=seed, **options) for prompt in prompts for seed in (7, 8)]
    request = {"model": "talker", "temperature": 1, "seed": 7, "n": 2}
    tokens = [talker.tokenizer.encode(prompt) for prompt in prompts]
    for form_of_prompts in (prompts, tokens):
        answer = client.completions.create(prompt=form_of_prompts, **request)
        assert [(choice.index, choice.text) for choice in answer.choices] == list(enumerate(expected))
        assert answer.usage.prompt_tokens == sum(map(len, tokens))
    streamed = [""] * 2
    for chunk in client.completions.create(prompt=tokens[0], stream=True, echo=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == [prompts[0] + text for text in expected[:2]]


def test_why_a_text_ends(client, talker):
    request = {"model": "talker", "prompt": "x", "max_tokens": 5}
    request["logit_bias"] = {talker.tokenizer.encode("a")[0]: 100}
    answer = client.completions.create(**request)
    assert (answer.choices[0].text, answer.choices[0].finish_reason) == ("aaaaa", "length")
    assert answer.usage.completion_tokens == 5
    choice = client.completions.create(**request, stop="aaa").choices[0]
    assert (choice.text, choice.finish_reason) == ("", "stop")


def test_embeddings(client):
    expected = taper.text.load(tiny_model("embedder")).embed(TEXTS).numpy()
    as_base64 = client.embeddings.create(model="embedder", input=TEXTS, dimensions=expected.shape[1])
    as_floats = client.embeddings.create(model="embedder", input=TEXTS, encoding_format="float")
    vectors = np.float32([item.embedding for item in as_floats.data])
    np.testing.assert_array_equal(vectors, np.float32([item.embedding for item in as_base64.data]))
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    assert [hasattr(item, "truncated_tokens") for item in as_floats.data] == [False, False, False, True]
    assert as_floats.usage.truncated_tokens == as_floats.data[3].truncated_tokens > 0


def test_a_large_request_takes_several_calls_and_keeps_its_order(server):
    texts = [f"{i} " * 40 for i in range(600)]
    before = server.metrics()['model_calls_total{model="embedder"}']
    answer = server.client.embeddings.create(model="embedder", input=texts)
    assert server.metrics()['model_calls_total{model="embedder"}'] > before + 1
    expected = taper.text.load(tiny_model("embedder")).embed(texts[::50]).numpy()
    np.testing.assert_allclose([item.embedding for item in answer.data[::50]], expected, atol=1e-5)


def test_rerank(server):
    logits = taper.text.load(tiny_model("ranker")).rerank("cat", TEXTS).tolist()
    documents = [{"text": TEXTS[0]}, *TEXTS[1:]]
    request = {"query": "cat", "documents": documents, "top_n": 3, "return_documents": True}
    status, answer = server.post("/v1/rerank", request)
    best = sorted(range(4), key=lambda i: -logits[i])[:3]
    assert status == 200
    assert [(each["index"], each["document"]["text"]) for each in answer["results"]] == [
        (i, TEXTS[i]) for i in best
    ]
    scores = [each["relevance_score"] for each in answer["results"]]
    assert scores == pytest.approx([1 / (1 + math.exp(-logits[i])) for i in best], abs=1e-5)


def test_concurrent_requests_share_calls_and_fail_alone(server):
    ranker = taper.text.load(tiny_model("ranker"))
    requests = [{"query": f"query {i}", "documents": [f"{i} {j} " * 30 for j in range(8)]} for i in range(32)]
    before = server.metrics()['model_calls_total{model="ranker"}']
    # All are sent before any answer is read.
    connections = [server.connect() for _ in requests]
    for connection, request in zip(connections, requests):
        connection.sendall(raw_post("/v1/rerank", request, "Connection: close"))
    for connection, request in zip(connections, requests):
        with connection, connection.makefile("rb") as reader:
            results = json.loads(reader.read().partition(b"\r\n\r\n")[2])["results"]
        logits = [each["logit"] for each in sorted(results, key=lambda each: each["index"])]
        assert logits == pytest.approx(
            ranker.rerank(request["query"], request["documents"]).tolist(), abs=1e-4
        )
    assert server.metrics()['model_calls_total{model="ranker"}'] - before < len(requests)

    mixed = [{"input": "text", "prompt_name": "unknown" if i % 2 else None} for i in range(16)]
    with ThreadPoolExecutor(16) as pool:
        assert [status for status, _ in pool.map(server.post, ["/v1/embeddings"] * 16, mixed)] == [
            200,
            400,
        ] * 8


def test_transcriptions(client, speech):
    request = {"model": "whisper-tiny", "file": speech}
    assert client.audio.transcriptions.create(**request).text == SPOKEN
    verbose = client.audio.transcriptions.create(
        **request, response_format="verbose_json", timestamp_granularities=["segment"]
    )
    assert (verbose.language, [segment.text for segment in verbose.segments]) == ("en", [SPOKEN])
    assert 0 <= verbose.segments[0].start < verbose.segments[0].end <= verbose.duration + 0.5
    subtitles = client.audio.translations.create(**request, response_format="vtt")
    assert re.fullmatch(r"WEBVTT\n\n00:00:00\.\d{3} --> 00:00:0\d\.\d{3}\n.*how are you.*\n\n", subtitles)
    events = client.audio.transcriptions.create(**request, language="en", stream=True)
    assert [(event.type, getattr(event, "text", None)) for event in events] == [
        ("transcript.text.delta", None),
        ("transcript.text.done", SPOKEN),
    ]


CHAT, TEXT, EMBED, RANK = "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank"
GOOD = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    TEXT: {"prompt": "a"},
    EMBED: {"input": "a"},
    RANK: {"query": "a", "documents": ["b"]},
}


@pytest.mark.parametrize(
    ("path", "name", "value", "words"),
    [
        (CHAT, "messages", None, "needs 'messages'"),
        (CHAT, "messages", [], "must not be empty"),
        (CHAT, "messages", ["hello"], "must be an object"),
        (CHAT, "messages", [{"role": "user"}], "has no 'content'"),
        (CHAT, "messages", [{"role": "king", "content": ""}], "not 'king'"),
        (CHAT, "messages", [{"role": "user", "content": [{"type": "image_url"}]}], "'image_url'"),
        (CHAT, "messages", [{"role": "user", "content": "\udc00"}], "surrogate"),
        (CHAT, "model", "embedder", "a model for embedding"),
        (CHAT, "tools", [{"type": "function"}], "not supported"),
        (CHAT, "response_format", {"type": "json_object"}, "not supported"),
        (CHAT, "logprobs", True, "not supported"),
        (CHAT, "temprature", 1, "'temprature' is not supported"),
        (CHAT, "temperature", 2.5, "from 0.0 to 2.0"),
        (CHAT, "temperature", "NaN", "from 0.0 to 2.0"),
        (CHAT, "max_tokens", 0, "at least 1"),
        (CHAT, "max_tokens", "5", "integer"),
        (CHAT, "n", 129, "at most 128"),
        (CHAT, "stream", 1, "true or false"),
        (CHAT, "stop", ["a"] * 33, "at most 32"),
        (CHAT, "logit_bias", {"a": 1}, "token ids"),
        (TEXT, "prompt", [-1], "not a token id"),
        (TEXT, "prompt", ["a"] * 129, "at most 128"),
        (TEXT, "logit_bias", dict.fromkeys(range(1025), 1), "at most 1024"),
        (TEXT, "suffix", "end", "not supported"),
        (TEXT, "best_of", 2, "not supported"),
        (TEXT, "logprobs", 0, "not supported"),
        (EMBED, "input", [], "empty"),
        (EMBED, "input", [[1, 2]], "not token ids"),
        (EMBED, "input", ["a"] * 2049, "at most 2048"),
        (EMBED, "dimensions", 8, "vectors have 64"),
        (EMBED, "encoding_format", "int8", "float or base64"),
        (RANK, "documents", [{"title": "a"}], "has no 'text'"),
        (RANK, "query", "a" * 70_000, "longer than"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_a_bad_parameter_is_refused_by_name(server, path, name, value, words):
    status, answer = server.post(path, GOOD[path] | {name: value})
    assert (status, answer["error"]["type"], answer["error"]["param"]) == (400, "invalid_request_error", name)
    assert words in answer["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_what_the_library_refuses(client, stream):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="talker", prompt="a", max_tokens=20_000, stream=stream)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="300000"):
        client.completions.create(model="talker", prompt=[300_000], stream=stream)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"file": None}, "needs 'file'"),
        ({"file": b"not sound"}, '"param": "file"'),
        ({"language": b"klingon"}, "klingon"),
        ({"response_format": b"xml"}, "'xml'"),
        ({"timestamp_granularities[]": b"word"}, "'timestamp_granularities' is not supported"),
        ({"chunking_strategy": b"auto"}, "'chunking_strategy' is not supported"),
        ({"temperature": b"hot"}, "from 0 to 1"),
    ],
)
def test_a_bad_form_is_refused(server, speech, fields, words):
    fields = {name: value for name, value in ({"file": speech.read_bytes()} | fields).items() if value}
    status, answer = server.exchange(raw_post("/v1/audio/transcriptions", *form(**fields)))
    assert status == 400
    assert words in answer.decode()


def test_metrics_count_requests():
    """A request is counted after its answer is sent, but before its connection closes."""

    def settled_metrics():
        wait_until(lambda: server.metrics()["connections"] == 1)
        return server.metrics()

    with serving(tiny_model("embedder")) as server:
        before = settled_metrics()
        server.post(EMBED, {"input": ["a", "b"]})
        server.post(EMBED, {})
        server.post("/unknown", {})
        grown = {name: value - before.get(name, 0) for name, value in settled_metrics().items()}
    for name, count in {
        'requests_total{route="/v1/embeddings",status="400"}': 1,
        'requests_total{route="other",status="404"}': 1,
        'encoded_texts_total{model="embedder"}': 2,
        'prompt_tokens_total{model="embedder"}': 6,
    }.items():
        assert grown[name] == count, name
