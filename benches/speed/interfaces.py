"""`classify` through HTTP, gRPC and `edic scan`, on small and large inputs. A scan's time includes loading the model."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import grpc

from benches.harness import QUERY, ROOT, Caller, edic, median_ms, require, show
from benches.speed.documents import Request, joined

# Documents in a request, characters in each, and how many such requests are timed.
SIZES = [(1, 100, 101), (1, 2000, 31), (10, 500, 11), (100, 500, 3), (1, 50_000, 3), (1, 1_000_000, 1)]


def scan(program: str, model: list[str], documents: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        for number, text in enumerate(documents):
            Path(folder, str(number)).write_text(text)

        def work() -> None:
            result = subprocess.run(
                [program, "scan", *model, "--query", QUERY, folder], capture_output=True, check=False
            )
            require(result.returncode in (0, 1), result.stderr.decode())

        return median_ms(work, 1)


def run(program: str, requests: list[Request]) -> None:
    sys.path.append(str(ROOT / "proto/edic/v1"))
    messages, services = grpc.protos_and_services("guard.proto")
    for model in [[], ["--model=fast"]]:
        with edic([program], "--cache-size=0", *model) as server:
            http, stub = Caller(server.port), services.GuardStub(grpc.insecure_channel(f"127.0.0.1:{server.port}"))
            for count, length, repeats in SIZES:
                text = joined(requests, count * length * repeats)
                texts = [text[start : start + length] for start in range(0, len(text), length)]
                bodies = [{"query": QUERY, "documents": texts[start::repeats]} for start in range(repeats)]
                ways = {
                    "http_ms": [partial(http.ask, "/v1/classify", body) for body in bodies],
                    "grpc_ms": [partial(stub.Classify, messages.ClassifyRequest(**body)) for body in bodies],
                }
                times = {name: sorted(median_ms(one, 1) for one in calls)[repeats // 2] for name, calls in ways.items()}
                times["scan_ms"] = scan(program, model, texts[::repeats])
                show(model="fast" if model else "default", documents=count, characters=length, **times)
