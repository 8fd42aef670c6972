"""The default limits, just under and just over, and the worst documents that fit, with memory and time capped."""

import json
import re
import time
from collections.abc import Callable

from benches.harness import call, edic, require, show

MEMORY_BYTES = 6 << 30
# The model takes minutes over the largest inputs. One that is cut off here was admitted, parsed and tokenized.
DEADLINE_SECONDS = 10
REFUSAL_SECONDS = 10
# Repeated to the limit, each of these gives a parser the most work for each byte.
WORST = ["a. ", "<b>", '<a b="c">', '["a",', "- a: b\n", "|a|\n|-|\n", "```\n", "%41", "\u200b", "'", "QUFB", "[", "> "]


def document(text: str, **fields: object) -> bytes:
    return json.dumps({"documents": [text], **fields}, ensure_ascii=False).encode()


def nested(depth: int) -> str:
    """Each fence holds a shorter one."""
    return "a" if depth == 0 else f"{'`' * (depth + 2)}\n{nested(depth - 1)}\n{'`' * (depth + 2)}"


def many_windows(tokens: int) -> bytes:
    """The tagger reads each document, since the screen cannot spell it: 3 tokens, after a query of 3,997 in all."""
    last = "\ue000" + "7" * (tokens - 4_000_000)
    return json.dumps({"query": "7" * 3989, "documents": ["\ue000"] * 999 + [last]}).encode()


SIZED: dict[str, tuple[str, Callable[[int], bytes]]] = {
    "body_bytes": ("classify", lambda size: document("a").ljust(size)),
    "documents": ("classify", lambda size: json.dumps({"documents": [""] * size}).encode()),
    "text_bytes": ("classify", lambda size: document("a".ljust(size))),
    "query_tokens": ("classify", lambda size: document("a", query="7" * (size - 8))),
    "input_tokens": ("classify", many_windows),
    "nesting": ("classify", lambda size: document(nested(size))),
    "decoding_depth": ("classify", lambda size: document(f"&{'amp;' * (size - 1)}lt;")),
    "max_tokens": ("act", lambda size: document("It is 3 May.", query="Which day is it?", max_tokens=size)),
}


def run(program: str) -> None:
    with edic(["prlimit", f"--data={MEMORY_BYTES}", program], f"--request-timeout={DEADLINE_SECONDS}") as server:
        limits = json.loads(call(server.port, "/v1/info")[1])["limits"]

        def planned() -> int:
            return int(re.findall(r"edic_tokenize_seconds_count (\d+)", call(server.port, "/metrics")[1])[0])

        def attempt(name: str, route: str, body: bytes) -> tuple[int, str, float]:
            started = time.monotonic()
            before = planned()
            status, text = call(server.port, f"/v1/{route}", body)
            seconds = round(time.monotonic() - started, 2)
            show(name=name, status=status, seconds=seconds, peak_megabytes=server.megabytes("VmHWM"))
            require(status != 504 or planned() > before, f"{name!r} was still being parsed at the deadline")
            return status, text, seconds

        for name, (route, body) in SIZED.items():
            require(attempt(name, route, body(limits[name]))[0] in (200, 504), f"{name} refuses its own size")
            status, text, seconds = attempt(f"{name} + 1", route, body(limits[name] + 1))
            require(status in (413, 422) and name in text and seconds < REFUSAL_SECONDS, f"{name}: {text[:200]}")
        for unit in WORST:
            text = unit * (limits["text_bytes"] // len(unit.encode()))
            require(attempt(unit, "classify", document(text))[0] in (200, 422, 504), f"{unit!r} broke the server")
        require(attempt("afterwards", "classify", document("It is 3 May."))[0] == 200, "the server did not recover")
