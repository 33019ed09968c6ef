"""32 clients send mixed requests, good and bad. Each answer must be the library's, in flat memory."""

import base64
import collections
import json
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import taper.text
from front_ends import TINY, form, raw_post, read_response, serving, speak, tiny_model, wait_until
from text_models import exported

pytestmark = pytest.mark.filterwarnings("ignore:texts of over")

CLIENTS = 32
ROUNDS = 10
MAX_JSON = 1_000_000
WORDS = 'the cat sat on a mat and héllo 中文 🙂 "quoted" back\\slash </s> 42'.split()


def sentence(chance, most_words=30):
    return " ".join(chance.choices(WORDS, k=chance.randint(1, most_words)))


def generated_text(body):
    """Returns the text of a response to a chat or a completion, whole or streamed."""
    if body.startswith(b"data: "):
        *events, done = body.removesuffix(b"\n\n").split(b"\n\n")
        assert done == b"data: [DONE]"
        return "".join(generated_text(event.removeprefix(b"data: ")) for event in events)
    (choice,) = json.loads(body)["choices"]
    return (
        choice["text"] if "text" in choice else choice.get("message", choice.get("delta")).get("content", "")
    )


def vectors(body):
    rows = [item["embedding"] for item in json.loads(body)["data"]]
    return np.array([np.frombuffer(base64.b64decode(r), "f") if isinstance(r, str) else r for r in rows])


def logits(body):
    return [each["logit"] for each in sorted(json.loads(body)["results"], key=lambda each: each["index"])]


class Cases:
    """Each method draws a request. It also returns a status, a reader of the body and the right result."""

    def __init__(self, speech):
        self.talker, self.embedder, self.ranker = (taper.text.load(tiny_model(name)) for name in TINY)
        self.speech = speech.read_bytes()
        self.transcript = taper.text.load(exported("whisper-tiny")).transcribe(speech)

    def generation(self, chance):
        sent = {"max_tokens": chance.randint(1, 24), "stream": chance.random() < 0.5}
        options = {"max_new_tokens": sent["max_tokens"]}
        if chance.random() < 0.5:
            drawing = {"temperature": 0.8, "seed": chance.randrange(1000)}
            sent, options = sent | drawing, options | drawing | {"do_sample": True}
        if chance.random() < 0.4:
            sent["prompt"] = sentence(chance)
            expected = self.talker.generate(sent["prompt"], **options)
            return raw_post("/v1/completions", sent), 200, generated_text, expected
        roles = chance.choice([["user"], ["system", "user"], ["user", "assistant", "user"]])
        sent["messages"] = [{"role": role, "content": sentence(chance, 12)} for role in roles]
        expected = self.talker.chat(sent["messages"], **options)
        return raw_post("/v1/chat/completions", sent), 200, generated_text, expected

    def embedding(self, chance):
        texts = [sentence(chance, 40) for _ in range(chance.randint(1, 6))]
        sent = {"input": texts, "encoding_format": chance.choice(["float", "base64"])}
        expected = pytest.approx(self.embedder.embed(texts).numpy(), abs=1e-5)
        return raw_post("/v1/embeddings", sent), 200, vectors, expected

    def reranking(self, chance):
        query, documents = sentence(chance, 5), [sentence(chance) for _ in range(chance.randint(1, 6))]
        expected = pytest.approx(self.ranker.rerank(query, documents).tolist(), abs=1e-4)
        return raw_post("/v1/rerank", {"query": query, "documents": documents}), 200, logits, expected

    def transcription(self, chance):
        request = raw_post("/v1/audio/transcriptions", *form(file=self.speech))
        return request, 200, lambda body: json.loads(body)["text"], self.transcript

    def malformed(self, chance):
        good = json.dumps({"messages": [{"role": "user", "content": sentence(chance)}]}).encode()
        request = chance.choice(
            [
                raw_post("/v1/chat/completions", good[: chance.randrange(len(good))]),
                raw_post("/v1/embeddings", good),
                raw_post("/v1/completions", {"prompt": [10**6]}),
                raw_post("/v1/completions", {"prompt": "a", "max_tokens": 10**9}),
                raw_post("/v1/embeddings", {"input": "a", "prompt_name": "unknown"}),
                raw_post("/v1/audio/transcriptions", *form(file=chance.randbytes(500))),
                b"\0" + chance.randbytes(100),
            ]
        )
        return request, 400, lambda body: json.loads(body)["error"]["type"], "invalid_request_error"

    def oversized(self, chance):
        return (
            chance.choice(TOO_LARGE),
            413,
            lambda body: json.loads(body)["error"]["code"],
            "request_too_large",
        )

    def abandoned(self, chance):
        """The client leaves within its request, right after it, or once the answer has begun."""
        endless = {"prompt": sentence(chance), "max_tokens": 16_000, "ignore_eos": True}
        whole = raw_post("/v1/completions", endless)
        many = raw_post("/v1/embeddings", {"input": [sentence(chance)] * 20})
        streamed = raw_post("/v1/completions", endless | {"stream": True})
        request = chance.choice([whole[: chance.randrange(1, len(whole))], whole, many, streamed])
        return request, None, None, request is streamed


TOO_LARGE = [
    raw_post("/v1/embeddings", b" " * (MAX_JSON + 1)),
    b"POST /v1/rerank HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    + b"1000\r\n%s\r\n" % (b" " * 4096) * 300,
]
# Of each 1,000 requests.
SHARES = {
    "generation": 396,
    "embedding": 250,
    "reranking": 150,
    "transcription": 4,
    "malformed": 100,
    "oversized": 30,
    "abandoned": 70,
}


def run_client(server, cases):
    """Sends the cases in turn. It keeps its connection for as long as the server does."""
    connection = None
    for request, status, read, expected in cases:
        connection = connection or server.connect()
        connection.sendall(request)
        if status:
            actual_status, body = read_response(connection)
            assert actual_status == status, (request[:300], body)
            assert read(body) == expected, request[:1000]
        elif expected:
            assert connection.recv(12) == b"HTTP/1.1 200"
        if not status or (status != 200 and not request.startswith(b"POST /v1/c")):
            connection.close()
            connection = None
    if connection:
        connection.close()


@pytest.mark.parametrize("count", [1000, pytest.param(10_000, marks=pytest.mark.repeat)])
def test_soak(tmp_path, count):
    chance, cases = random.Random(count), Cases(speak(tmp_path / "speech.wav"))
    kinds = [kind for kind, share in SHARES.items() for _ in range(share * count // 1000)]
    chance.shuffle(kinds)
    # Each kind's first use allocates what later ones reuse, so the first round has them all.
    kinds = [*SHARES, *kinds]
    resident = []
    with (
        serving(*map(tiny_model, TINY), exported("whisper-tiny"), "--max-json", MAX_JSON) as server,
        ThreadPoolExecutor(CLIENTS) as pool,
    ):
        for part in np.array_split(kinds, ROUNDS):
            drawn = [getattr(cases, kind)(chance) for kind in part]
            list(pool.map(run_client, [server] * CLIENTS, [drawn[i::CLIENTS] for i in range(CLIENTS)]))
            wait_until(lambda: server.metrics()["connections"] == 1)
            resident.append(server.resident_bytes() / 1e6)
        metrics = server.metrics()
    statuses = collections.Counter()
    for name, value in metrics.items():
        if name.startswith('requests_total{route="/v1') or name.startswith('requests_total{route="other'):
            statuses[name[-5:-2]] += int(value)
    print(f"statuses {dict(statuses)}, resident MB after each round {[round(mb) for mb in resident]}")
    assert statuses.total() == len(kinds) and set(statuses) == {"200", "400", "413", "499"}
    assert metrics["requests_in_progress"] == metrics["body_bytes"] == 0
    assert metrics['conversations_running{model="talker"}'] == 0
    # Caches fill during the first half. A leak would go on in the second.
    assert min(resident[-3:]) < 1.03 * max(resident[: ROUNDS // 2]), resident
