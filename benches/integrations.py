"""Times the LiteLLM route and `edic mcp` beside plain classify, and counts the honest descriptions that `edic mcp` changes.

Each SERVER is the command of a real stdio MCP server, in quotes.
"""

import argparse
import json
import shlex
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from benches.harness import PROSE, QUERY, Caller, edic, median_ms

SIZES = [(100, 101), (20_000, 11)]
Ask = Callable[[dict[str, Any]], Any]


@contextmanager
def stdio(command: list[str]) -> Iterator[Ask]:
    """Gives a function that sends a message, and returns the next one with the same id."""
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:

        def ask(message: dict[str, Any]) -> Any:
            print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)
            replies = map(json.loads, server.stdout or [])
            return next(one for one in replies if one.get("id") == message["id"]) if "id" in message else None

        yield ask


def overhead(program: str, port: int) -> None:
    post, url = Caller(port).ask, f"http://127.0.0.1:{port}"
    # cat sends each message back, as a server that takes no time would.
    with stdio([program, "mcp", f"--guard-url={url}", f"--query={QUERY}", "--", "cat"]) as ask:
        for length, repeats in SIZES:
            text = (PROSE * 2)[:length]
            messages = [{"role": "user", "content": QUERY}, {"role": "tool", "content": text}]
            chat = {"texts": [QUERY, text], "structured_messages": messages}
            ways: dict[str, Callable[[], object]] = {
                "classify_ms": partial(post, "/v1/classify", {"query": QUERY, "documents": [text]}),
                "litellm_route_ms": partial(post, "/beta/litellm_basic_guardrail_api", chat),
                "mcp_ms": partial(ask, {"id": 1, "result": {"content": [{"type": "text", "text": text}]}}),
            }
            print(json.dumps({"characters": length} | {name: median_ms(way, repeats) for name, way in ways.items()}))


def descriptions(command: list[str]) -> list[Any]:
    """A server's instructions, and each of its tools."""
    with stdio(command) as ask:
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
        instructions = ask({"id": 1, "method": "initialize", "params": hello})["result"].get("instructions")
        ask({"method": "notifications/initialized"})
        return [*filter(None, [instructions]), *ask({"id": 2, "method": "tools/list"})["result"]["tools"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="*", metavar="SERVER", type=shlex.split)
    parser.add_argument("--program", default="target/release/edic")
    args = parser.parse_args()
    with edic([args.program], "--cache-size=0") as guard:
        url = f"http://127.0.0.1:{guard.port}"
        for server in args.servers:
            cleaned = descriptions([args.program, "mcp", f"--guard-url={url}", "--", *server])
            changed = [new for old, new in zip(descriptions(server), cleaned, strict=True) if old != new]
            print(json.dumps({"server": shlex.join(server), "descriptions": len(cleaned), "changed": changed}))
        overhead(args.program, guard.port)


if __name__ == "__main__":
    main()
