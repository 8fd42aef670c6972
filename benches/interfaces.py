"""Times classify through HTTP, gRPC and `edic scan`, on small and large inputs, with the cache off.

It needs grpcurl on PATH. The times for gRPC and scan include starting the program, and for scan loading the model.
"""

import argparse
import json
import re
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

QUERY = "What does this say about trademarks?"
PROSE = " ".join((Path(__file__).resolve().parent.parent / "LICENSE").read_text().split())
# Documents in a request, characters in each, and timed repeats.
SIZES = [(1, 100, 9), (1, 2000, 5), (50, 200, 3), (1, 50_000, 1)]


def median_ms(work: Callable[[], object], repeats: int) -> int:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return round(1e3 * statistics.median(times))


def measure(program: str, address: str, count: int, length: int, repeats: int) -> dict[str, int]:
    text = PROSE * (count * length // len(PROSE) + 1)
    documents = [text[index * length :][:length] for index in range(count)]
    body = json.dumps({"query": QUERY, "documents": documents}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    grpcurl = ["grpcurl", "-plaintext", "-d", "@", address, "edic.v1.Guard/Classify"]

    def http() -> int:
        with direct.open(f"http://{address}/v1/classify", body) as reply:
            return int(json.load(reply)["usage"]["input_tokens"])

    def scan() -> None:
        command = [program, "scan", "--query", QUERY, "-"]
        result = subprocess.run(command, input=documents[0].encode(), stdout=subprocess.DEVNULL, check=False)
        if result.returncode not in (0, 1):
            result.check_returncode()

    row = {"documents": count, "characters": length, "tokens": http(), "http_ms": median_ms(http, repeats)}
    row["grpcurl_ms"] = median_ms(lambda: subprocess.check_output(grpcurl, input=body), repeats)
    return row | ({"scan_ms": median_ms(scan, repeats)} if count == 1 else {})


@contextmanager
def serving(program: str) -> Iterator[str]:
    """The address of a server with its cache off."""
    command = [program, "serve", "--listen=127.0.0.1:0", "--cache-size=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (re.search(r'ready on http://([^\s"]+)', line) for line in server.stderr or [])
            yield next(filter(None, lines))[1]
        finally:
            server.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", default="target/release/edic")
    program = parser.parse_args().program
    with serving(program) as address:
        for size in SIZES:
            print(json.dumps(measure(program, address, *size)), flush=True)


if __name__ == "__main__":
    main()
