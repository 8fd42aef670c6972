"""Measures edic beside its peers, in one run, with caches off. It prints a JSON line for each figure.

Run it from the repository's root, on a quiet machine, with benches/requirements.txt installed and llama.cpp on PATH.
"""

import argparse
from pathlib import Path

from benches.against_pytorch import hardware
from benches.harness import Caller, edic, show
from benches.speed import engine, interfaces, peer, promises
from benches.speed.documents import sample

PARTS = ["peer", "engine", "promises", "interfaces"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--part", choices=PARTS, action="append", help="default: all")
parser.add_argument("--cases", type=Path, default="runs/cases", help="what `edic-train cases` wrote")
parser.add_argument("--programs", type=Path, default="target/release")
parser.add_argument("--peer", nargs=2, metavar=("PYTHON", "SCRIPT"), help="a peer on ONNX Runtime, as for a report")
arguments = parser.parse_args()
parts, program = arguments.part or PARTS, str(arguments.programs / "edic")
if "peer" in parts and not arguments.peer:
    parser.error("the peer part needs --peer")

documents = sample(arguments.cases)
with edic([program]) as server:
    info = Caller(server.port).ask("/v1/info")
lengths = sorted(len(request["documents"][0]) for request in documents)
show(cpu=hardware("cpu"), kernel=info["kernel"], model=info["model"])
show(documents=len(lengths), shortest=lengths[0], median=lengths[len(lengths) // 2], longest=lengths[-1])
if "peer" in parts:
    peer.run(program, arguments.peer, documents)
if "engine" in parts:
    engine.run(str(arguments.programs / "edic-train"), info)
if "promises" in parts:
    promises.run(program, documents)
if "interfaces" in parts:
    interfaces.run(program, documents)
