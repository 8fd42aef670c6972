"""The decoder against PyTorch, llama.cpp and the memory's bandwidth."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from benches.harness import ROOT, median_ms, show

AVX2 = {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "MKL_ENABLE_INSTRUCTIONS": "AVX2"}
PROMPT_TOKENS, STEPS = 128, 48


def report(*command: str | Path, **environment: str) -> Any:
    return json.loads(subprocess.check_output(command, env=os.environ | environment, stderr=subprocess.DEVNULL))


def against_pytorch(program: str, model: list[str], kernel: str) -> None:
    for work, flags, environment, other_kernel in [
        ("pass", [], {}, kernel.removesuffix("-int8")),
        ("pass", ["--precision=f32"], AVX2 | {"EDIC_KERNEL": "avx2-int8"}, "avx2"),
        ("train", ["--layers=20", "--sequences=4", "--tokens=256", "--precision=bf16"], {}, None),
    ]:
        command = [sys.executable, str(ROOT / "benches/against_pytorch.py"), work, f"--program={program}"]
        first = report(*command, *model, *flags, "--repeats=5", **environment)
        others = [report(program, "bench", work, *model, f"--kernel={other_kernel}")] if other_kernel else []
        theirs = {precision: round(ms) for precision, ms in first["pytorch_ms"].items()}
        for ours in [first, *others]:
            speedup = round(min(theirs.values()) / ours["median_ms"], 2)
            show(work=work, kernel=ours["kernel"], ms=round(ours["median_ms"]), pytorch_ms=theirs, over_pytorch=speedup)


def llama_cpp_rates(folder: Path) -> dict[int, float]:
    """Tokens a second with 8-bit weights, by the number of sequences, in the better of its two attentions."""
    rates: dict[int, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        whole, quantized = f"{scratch}/bf16.gguf", f"{scratch}/q8.gguf"
        subprocess.run([sys.executable, ROOT / "scripts/to_gguf.py", folder, whole], check=True)
        subprocess.run(["llama-quantize", whole, quantized, "Q8_0"], check=True, capture_output=True)
        for flash in ["on", "off"]:
            flags = (
                f"-c 4096 -npp {PROMPT_TOKENS} -ntg {STEPS} -npl 1,1,16 -fa {flash} -t {len(os.sched_getaffinity(0))}"
            )
            command = ["llama-batched-bench", "-m", quantized, *flags.split(), "--output-format", "jsonl"]
            for line in subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).splitlines():
                if line.startswith("{"):
                    row = json.loads(line)
                    rates[row["pl"]] = max(rates.get(row["pl"], 0), row["speed_tg"])
    return rates


def bytes_a_second() -> float:
    """How fast all the cores together read a gigabyte."""
    block = torch.ones(250_000_000)
    return 1e12 / min(median_ms(read, 7) for read in [block.sum, block.max, lambda: block.dot(block)])


def run(program: str, info: dict[str, Any]) -> None:
    model = [f"--backbone={info['backbone']}", f"--revision={info['revision']}"]
    against_pytorch(program, model, info["kernel"])
    folder = Path(snapshot_download(info["backbone"], revision=info["revision"], allow_patterns="config.json"))
    for sequences, theirs in llama_cpp_rates(folder).items():
        flags = [f"--sequences={sequences}", f"--tokens={PROMPT_TOKENS}", f"--repeats={STEPS}"]
        ours = report(program, "bench", "decode", *model, *flags)["tokens_per_second"]
        rates = {"tokens_a_second": round(ours), "llama_cpp": round(theirs), "over_llama_cpp": round(ours / theirs, 2)}
        show(work="decode", sequences=sequences, **rates)
        if sequences == 1:
            # A step reads each weight once, as one byte where the file has two.
            read, most = ours * (folder / "model.safetensors").stat().st_size / 2, bytes_a_second()
            show(gigabytes_a_second=round(read / 1e9, 1), memory=round(most / 1e9, 1), share=round(read / most, 2))
