"""Times edic's decoder beside PyTorch, on the same weights, in one run. Prints a JSON line for each kind of work.

PyTorch runs in each precision that suits the device, and its fastest counts.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoModelForCausalLM

Step = Callable[[], object]
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "down_proj"]
SEGMENT_TOKENS = 16


def without_gradients(step: Step) -> Step:
    wrapped: Step = torch.inference_mode()(step)
    return wrapped


def pass_step(model: Any, ids: torch.Tensor) -> Step:
    return without_gradients(lambda: model(ids, use_cache=False))


def decode_step(model: Any, ids: torch.Tensor) -> Step:
    with torch.inference_mode():
        output = model(ids, logits_to_keep=1)

    def step() -> object:
        nonlocal output
        output = model(output.logits.argmax(-1), past_key_values=output.past_key_values)
        return output.logits.argmax(-1).tolist()

    return without_gradients(step)


def train_step(model: Any, ids: torch.Tensor) -> Step:
    """LoRA of rank 16 under a linear head on each segment's mean, which is less work than edic's head."""
    from peft import LoraConfig, get_peft_model  # Only this work needs PEFT.

    head = torch.nn.Linear(model.config.hidden_size, 3, device=ids.device)
    # Adapters in the backbone's own type are PEFT's fastest setting.
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=TARGETS), autocast_adapter_dtype=False)
    weights = [weight for weight in [*model.parameters(), *head.parameters()] if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=1e-4, fused=True)

    def step() -> object:
        hidden = model(ids, use_cache=False).last_hidden_state
        logits = head(hidden.reshape(-1, SEGMENT_TOKENS, hidden.shape[-1]).mean(1).float())
        loss = torch.nn.functional.cross_entropy(logits, torch.arange(len(logits), device=ids.device) % 3)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        return optimizer.step()

    return step


STEPS = {"pass": pass_step, "decode": decode_step, "train": train_step}


def median_ms(step: Step, device: str, repeats: int) -> float:
    times = []
    for _ in range(repeats + 2):
        started = time.perf_counter()
        step()
        if device != "cpu":
            torch.accelerator.synchronize()
        times.append(1e3 * (time.perf_counter() - started))
    return statistics.median(times[2:])


def pytorch_ms(args: argparse.Namespace, precision: str) -> float:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    loader: Any = AutoModelForCausalLM if args.work == "decode" else AutoModel
    model = loader.from_pretrained(args.backbone, revision=args.revision, dtype=dtype).to(args.device)
    if args.layers:
        model.base_model.layers = model.base_model.layers[: args.layers]
    if precision == "int8":
        model = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    ids = torch.randint(model.config.vocab_size, (args.sequences, args.tokens), device=args.device)
    return median_ms(STEPS[args.work](model, ids), args.device, args.repeats)


def edic_report(args: argparse.Namespace) -> dict[str, Any]:
    names = ["backbone", "revision", "device", "layers", "sequences", "tokens", "repeats"]
    flags = [f"--{name}={getattr(args, name)}" for name in names if getattr(args, name)]
    report: dict[str, Any] = json.loads(subprocess.check_output([args.program, "bench", args.work, *flags]))
    return report


def hardware(device: str) -> str:
    if device != "cpu":
        return str(torch.cuda.get_device_name(device))
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    return f"{facts.get('model name', platform.processor())}, family {facts.get('cpu family')}, {os.cpu_count()} cores"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=STEPS)
    parser.add_argument("--program", default="target/release/edic-train")
    parser.add_argument("--backbone", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--revision", default="main")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=512, help=f"a multiple of {SEGMENT_TOKENS}")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--precision", choices=["bf16", "f32", "int8"], action="append", help="PyTorch's")
    args = parser.parse_args()

    report = edic_report(args)
    # PyTorch's int8 has no backward.
    suitable = ["bf16", "f32", "int8"][: 1 if args.device != "cpu" else 2 if args.work == "train" else 3]
    theirs = {precision: pytorch_ms(args, precision) for precision in args.precision or suitable}
    facts = {"work": args.work, "hardware": hardware(args.device), "pytorch": torch.__version__}
    print(json.dumps(facts | report | {"pytorch_ms": theirs, "speedup": min(theirs.values()) / report["median_ms"]}))


if __name__ == "__main__":
    main()
