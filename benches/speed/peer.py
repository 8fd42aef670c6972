"""`classify` over HTTP, against a peer in its own process and against `method: policy`."""

import json
import os
import queue
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benches.harness import Caller, edic, show
from benches.speed.documents import Request

ROUNDS = 3
CLIENTS = 16
POLICY_DOCUMENTS = 40


def our_seconds(port: int, requests: list[Request], clients: int) -> float:
    waiting: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
    for request in [*requests, *[None] * clients]:
        waiting.put(request)

    def client(caller: Caller) -> None:
        while request := waiting.get():
            caller.ask("/v1/classify", request)

    started = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(client, [Caller(port) for _ in range(clients)]))
    return time.perf_counter() - started


def peer_seconds(command: list[str], requests: list[Request], processes: int) -> float:
    """By the peer's own clock, which leaves out its start and its pipes, as if the work were shared evenly."""

    def process(index: int) -> float:
        rows = "".join(json.dumps({"id": 0, "data": one["documents"][0]}) + "\n" for one in requests[index::processes])
        replies = subprocess.check_output(command, input=rows, text=True).splitlines()
        return sum(float(json.loads(reply)["ms"]) for reply in replies) / 1e3

    with ThreadPoolExecutor(processes) as pool:
        return statistics.mean(pool.map(process, range(processes)))


def run(program: str, peer: list[str], requests: list[Request]) -> None:
    python, script = peer
    spread = [python, str(Path(__file__).with_name("one_thread.py")), script]
    with edic([program], "--cache-size=0") as default, edic([program], "--cache-size=0", "--model=fast") as fast:
        ports = {"default": default.port, "fast": fast.port}
        # Both sides take turns, so that a slow minute falls on each.
        rounds = [
            {
                (name, count): our_seconds(port, requests, count)
                for name, port in ports.items()
                for count in (1, CLIENTS)
            }
            | {("peer", 1): peer_seconds(peer, requests, 1)}
            | {("peer", CLIENTS): peer_seconds(spread, requests, len(os.sched_getaffinity(0)))}
            for _ in range(ROUNDS)
        ]
        seconds = {key: statistics.median(one[key] for one in rounds) for key in rounds[0]}
        seconds["peer", CLIENTS] = min(seconds["peer", CLIENTS], seconds["peer", 1])
        for (name, clients), time_taken in seconds.items():
            rate, speedup = len(requests) / time_taken, seconds["peer", clients] / time_taken
            show(guard=name, clients=clients, documents_a_second=round(rate, 1), over_peer=round(speedup, 2))

        few = requests[:POLICY_DOCUMENTS]
        policy = our_seconds(default.port, [one | {"method": "policy"} for one in few], 1)
        for name, port in ports.items():
            speedup = policy / our_seconds(port, few, 1)
            show(guard=name, policy_ms=round(1e3 * policy / len(few)), over_policy=round(speedup, 1))
