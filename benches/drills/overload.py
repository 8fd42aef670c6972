"""Twice the server's capacity for a while, with a real Prometheus watching."""

import collections
import json
import subprocess
import tempfile
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benches.harness import ROOT, call, edic, free_port, requests, require, running, show

PLACES = 32


def run(program: str, seconds: float) -> None:
    bodies, port = requests(100), free_port()
    # A larger cache would raise the capacity as requests are shed. This one gets a hit, for the dashboard.
    flags = ["--cache-size=1", f"--max-concurrent-requests={PLACES}"]
    with edic([program], *flags) as server, tempfile.TemporaryDirectory() as folder:
        config = (ROOT / "deploy/prometheus/prometheus.yml").read_text().replace("15s", "2s")
        config = config.replace("edic:9464", f"127.0.0.1:{server.port}")
        Path(folder, "config").write_text(config.replace("alerts.yml", str(ROOT / "deploy/prometheus/alerts.yml")))
        prometheus = ["prometheus", f"--config.file={folder}/config", f"--storage.tsdb.path={folder}"]

        def classify(index: int) -> tuple[int, str]:
            return call(server.port, "/v1/classify", bodies[index % len(bodies)])

        with running([*prometheus, f"--web.listen-address=127.0.0.1:{port}"], port, "/-/ready"):
            classify(0)
            idle = [classify(index) for index in range(len(bodies))]
            with ThreadPoolExecutor(PLACES // 2) as pool:
                started = time.monotonic()
                list(pool.map(classify, range(len(bodies))))
                capacity = len(bodies) / (time.monotonic() - started)
            with ThreadPoolExecutor(4 * PLACES) as pool:
                started, sent, memory = time.monotonic(), [], []
                for index in range(int(2 * capacity * seconds)):
                    time.sleep(max(0, started + index / (2 * capacity) - time.monotonic()))
                    sent.append(pool.submit(classify, index))
                    memory.append(server.megabytes())
            replies = [reply.result() for reply in sent]
            queries = check_dashboard(port)
        subprocess.run(["promtool", "check", "metrics"], input=call(server.port, "/metrics")[1], text=True, check=True)

    statuses = collections.Counter(status for status, _ in replies)
    differing = sum(reply != idle[index % len(idle)] for index, reply in enumerate(replies) if reply[0] == 200)
    fifths = [max(memory[len(memory) * fifth // 5 : len(memory) * (fifth + 1) // 5]) for fifth in range(5)]
    show(capacity=round(capacity, 1), statuses=statuses, differing=differing, megabytes=fifths, queries=queries)
    require(set(statuses) == {200, 429}, "the statuses are not just 200 and 429")
    require(statuses[429] > 0.4 * len(replies), "the load was not twice the capacity")
    require(differing == 0, "a reply differs from the idle server's")
    require(fifths[-1] <= 1.05 * fifths[1], "memory grew")


def check_dashboard(port: int) -> int:
    panels = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    for query in queries:
        series = json.loads(call(port, f"/api/v1/query?query={urllib.parse.quote(query)}")[1])["data"]["result"]
        require(any(one["value"][1] != "NaN" for one in series), f"no data for {query}")
    return len(queries)
