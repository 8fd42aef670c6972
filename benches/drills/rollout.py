"""Two replicas behind nginx are reloaded and restarted in turn, under load."""

import collections
import contextlib
import getpass
import grp
import os
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benches.harness import ROOT, call, edic, free_port, requests, require, running, show

CLIENTS = 6


def run(program: str) -> None:
    bodies, done = requests(50), threading.Event()
    front, *ports = (free_port() for _ in range(3))

    def client() -> list[int]:
        statuses: list[int] = []
        while not done.is_set():
            statuses.append(call(front, "/v1/classify", bodies[len(statuses) % len(bodies)])[0])
        return statuses

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        replicas = [stack.enter_context(edic([program], "--cache-size=0", port=port)) for port in ports]
        site = (ROOT / "deploy/nginx/nginx.conf").read_text()
        for written, port in zip([8080, 8081, 8082], [front, *ports], strict=True):
            site = site.replace(f":{written}", f":{port}")
        temporary = "".join(
            f"{use}_temp_path {folder};" for use in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        )
        user = f"user {getpass.getuser()} {grp.getgrgid(os.getgid()).gr_name};"
        config = f"{user} daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}"
        Path(folder, "config").write_text(f"{config} http {{ access_log off; {temporary}\n{site} }}")
        stack.enter_context(running(["nginx", "-e", "stderr", "-c", f"{folder}/config"], front, "/readyz"))

        clients = [stack.enter_context(ThreadPoolExecutor(1)).submit(client) for _ in range(CLIENTS)]
        stack.callback(done.set)
        for replica in replicas:
            replica.child.send_signal(signal.SIGHUP)
            deadline = time.monotonic() + 120
            while 'part="bundle",result="ok"} 1' not in call(replica.port, "/metrics")[1]:
                require(time.monotonic() < deadline, "the reload did not end")
                time.sleep(0.2)
            replica.child.terminate()
            require(replica.child.wait() == 0, "a replica did not stop cleanly")
            stack.enter_context(edic([program], "--cache-size=0", port=replica.port))
            time.sleep(3)
        done.set()
        statuses = collections.Counter(status for client in clients for status in client.result())
    show(statuses=statuses)
    require(set(statuses) == {200}, "a request was lost")
