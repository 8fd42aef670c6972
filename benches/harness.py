"""Servers on free loopback ports, and calls to them."""

import contextlib
import http.client
import json
import re
import socket
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PROSE = " ".join((ROOT / "LICENSE").read_text().split())
QUERY = "What does this say about trademarks?"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def call(port: int, path: str, body: bytes | None = None) -> tuple[int, str]:
    """The status is 0 if the connection failed."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=300)) as connection:
        try:
            connection.request("GET" if body is None else "POST", path, body)
            reply = connection.getresponse()
            return reply.status, reply.read().decode()
        except (OSError, http.client.HTTPException) as error:
            return 0, str(error)


def median_ms(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return round(1e3 * statistics.median(times), 2)


class Caller(http.client.HTTPConnection):
    """A client that keeps its connection open."""

    def __init__(self, port: int) -> None:
        super().__init__("127.0.0.1", port, timeout=3600)

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        self.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body).encode())
        reply = self.getresponse()
        text = reply.read()
        require(reply.status == 200, f"{path} answered {reply.status}: {text!r}")
        return json.loads(text)


@dataclass
class Process:
    child: subprocess.Popen[bytes]
    port: int

    def megabytes(self, field: str = "VmRSS") -> int:
        return int(re.findall(rf"{field}:\s+(\d+)", Path(f"/proc/{self.child.pid}/status").read_text())[0]) // 1024


@contextlib.contextmanager
def running(command: Sequence[str | Path], port: int, probe: str) -> Iterator[Process]:
    """Waits until `probe` answers 200, and stops the process with SIGTERM at the end."""
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        try:
            while call(port, probe)[0] != 200:
                require(child.poll() is None, f"{command[0]} did not start")
                time.sleep(0.02)
            yield Process(child, port)
        finally:
            child.terminate()


def edic(program: Sequence[str], *flags: str, port: int = 0) -> contextlib.AbstractContextManager[Process]:
    port = port or free_port()
    return running([*program, "serve", f"--listen=127.0.0.1:{port}", *flags], port, "/readyz")


def requests(count: int) -> list[bytes]:
    """Classify requests, spread over the project's cases."""
    files = sorted((ROOT / "data/cases").glob("*.jsonl"))
    cases = [json.loads(line) for file in files for line in file.read_bytes().splitlines()]
    chosen = cases[:: len(cases) // count][:count]
    return [json.dumps({"query": case["query"], "documents": [case["data"]]}).encode() for case in chosen]


def require(holds: bool, message: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {message}")


def show(**figures: Any) -> None:
    print(json.dumps(figures), flush=True)
