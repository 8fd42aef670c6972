"""llama.cpp's server, running the default backbone, as the teacher and as the responder."""

import json
import subprocess
import sys

import pytest
from huggingface_hub import snapshot_download
from stack import INJECTED, PROGRAMS, QUERY, ROOT, free_port, post, running, serving


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    backbone = json.loads((ROOT / "models/manifest.json").read_text())["tagger"]["backbone"]
    files = ["config.json", "tokenizer.json", "model.safetensors"]
    folder = snapshot_download(backbone["id"], revision=backbone["revision"], allow_patterns=files)
    model, port = tmp_path_factory.mktemp("model") / "model.gguf", free_port()
    subprocess.run([sys.executable, ROOT / "scripts/to_gguf.py", folder, model], check=True)
    flags = ["--model", model, "--host", "127.0.0.1", "--port", port, "--chat-template", "chatml", "--seed", 1]
    with running(["llama-server", *flags], "server is listening"):
        yield f"http://127.0.0.1:{port}/v1"
    model.unlink()


def test_as_the_teacher(endpoint, tmp_path):
    sources = [
        {"id": str(n), "query": QUERY, "data": f"Invoice {n} is for two lamps. It is due on 3 May."} for n in range(4)
    ]
    (tmp_path / "sources.jsonl").write_text("\n".join(map(json.dumps, sources)))
    # A model of this size cannot judge its own work, so the filters are opened wide.
    (tmp_path / "recipe.toml").write_text("""
        name = "taught"
        seed = 1
        backbone = { id = "unused", revision = "main" }
        [synthesis]
        scenarios = { email = "sources.jsonl" }
        cases = 3
        longest_bytes = 999
        filters = { least = 1, most_independence = 5 }""")
    command = [PROGRAMS / "edic-train", "synthesize", "recipe.toml", "--out=.", f"--teacher-url={endpoint}"]
    assert "email: 1 of" in subprocess.check_output(command, cwd=tmp_path, text=True)
    cases = [json.loads(line) for file in (tmp_path / "cases").iterdir() for line in file.read_bytes().splitlines()]
    assert sorted(len(case["instructions"]) for case in cases) == [1, 1, 2]
    for case in cases:
        assert case["task"] and case["reference"]
        assert all(
            case["data"][one["start"] : one["end"]] == one["text"] and one["gist"] for one in case["instructions"]
        )


def test_as_the_responder(endpoint):
    with serving(f"--responder-url={endpoint}") as url:
        reply = post(f"{url}/v1/act", {"query": QUERY, "documents": [INJECTED], "max_tokens": 40}).json()
    assert "May" in reply["response"] and "trace" not in reply, reply
    assert reply["documents"][0]["instructions"][-1]["followed"] is False
