"""The throughput of `taper serve` and of the commands, beside that of the library that they call.

    serving.py EMBEDDER GENERATOR [--seconds S]

Both files come from `python -m taper.export`. Each front end's results are first compared with the library's.
The server's clients run on the same machine, so they take some of its time.
"""

import argparse
import base64
import http.client
import json
import pydoc_data.topics
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import taper.text

COMMAND = Path(taper.__file__).parent / "bin" / "taper"
NEW_TOKENS = 64


def paragraphs(count: int) -> list[str]:
    """Python's reference, as it comes with the interpreter."""
    parts = (part for topic in pydoc_data.topics.topics.values() for part in topic.split("\n\n"))
    return [text for part in dict.fromkeys(parts) if len(text := " ".join(part.split())) > 80][:count]


@contextmanager
def server(*models: str) -> Iterator[int]:
    """Yields the port. Every timed prompt is new to the server, as it is to the command."""
    command = [str(COMMAND), "serve", *models, "--port", "0", "--json", "--no-shared-prefixes"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout
        try:
            yield int(json.loads(process.stdout.readline())["url"].rpartition(":")[2])
        finally:
            process.terminate()


def post_all(port: int, path: str, bodies: Sequence[object], clients: int) -> list[bytes]:
    """Each client sends its share of the bodies over one connection."""
    answers = [b""] * len(bodies)

    def client(first: int) -> None:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        for i in range(first, len(bodies), clients):
            connection.request("POST", path, json.dumps(bodies[i]).encode())
            answers[i] = connection.getresponse().read()
        connection.close()

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, range(clients)))
    return answers


def served_vectors(port: int, texts: list[str], each: int, clients: int) -> Any:
    bodies = [{"input": texts[i : i + each], "encoding_format": "base64"} for i in range(0, len(texts), each)]
    answers = post_all(port, "/v1/embeddings", bodies, clients)
    rows = (item["embedding"] for answer in answers for item in json.loads(answer)["data"])
    return np.array([np.frombuffer(base64.b64decode(row), np.float32) for row in rows])


def served_texts(port: int, prompts: list[str], stream: bool) -> list[str]:
    options = {"max_tokens": NEW_TOKENS, "temperature": 0, "stream": stream}
    answers = post_all(
        port, "/v1/completions", [{"prompt": prompt, **options} for prompt in prompts], len(prompts)
    )
    parts = [
        answer.removeprefix(b"data: ").split(b"\n\ndata: ")[:-1] if stream else [answer] for answer in answers
    ]
    return ["".join(json.loads(part)["choices"][0]["text"] for part in events) for events in parts]


def command_output(*arguments: str, text: str = "") -> list[Any]:
    done = subprocess.run([str(COMMAND), *arguments], input=text.encode(), capture_output=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def compare(title: str, amount: int, ways: dict[str, Callable[[], Any]], seconds: float) -> None:
    """Prints a table. The first way is the library's. The ways take turns, so that noise hits them alike."""
    expected, *others = (way() for way in ways.values())
    for name, result in zip(list(ways)[1:], others):
        is_same = (
            result == expected if isinstance(expected, list) else np.allclose(result, expected, atol=1e-4)
        )
        assert is_same, f"{title}: '{name}' differs from the library"
    times: dict[str, list[float]] = {name: [] for name in ways}
    end = time.perf_counter() + seconds
    while True:
        for name, way in ways.items():
            start = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - start)
        if time.perf_counter() > end:
            break
    rates = {name: amount / statistics.median(rounds) for name, rounds in times.items()}
    print(f"\n| {title} | Per second | Of the library's |\n| --- | --- | --- |")
    for name, rate in rates.items():
        print(f"| {name} | {rate:,.0f} | {rate / next(iter(rates.values())):.0%} |", flush=True)


def compare_embedding(path: str, port: int, seconds: float) -> None:
    model, texts = taper.text.load(path), paragraphs(512)
    ways: dict[str, Callable[[], Any]] = {
        "The library, in one call": lambda: model.embed(texts).numpy(),
        "The library, one text a call": lambda: np.vstack([model.embed([text]).numpy() for text in texts]),
        "The server, one request": lambda: served_vectors(port, texts, len(texts), 1),
        "The server, one text a request, 1 client": lambda: served_vectors(port, texts, 1, 1),
        "The server, one text a request, 32 clients": lambda: served_vectors(port, texts, 1, 32),
        "`taper embed`, with its start": lambda: np.array(
            command_output("embed", path, text="\n".join(texts))
        ),
    }
    compare("Paragraphs embedded", len(texts), ways, seconds)


def compare_generation(path: str, port: int, count: int, seconds: float) -> None:
    model = taper.text.load(path, share_prefixes=False)
    prompts = [" ".join(text.split()[:12]) for text in paragraphs(count)]
    arguments = ["generate", path, "--json", "--greedy", "-n", str(NEW_TOKENS), "--", *prompts]
    tokens = sum(each["completion_tokens"] for each in command_output(*arguments))
    ways: dict[str, Callable[[], Any]] = {
        "The library": lambda: model.generate(prompts, max_new_tokens=NEW_TOKENS, do_sample=False),
        "The server": lambda: served_texts(port, prompts, stream=False),
        "The server, streaming": lambda: served_texts(port, prompts, stream=True),
        "`taper generate`, with its start": lambda: [each["text"] for each in command_output(*arguments)],
    }
    compare(f"Tokens generated, {count} at a time", tokens, ways, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("embedder")
    parser.add_argument("generator")
    parser.add_argument("--seconds", type=float, default=15, help="how long to time each table")
    options = parser.parse_args()
    with server(options.embedder, options.generator) as port:
        compare_embedding(options.embedder, port, options.seconds)
        for count in (1, 8):
            compare_generation(options.generator, port, count, options.seconds)


if __name__ == "__main__":
    main()
