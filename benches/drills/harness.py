"""Servers on free loopback ports, and calls to them."""

import contextlib
import http.client
import json
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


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
                time.sleep(0.2)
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
