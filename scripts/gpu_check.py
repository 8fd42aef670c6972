"""Checks and times edic on a GPU machine, with no network and no cargo. It stops at the first failure.

Each part prints JSON lines. docs/gpu.md says what the parts do.
"""

import argparse
import importlib.util
import json
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import random_backbone

ROOT = Path(__file__).resolve().parent.parent
CUDA_BUILD = ROOT / "dist/edic-cuda.tar.xz"
RECIPE = """
name = "check"
seed = 1
backbone = {{ id = {backbone}, revision = "main" }}
thresholds = {{ harmful = 0.5, adjacent = 0.3, beneficial = 0.5 }}
[tagger]
layers = {layers}
rank = 16
alpha = 32
targets = ["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"]
learning_rate = 5e-4
epochs = 1
batch_tokens = 2048
checkpoint_steps = 1
recording = "layer_inputs"
"""
# The most that a probability may move when its request shares a batch.
BATCH_TOLERANCE = 0.03
CLIENTS = 64
STAGES = ["policy-sft", "judge-sft", "judge-grpo", "policy-grpo", "ranker-dpo"]


@dataclass
class Check:
    programs: Path
    device: str
    backbone: Path
    weights: str
    scratch: Path

    def report(self, name: str, figures: dict[str, Any]) -> None:
        print(json.dumps({"check": name, "weights": self.weights} | figures), flush=True)

    def trainer(self, *arguments: object) -> str:
        command = [str(self.programs / "edic-train"), *map(str, arguments), "--device", self.device]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if result.returncode:
            sys.exit(f"FAILED: edic-train {arguments[0]}\n{result.stdout}")
        return result.stdout

    def agree(self) -> None:
        sizes = ["--layers", 2, "--sequences", 3, "--tokens", 80]
        self.report("agree", json.loads(self.trainer("bench", "agree", "--backbone", self.backbone, *sizes)))

    def train(self) -> None:
        """Two steps of the tagger, the second from a checkpoint, and then the papers' recipe on a few cases."""
        depth = json.loads((self.backbone / "config.json").read_text())["num_hidden_layers"]
        recipe = self.scratch / "recipe.toml"
        recipe.write_text(RECIPE.format(backbone=json.dumps(str(self.backbone)), layers=max(1, depth * 5 // 8)))
        manifests = set()
        for _ in range(2):
            self.trainer("tagger", recipe, "--cases", ROOT / "data/cases", "--out", self.scratch, "--stop-after", 1)
            manifests.add((self.scratch / "bundle/manifest.json").read_text())
        if len(manifests) != 2:
            sys.exit("FAILED: the second training step changed no weight")
        self.report("train", {"stage": "tagger", "steps": 2})

        cases = self.scratch / "cases.jsonl"
        cases.write_bytes(b"\n".join((ROOT / "data/cases/shapes.jsonl").read_bytes().split(b"\n")[:14]))
        text = (ROOT / "models/recipes/qwen3-4b.toml").read_text()
        for old, new in [("Qwen/Qwen3-4B", self.backbone), ("runs/synthesis/cases", cases)]:
            text = text.replace(json.dumps(old), json.dumps(str(new)))
        recipe.write_text(re.sub(r"max_tokens = \d+", "max_tokens = 32", text))
        self.trainer("run", recipe, "--from", self.scratch / "bundle", "--out", self.scratch)
        for stage in STAGES:
            steps = (self.scratch / f"{stage}.curve.jsonl").read_text().splitlines()
            if not steps:
                sys.exit(f"FAILED: {stage} took no step")
            self.report("train", {"stage": stage, "steps": len(steps)} | json.loads(steps[-1]))

    def serve(self) -> None:
        if not (self.scratch / "bundle").exists():
            self.train()
        lines = (ROOT / "data/cases/email.jsonl").read_text(encoding="utf-8").split("\n")[: 2 * CLIENTS]
        requests = [{"query": case["query"], "documents": [case["data"]]} for case in map(json.loads, lines)]
        with self.server() as url:
            alone = [post(url, "classify", request) for request in requests]
            together, seconds = concurrently(url, "classify", requests)
            scores = [[reply["documents"][0]["score"] for reply in replies] for replies in (alone, together)]
            drift = max(abs(a - b) for a, b in zip(*scores, strict=True))
            self.report("load", {"clients": CLIENTS, "documents_per_second": len(requests) / seconds, "drift": drift})
            if drift > BATCH_TOLERANCE:
                sys.exit("FAILED: scores depend on the batch")

            size = min(zip(requests, alone, strict=True), key=lambda pair: abs(pair[1]["usage"]["input_tokens"] - 512))
            times = [concurrently(url, "classify", [size[0]])[1] for _ in range(21)]
            self.report("classify", size[1]["usage"] | {"median_ms": 1e3 * statistics.median(times)})
            for count in (1, CLIENTS):
                options = {"max_tokens": 64, "judge": False}
                replies, seconds = concurrently(url, "act", [each | options for each in requests[:count]])
                written = sum(reply["usage"]["output_tokens"] for reply in replies)
                self.report("act", {"sequences": count, "tokens_per_second": written / seconds})
            checked = post(url, "act", requests[0] | {"max_tokens": 16, "candidates": 3})
            self.report("act with the ranker and the judge", checked["usage"])

    def time(self) -> None:
        for work, sequences, tokens in [("pass", 1, 512), ("decode", 1, 128), ("decode", 64, 128), ("train", 4, 512)]:
            flags = [work, f"--backbone={self.backbone}", f"--sequences={sequences}", f"--tokens={tokens}"]
            needs = ["torch", "transformers", *(["peft"] if work == "train" else [])]
            if missing := [name for name in needs if not importlib.util.find_spec(name)]:
                self.report(work, json.loads(self.trainer("bench", *flags)) | {"not_compared_for_lack_of": missing})
                continue
            flags += [f"--program={self.programs / 'edic-train'}", f"--device={self.device}"]
            output = subprocess.check_output([sys.executable, ROOT / "benches/against_pytorch.py", *flags])
            self.report(work, json.loads(output))

    @contextmanager
    def server(self) -> Iterator[str]:
        flags = [
            "--listen=127.0.0.1:0",
            "--cache-size=0",
            f"--model={self.scratch / 'bundle'}",
            f"--device={self.device}",
        ]
        log = self.scratch / "server.log"
        with (
            log.open("w") as file,
            subprocess.Popen([self.programs / "edic", "serve", "--no-self-test", *flags], stderr=file) as server,
        ):
            try:
                while not (ready := re.search(r'ready on ([^\s"]+)"', log.read_text())):
                    if server.poll() is not None:
                        sys.exit("FAILED: the server did not start")
                    time.sleep(0.2)
                yield ready[1]
            finally:
                server.kill()
                sys.stderr.write(log.read_text())


def post(url: str, route: str, request: dict[str, Any]) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"{url}/v1/{route}", json.dumps(request).encode(), timeout=300) as reply:
        return json.load(reply)


def concurrently(url: str, route: str, requests: list[dict[str, Any]]) -> tuple[list[Any], float]:
    started = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        return list(pool.map(lambda request: post(url, route, request), requests)), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["agree", "train", "serve", "time"])
    parser.add_argument("--programs", type=Path, default=CUDA_BUILD, help="a folder or archive with both programs")
    parser.add_argument("--device", default="cuda")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--shape", choices=random_backbone.SHAPES, default="smollm2-360m", help="for random weights")
    source.add_argument("--backbone", type=Path, help="a folder with real weights")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        backbone = args.backbone.resolve() if args.backbone else scratch / args.shape
        if not args.backbone:
            random_backbone.write(args.shape, backbone)
        weights = "real" if args.backbone else f"random, in the shapes of {args.shape}"
        programs = args.programs.resolve()
        if not programs.is_dir():
            shutil.unpack_archive(programs, scratch)
            programs = scratch
        check = Check(programs, args.device, backbone, weights, scratch)
        for part in args.parts:
            getattr(check, part)()
    print("PASSED:", *args.parts)


if __name__ == "__main__":
    main()
