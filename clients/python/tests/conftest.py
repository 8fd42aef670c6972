import json
import os
import re
import socket
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import KEY

import edic

ROOT = Path(__file__).resolve().parents[3]

os.environ.update(
    LANGSMITH_TRACING="false",
    LANGSMITH_TRACING_V2="false",
    LANGCHAIN_TRACING_V2="false",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    OTEL_SDK_DISABLED="true",
    no_proxy=",".join(filter(None, ["127.0.0.1", os.environ.get("no_proxy") or os.environ.get("NO_PROXY")])),
)


@pytest.fixture(scope="session")
def url(tmp_path_factory):
    program = os.environ.get("EDIC_PROGRAM", ROOT / "target/release/edic")
    log = tmp_path_factory.mktemp("server") / "log"
    with log.open("w") as stderr:
        server = subprocess.Popen([program, "serve", "--listen", "127.0.0.1:0", "--api-key", KEY], stderr=stderr)
    try:
        deadline = time.monotonic() + 600  # The first start downloads the backbone.
        while not (ready := re.search(r'ready on (http://[\d.:]+)"', log.read_text())):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        yield ready[1]
    finally:
        server.kill()
        server.wait()


class RecordingClient(edic.Client):
    """Keeps the query and the documents of each call to the real server."""

    def __init__(self, url):
        super().__init__(url, api_key=KEY)
        self.asked = []

    def classify(self, documents, query=None, **options):
        self.asked.append((query, documents))
        return super().classify(documents, query, **options)


@pytest.fixture
def client(url):
    with RecordingClient(url) as client:
        yield client


@pytest.fixture(params=[edic.Unreachable, edic.TimedOut], ids=["down", "late"])
def broken(request):
    """A port of our own that refuses connections, or takes them and never answers."""
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if request.param is edic.TimedOut:
            port.listen()
        url = f"http://127.0.0.1:{port.getsockname()[1]}"
        with edic.Client(url, timeout=0.2) as client:
            yield SimpleNamespace(url=url, client=client, error=request.param)


@pytest.fixture
def stub():
    """Gives the (status, headers, body) in `replies` one by one, and keeps the bodies that it gets in `requests`."""
    replies, requests = [], []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            requests.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            status, headers, body = replies.pop(0)
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}", replies=replies, requests=requests)
        server.shutdown()
