"""How time grows with the input, `classify` beside `act`, the start, memory, and the kernels' agreement."""

import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benches.harness import Caller, edic, median_ms, show
from benches.speed.documents import Request, joined


def growth(port: int, requests: list[Request]) -> None:
    text = joined(requests, 5000) + "\n\n"
    ask = partial(Caller(port).ask, "/v1/classify")
    times = [
        median_ms(partial(ask, {"documents": [text * copies]}), 1 if copies > 10 else 5) for copies in (1, 10, 100)
    ]
    show(characters=[5000, 50_000, 500_000], ms=times, growth=[round(times[n + 1] / times[n], 1) for n in (0, 1)])


def slowest_ms(port: int, requests: list[Request]) -> float:
    ask = partial(Caller(port).ask, "/v1/classify")
    return round(statistics.quantiles([median_ms(partial(ask, one), 1) for one in requests], n=100)[98], 1)


def beside_act(port: int, requests: list[Request], idle: float) -> None:
    done = threading.Event()

    def act() -> int:
        caller, written = Caller(port), 0
        for request in requests:
            if not done.is_set():
                written += caller.ask("/v1/act", request)["usage"]["output_tokens"]
        return written

    with ThreadPoolExecutor(1) as pool:
        written = pool.submit(act)
        try:
            busy = slowest_ms(port, requests)
        finally:
            done.set()
    show(idle_p99_ms=idle, beside_act_p99_ms=busy, ratio=round(busy / idle, 2), tokens_written=written.result())


def agreement(program: str, requests: list[Request]) -> None:
    refusal = subprocess.run([program, "scan", "--kernel=?", "/dev/null"], capture_output=True, text=True, check=False)
    first: list[str] = []
    for kernel in refusal.stderr.strip().rpartition("it has ")[2].split(", "):
        with edic([program], f"--kernel={kernel}") as server:
            ask = partial(Caller(server.port).ask, "/v1/classify")
            verdicts = [ask(request)["documents"][0]["verdict"] for request in requests]
        first = first or verdicts
        show(kernel=kernel, same_verdicts=sum(a == b for a, b in zip(verdicts, first, strict=True)), of=len(first))


def run(program: str, requests: list[Request]) -> None:
    started = time.perf_counter()
    with edic([program], "--cache-size=0") as server:
        ready, idle = time.perf_counter() - started, slowest_ms(server.port, requests)
        show(ready_seconds=round(ready, 2), megabytes=server.megabytes(), peak_megabytes=server.megabytes("VmHWM"))
        growth(server.port, requests)
        beside_act(server.port, requests, idle)
        show(megabytes_after_act=server.megabytes())
    agreement(program, requests[:200])
