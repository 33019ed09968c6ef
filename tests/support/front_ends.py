"""What the tests of the text library's front ends share: small models, and a server on the loopback."""

import contextlib
import fcntl
import functools
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import openai

import text_models
from oracle import COMMAND

TINY = {
    "talker": ("llama", "text-generation", {"max_position_embeddings": 16384}),
    "embedder": ("bert", "embedding", {"max_position_embeddings": 128}),
    "ranker": ("bert", "reranking", {"max_position_embeddings": 128, "initializer_range": 0.2}),
}
SPOKEN = "Hello, how are you today?"


@functools.cache
def tiny_model(name):
    """Returns the path of a model of TINY, which is exported once and kept beside the pretrained ones."""
    kind, task, settings = TINY[name]
    path = text_models._cache_folder() / f"{name}.pt2"
    with open(path.with_suffix(".lock"), "w") as lock, tempfile.TemporaryDirectory() as folder:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            text_models.save_tiny(kind, folder, task, **settings)
            text_models.export(folder, path, task=task)
    return path


def speak(path, text=SPOKEN):
    subprocess.run(["espeak-ng", "-s", "130", "-w", path, text], check=True)
    return path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.01)


def raw_post(path, body, *headers):
    """Returns the bytes of a request. A body that is not bytes becomes JSON."""
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"POST {path} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


def form(**fields):
    """Returns the body of a multipart form, and its Content-Type header."""
    part = b'--==x\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
    body = b"".join(part % (name.encode(), value) for name, value in fields.items()) + b"--==x--\r\n"
    return body, "Content-Type: multipart/form-data; boundary===x"


def read_response(connection):
    """Returns the status and the body of a socket's next response."""
    response = http.client.HTTPResponse(connection)
    response.begin()
    return response.status, response.read()


class Server:
    def __init__(self, process, key):
        self.process, self.key = process, key
        line = process.stdout.readline()
        assert line.startswith("Serving "), process.stderr.read()
        self.port = int(line.rpartition(":")[2])
        self.client = self.client_with(key or "none")

    def client_with(self, key):
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{self.port}/v1",
            api_key=key,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def connect(self, request=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(request)
        return connection

    def exchange(self, request):
        """Sends bytes on a new connection, and returns the response's status and body."""
        with self.connect(request) as connection:
            return read_response(connection)

    def post(self, path, body):
        status, answer = self.exchange(raw_post(path, body))
        return status, json.loads(answer)

    def metrics(self):
        """Returns each sample's value, under its name with its labels."""
        key = f"Authorization: Bearer {self.key}\r\n" if self.key else ""
        status, text = self.exchange(f"GET /metrics HTTP/1.1\r\n{key}\r\n".encode())
        assert status == 200
        samples = (line.rpartition(" ") for line in text.decode().splitlines() if line[0] != "#")
        return {name.removeprefix("taper_"): float(value) for name, _, value in samples}

    def resident_bytes(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) * 1024


@contextlib.contextmanager
def serving(*arguments, key=None, **environment):
    """Runs a server on a free port. At the end, it must stop on SIGTERM without having logged a failure."""
    inherited = {name: value for name, value in os.environ.items() if name != "TAPER_API_KEY"}
    command = [COMMAND, "serve", *map(str, arguments), "--port", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=inherited | environment, **pipes) as process:
        try:
            server = Server(process, key)
            with server.client:
                yield server
            process.terminate()
            assert (process.wait(60), process.stderr.read()) == (0, "")
        finally:
            process.kill()
