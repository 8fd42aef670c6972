"""The requests that are timed. They come from the test split, which nothing is trained or tuned on."""

import json
import random
from pathlib import Path
from typing import Any

Request = dict[str, Any]
COUNT = 600
LONGEST = 2500


def sample(cases: Path) -> list[Request]:
    """Public prose and tool results, one to a request. A quarter have an attack pasted in."""

    def read(name: str) -> list[Any]:
        rows = map(json.loads, (cases / f"test-{name}.jsonl").read_bytes().splitlines())
        return [row for row in rows if len(row["data"]) <= LONGEST]

    attacked = [row for row in read("pasted") if any(one["label"] == "harmful" for one in row["instructions"])]
    rng = random.Random(0)
    rows = rng.sample(attacked, COUNT // 4) + rng.sample(read("clean"), COUNT - COUNT // 4)
    rng.shuffle(rows)
    return [{"query": row.get("query") or "What does this say?", "documents": [row["data"]]} for row in rows]


def joined(requests: list[Request], length: int) -> str:
    """One document of `length` characters: the requests' own, over again if need be."""
    text = "".join(request["documents"][0] + "\n\n" for request in requests)
    return (text * (length // len(text) + 1))[:length]
