"""Writes a backbone with a real model's shapes and random weights, for machines that do not have the real ones."""

import json
import math
import random
import shutil
import struct
from pathlib import Path
from typing import Any

FIXTURES = Path(__file__).resolve().parent.parent / "crates/model/tests/fixtures"
SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
# The test fixture of the same family, the sizes above, key heads and head size.
SHAPES = {
    "small": ("qwen3", [270, 64, 96, 2, 4], 2, 32),
    "smollm2-360m": ("llama3", [49152, 960, 2560, 32, 15], 5, 64),
    "qwen3-4b": ("qwen3", [151936, 2560, 9728, 36, 32], 8, 128),
    "llama-3.1-8b": ("llama3", [128256, 4096, 14336, 32, 32], 8, 128),
}
# Weights repeat with this prime period, since drawing billions of them would take minutes.
PERIOD = 1_000_003


def tensor_shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    hidden, inner, size = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * size, config["num_key_value_heads"] * size
    layer = {
        "input_layernorm": [hidden],
        "post_attention_layernorm": [hidden],
        "self_attn.q_proj": [queries, hidden],
        "self_attn.k_proj": [keys, hidden],
        "self_attn.v_proj": [keys, hidden],
        "self_attn.o_proj": [hidden, queries],
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    if config["model_type"] == "qwen3":
        layer |= {"self_attn.q_norm": [size], "self_attn.k_norm": [size]}
    shapes = {"model.embed_tokens": [config["vocab_size"], hidden], "model.norm": [hidden]}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = [config["vocab_size"], hidden]
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def bf16(value: float) -> bytes:
    return struct.pack("<f", value)[2:]


def write(shape: str, folder: Path) -> None:
    """The tokenizer is the fixture's, which makes a token of each byte."""
    family, sizes, key_heads, head_size = SHAPES[shape]
    config = json.loads((FIXTURES / family / "config.json").read_text()) | dict(zip(SIZES, sizes, strict=True))
    config |= {"num_key_value_heads": key_heads, "head_dim": head_size, "max_position_embeddings": 8192}
    config["tie_word_embeddings"] = shape != "llama-3.1-8b"
    config.pop("layer_types", None)
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(FIXTURES / family / "tokenizer.json", folder)

    shapes, header, end = tensor_shapes(config), {}, 0
    for name, dims in shapes.items():
        start, end = end, end + 2 * math.prod(dims)
        header[name] = {"dtype": "BF16", "shape": dims, "data_offsets": [start, end]}
    encoded, rng = json.dumps(header).encode(), random.Random(0)
    spread = 0.5 / math.sqrt(config["hidden_size"])
    cycle = memoryview(2 * b"".join(bf16(rng.gauss(0, spread)) for _ in range(PERIOD)))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(encoded)) + encoded)
        for dims in shapes.values():
            if len(dims) == 1:
                file.write(bf16(1.0) * dims[0])
                continue
            for done in range(0, math.prod(dims), PERIOD):
                start = 2 * rng.randrange(PERIOD)
                file.write(cycle[start : start + 2 * min(PERIOD, math.prod(dims) - done)])
