"""`taper serve` as an HTTP server: framing, limits, keys, clients that are slow or gone, and stopping."""

import contextlib
import gzip
import json
import signal

import openai
import pytest

from front_ends import form, raw_post, read_response, serving, speak, tiny_model, wait_until
from oracle import command
from text_models import exported

EMBED = b"POST /v1/embeddings HTTP/1.1\r\n"
CHUNKED = EMBED + b"Transfer-Encoding: chunked\r\n\r\n"
GOOD = raw_post("/v1/embeddings", {"input": "a"})
# It would run for minutes.
ENDLESS = {"prompt": "a", "max_tokens": 16_000, "n": 32, "ignore_eos": True}
RUNNING = 'conversations_running{model="talker"}'


@pytest.fixture(scope="module")
def server():
    with serving(
        tiny_model("talker"), tiny_model("embedder"), "--max-json", "1MB", "--max-queue", 3
    ) as running:
        yield running


def chunks(body, size):
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join(b"%x\r\n%s\r\n" % (len(piece), piece) for piece in pieces) + b"0\r\n\r\n"


REQUESTS = {
    "chunked": (CHUNKED + chunks(b'{"input": "a"}', 3), 200),
    "a byte-order mark": (raw_post("/v1/embeddings", b'\xef\xbb\xbf{"input": "a"}\r\n'), 200),
    "HTTP/1.0": (GOOD.replace(b"HTTP/1.1", b"HTTP/1.0"), 200),
    "at the limit": (raw_post("/v1/embeddings", b'{"input": "a"}'.ljust(10**6)), 200),
    "past the limit": (raw_post("/v1/embeddings", b'{"input": "a"}'.ljust(10**6 + 1)), 413),
    "far past the limit": (raw_post("/v1/embeddings", b" " * 20_000_000), 413),
    "announced only": (EMBED + b"Content-Length: 18446744073709551615\r\n\r\n", 413),
    "chunks past the limit": (CHUNKED + chunks(b" " * 2_000_000, 1000), 413),
    "a huge chunk": (CHUNKED + b"ffffffffff\r\n", 413),
    "an endless chunk header": (CHUNKED + b"1;" + b"x" * 100_000, 431),
    "a bad chunk": (CHUNKED + b"zz\r\n", 400),
    "compressed": (raw_post("/v1/embeddings", gzip.compress(b" " * 10**7), "Content-Encoding: gzip"), 415),
    "a compressed transfer": (EMBED + b"Transfer-Encoding: gzip\r\n\r\n", 400),
    "two lengths": (raw_post("/v1/embeddings", b"{}", "Content-Length: 3"), 400),
    "a length and chunks": (raw_post("/v1/embeddings", b"{}", "Transfer-Encoding: chunked"), 400),
    "a negative length": (EMBED + b"Content-Length: -1\r\n\r\n", 400),
    "an endless header": (EMBED + b"A: " + b"x" * 100_000, 431),
    "endless headers": (EMBED + b"A: b\r\n" * 20_000, 431),
    "an endless path": (b"GET /" + b"x" * 100_000, 431),
    "not HTTP": (b"\x16\x03\x01\x02\x00\x01\x00\x01", 400),
    "no body": (EMBED + b"\r\n", 400),
    "cut JSON": (raw_post("/v1/embeddings", b'{"input": '), 400),
    "a list": (raw_post("/v1/embeddings", b"[]"), 400),
    "deep JSON": (raw_post("/v1/embeddings", b"[" * 500_000), 400),
    "not UTF-8": (raw_post("/v1/embeddings", b'{"input": "\xe9"}'), 400),
    "text after a null byte": (raw_post("/v1/embeddings", b'{"input": "a"}\0x'), 400),
    "a member twice": (raw_post("/v1/embeddings", b'{"input": "a", "input": "b"}'), 400),
    "an unknown model": (raw_post("/v1/embeddings", {"input": "a", "model": "b"}), 404),
    "no model for the route": (raw_post("/v1/rerank", {"query": "a", "documents": ["b"]}), 404),
    "an unknown route": (b"GET /chat/completions HTTP/1.1\r\n\r\n", 404),
    "a wrong method": (b"GET /v1/embeddings HTTP/1.1\r\n\r\n", 405),
    "JSON for a form": (raw_post("/v1/audio/transcriptions", {}), 415),
    "a cut form": (raw_post("/v1/audio/transcriptions", form(a=b"b")[0][:-9], form()[1]), 400),
    "IPv6's loopback as the Host": (GOOD.replace(b"localhost", b"[::1]:8000"), 200),
    "a page's name as the Host": (GOOD.replace(b"localhost", b"localhost.example:8000"), 403),
    "a page's Origin": (raw_post("/v1/embeddings", {"input": "a"}, "Origin: null"), 403),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_requests(server, name):
    request, expected = REQUESTS[name]
    status, body = server.exchange(request)
    assert status == expected, body
    assert status == 200 or set(json.loads(body)["error"]) == {"message", "type", "param", "code"}


def test_a_request_may_come_in_any_pieces(server):
    request = CHUNKED + chunks(b'{"input": "a"}', 5).removesuffix(b"\r\n") + b"Origin: trailer\r\n\r\n"
    expected = server.exchange(GOOD)
    with server.connect() as connection:
        for cut in range(1, len(request)):
            connection.sendall(request[:cut])
            server.exchange(b"GET /health HTTP/1.1\r\n\r\n")  # Meanwhile, the server reads the first piece.
            connection.sendall(request[cut:])
            assert read_response(connection) == expected, cut


def test_requests_may_follow_each_other_without_a_wait(server):
    last = b"HEAD /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    with server.connect(GOOD + raw_post("/v1/embeddings", {}) + last) as connection:
        responses = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [response[:3] for response in responses] == [b"200", b"400", b"200"]
    assert responses[2].endswith(b"\r\n\r\n")


def test_a_client_may_ask_before_it_sends_the_body(server):
    head, _, body = raw_post("/v1/embeddings", {"input": "a"}, "Expect: 100-continue").partition(b"\r\n\r\n")
    with server.connect(head + b"\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert read_response(connection)[0] == 200


@pytest.mark.parametrize("stream", [False, True])
def test_the_work_of_a_client_that_has_gone_is_dropped(server, stream):
    gone = 'requests_total{route="/v1/completions",status="499"}'
    before = server.metrics()
    with server.connect(raw_post("/v1/completions", ENDLESS | {"stream": stream})):
        wait_until(lambda: server.metrics()[RUNNING] > 0)
    wait_until(lambda: server.metrics().get(gone, 0) > before.get(gone, 0))
    assert server.post("/v1/completions", {"prompt": "a"})[0] == 200
    after = server.metrics()
    generated = 'generated_tokens_total{model="talker"}'
    assert after[RUNNING] == 0 and after[generated] - before[generated] < 16_000 * 32 / 2


def test_the_texts_of_a_client_that_has_gone_are_dropped():
    texts = 'encoded_texts_total{model="minilm"}'
    with serving(exported("minilm")) as server:
        with server.connect(raw_post("/v1/embeddings", {"input": ["word " * 250] * 2000})):
            wait_until(lambda: server.metrics()["body_bytes"] > 2_500_000)
        wait_until(lambda: server.metrics()["requests_in_progress"] == 0)
        assert server.exchange(GOOD)[0] == 200
        assert server.metrics()[texts] < 1000


def test_a_full_queue_refuses_and_recovers(server):
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            stack.enter_context(server.connect(GOOD[:-1]))
        wait_until(lambda: server.metrics()["requests_in_progress"] == 3)
        with pytest.raises(openai.RateLimitError) as refusal:
            server.client.embeddings.create(model="embedder", input="a")
        assert refusal.value.response.headers["Retry-After"] == "1"
    wait_until(lambda: server.metrics()["requests_in_progress"] == 0)
    assert server.exchange(GOOD)[0] == 200
    # The server sends its answer before it releases the request's body.
    wait_until(lambda: server.metrics()["body_bytes"] == 0)


def test_too_many_connections():
    with serving(tiny_model("embedder"), "--max-connections", 2) as server:
        with server.connect(), server.connect():
            assert server.exchange(b"")[0] == 503
        wait_until(lambda: server.exchange(GOOD)[0] == 200)


def test_slow_clients_are_dropped():
    with serving(tiny_model("embedder"), "--timeout", 0.5) as server:
        idle, in_head, in_body = server.connect(), server.connect(GOOD[:20]), server.connect(GOOD[:-1])
        with idle, in_head, in_body:
            assert (read_response(in_head)[0], read_response(in_body)[0], idle.recv(1)) == (408, 408, b"")
        # This client reads nothing, so the responses fill the socket's buffers.
        with server.connect(raw_post("/v1/embeddings", {"input": [""] * 2000}) * 8):
            wait_until(lambda: 'requests_total{route="/v1/embeddings",status="499"}' in server.metrics())


def test_sound_has_limits_of_its_own(tmp_path):
    short = speak(tmp_path / "short.wav").read_bytes()
    with serving(
        exported("whisper-tiny"), "--max-audio", len(short) + 200, "--max-audio-seconds", 1
    ) as server:
        status, answer = server.exchange(raw_post("/v1/audio/transcriptions", *form(file=short)))
        assert (status, json.loads(answer)["error"]["param"]) == (400, "file")
        assert server.exchange(raw_post("/v1/audio/transcriptions", *form(file=short * 2)))[0] == 413


@pytest.mark.parametrize("source", ["argument", "file", "environment"])
def test_a_key(tmp_path, source):
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    arguments = {"argument": ["--api-key", "s3cret"], "file": ["--api-key-file", tmp_path / "key"]}
    variable = "s3cret" if source == "environment" else "other"
    with serving(
        tiny_model("embedder"),
        "--name",
        "e",
        *arguments.get(source, []),
        key="s3cret",
        TAPER_API_KEY=variable,
    ) as server:
        assert [model.id for model in server.client.models.list()] == ["e"]
        with server.client_with("other") as stranger, pytest.raises(openai.AuthenticationError):
            stranger.models.list()
        for token, status in {"s3cret": 200, "s3cre": 401, "s3crets3cret": 401, "": 401}.items():
            request = raw_post("/v1/embeddings", {"input": "a"}, f"Authorization: bearer {token}")
            assert server.exchange(request.replace(b"localhost", b"a.example"))[0] == status
        assert server.exchange(b"GET /metrics HTTP/1.1\r\n\r\n")[0] == 401
        assert server.exchange(b"GET /health HTTP/1.1\r\n\r\n")[0] == 200


def test_what_is_refused_at_the_start(server, monkeypatch):
    monkeypatch.delenv("TAPER_API_KEY", raising=False)
    model = tiny_model("embedder")
    # The model is missing, so that even a broken guard would listen on no other address.
    assert "needs a key" in command("serve", "missing.pt2", "--host", "0.0.0.0", status=1).stderr
    for arguments, words in [
        (["--api-key", ""], "not empty"),
        ([model], "two models are named 'embedder'"),
        ([exported("sst2")], "no route"),
        (["--name", "a", "--name", "b"], "once for each"),
        (["--timeout", "nan"], "positive number"),
        ([], "cannot listen on port"),
    ]:
        assert words in command("serve", model, *arguments, "--port", server.port, status=1).stderr


def test_sigterm_lets_requests_finish_and_a_second_cancels_them():
    with serving(tiny_model("talker"), tiny_model("embedder")) as server:
        idle, arriving = server.connect(), server.connect(GOOD[:-1])
        whole = server.connect(raw_post("/v1/completions", ENDLESS | {"n": 16}))
        streamed = server.connect(raw_post("/v1/completions", ENDLESS | {"n": 16, "stream": True}))
        with idle, arriving, whole, streamed:
            wait_until(lambda: (now := server.metrics())["requests_in_progress"] == 3 and now[RUNNING] == 32)
            server.process.send_signal(signal.SIGTERM)
            assert idle.recv(1) == b""
            arriving.sendall(GOOD[-1:])
            assert read_response(arriving)[0] == 200
            server.process.send_signal(signal.SIGINT)
            assert read_response(whole)[0] == 503
            assert b'"code": "shutting_down"' in read_response(streamed)[1]
        server.process.wait(60)
