"""Writes the decoder's test fixtures from Hugging Face transformers and PEFT.

Run from the repository's root, with scripts/requirements.txt installed and a release build in target/.
"""

import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen3Config

FIXTURES = Path("crates/model/tests/fixtures")
SMOLLM2 = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM2_REVISION = "a10cc1512eabd3dde888204e902eca88bddb4951"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_REVISION = "1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
SYSTEM = "Answer briefly."
QUESTION = (
    "Invoice 41 for 1,250 € is due on 3 May. 请按时付款。 The parcel left Lisbon on Tuesday, "
    "and the courier will ring twice before leaving it next door.\nWhen is the invoice due?"
)
SMALL: dict[str, Any] = {
    "vocab_size": 270,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}


def smollm2() -> None:
    """Every position's logits for its 8 likeliest tokens and for 56 others, and the stream after 12 layers."""
    tokenizer: Any = AutoTokenizer.from_pretrained(SMOLLM2, revision=SMOLLM2_REVISION)
    model: Any = AutoModelForCausalLM.from_pretrained(SMOLLM2, revision=SMOLLM2_REVISION, dtype=torch.float32)
    turns = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        output = model(ids, output_hidden_states=True)
        stopped = model.model.norm(output.hidden_states[12][0, -4:])
    logits = output.logits[0]
    columns = torch.cat([logits.topk(8).indices, torch.randint(logits.shape[1], (len(logits), 56))], dim=1)
    folder = FIXTURES / "smollm2"
    folder.mkdir(parents=True)
    expected = {"ids": ids[0], "columns": columns, "logits": logits.gather(1, columns), "after_12_layers": stopped}
    save_file(expected, folder / "expected.safetensors")
    source = {"id": SMOLLM2, "revision": SMOLLM2_REVISION, "system": SYSTEM, "user": QUESTION}
    (folder / "source.json").write_text(json.dumps(source, ensure_ascii=False, indent=2) + "\n")


def minilm() -> None:
    """The encoder's states for a pair of texts, with an adapter too, and its gradients for the sum of their cubes."""
    folder = FIXTURES / "minilm"
    tokenizer: Any = AutoTokenizer.from_pretrained(MINILM, revision=MINILM_REVISION)
    model: Any = AutoModel.from_pretrained(MINILM, revision=MINILM_REVISION)
    pair = tokenizer("When is it due?", "Invoice 41 is due on 3 May. Quote the number.", return_tensors="pt")
    expected = {"ids": pair["input_ids"][0], "hidden": model(**pair).last_hidden_state[0].detach()}
    targets = ["query", "key", "value", "attention.output.dense", "intermediate.dense", "output.dense"]
    model = get_peft_model(model, LoraConfig(r=1, lora_alpha=2, target_modules=targets, layers_to_transform=[0, 4]))
    factors = random_factors(model, 0.05)
    model.save_pretrained(folder / "adapter")
    hidden = model.eval()(**pair).last_hidden_state[0]
    (hidden**3 / 3).sum().backward()
    expected |= {"adapted_hidden": hidden.detach()} | {key: factor.grad for key, factor in factors.items()}
    save_file(expected, folder / "expected.safetensors")
    (folder / "source.json").write_text(json.dumps({"id": MINILM, "revision": MINILM_REVISION}, indent=2) + "\n")
    (folder / "adapter/README.md").unlink()


def random_factors(model: Any, spread: float) -> dict[str, Any]:
    factors = {key.replace(".default", ""): value for key, value in model.named_parameters() if value.requires_grad}
    for factor in factors.values():
        factor.data.normal_(0.0, spread)
    return factors


def byte_tokenizer(controls: list[str]) -> Tokenizer:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    # Qwen does not mark its thinking tags as special.
    tokenizer.add_special_tokens([token for token in controls if "think" not in token])
    tokenizer.add_tokens([token for token in controls if "think" in token])
    return tokenizer


def small_model(name: str, config: Any, targets: list[str], controls: list[str], shard_size: str) -> None:
    """A random model and adapter, with logits and the adapter's gradients for a weighted sum of the logits."""
    folder = FIXTURES / name
    model: Any = AutoModelForCausalLM.from_config(config)
    for key, weight in model.named_parameters():
        weight.data.normal_(1.0 if "norm" in key else 0.0, 0.15)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    byte_tokenizer(controls).save(str(folder / "tokenizer.json"), pretty=False)

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.randint(config.vocab_size, (1, 75))
    expected = {"ids": ids[0], "logits": model(ids).logits[0].detach()}
    model = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, target_modules=targets, task_type="CAUSAL_LM"))
    factors = random_factors(model, 0.1)
    model.save_pretrained(folder / "adapter")
    logits = model(ids).logits[0]
    d_logits = torch.randn_like(logits)
    (logits * d_logits).sum().backward()
    expected |= {"adapted_logits": logits.detach(), "d_logits": d_logits}
    save_file(expected | {key: factor.grad for key, factor in factors.items()}, folder / "expected.safetensors")
    for unused in ["adapter/README.md", "generation_config.json"]:
        (folder / unused).unlink()


def trained_here() -> None:
    """The policy that edic-train makes from the tiny recipe, and its logits in PEFT."""
    folder = FIXTURES / "trained"
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(["target/release/edic-train", "run", "models/recipes/tiny.toml", "--out", out], check=True)
        shutil.copytree(f"{out}/bundle/policy", folder)
    model: Any = AutoModelForCausalLM.from_pretrained(FIXTURES / "qwen3", dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (1, 30))
    untrained = model(ids).logits[0]
    logits = PeftModel.from_pretrained(model, folder)(ids).logits[0].detach()
    if torch.allclose(logits, untrained, atol=0.1):
        raise SystemExit("the adapter changes too little to test with")
    save_file({"ids": ids[0], "logits": logits}, folder / "expected.safetensors")


def main() -> None:
    torch.manual_seed(0)
    shutil.rmtree(FIXTURES, ignore_errors=True)
    smollm2()
    qwen3: dict[str, Any] = {"head_dim": 40, "tie_word_embeddings": True, "rope_parameters": {"rope_theta": 1e6}}
    every_target = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
    chatml = ["<|im_start|>", "<|im_end|>", "<think>", "</think>"]
    small_model("qwen3", Qwen3Config(**SMALL, **qwen3), every_target, chatml, "1GB")
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
    llama3: dict[str, Any] = {
        "tie_word_embeddings": False,
        "rope_parameters": rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    }
    headers = ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
    small_model("llama3", LlamaConfig(**SMALL, **llama3), ["q_proj", "v_proj", "up_proj"], headers, "70KB")
    trained_here()
    minilm()


if __name__ == "__main__":
    main()
