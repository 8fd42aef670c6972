"""The manual's examples that call a server or scan a file, run as they are written."""

import json
import os
import re
import subprocess

import pytest
import yaml
from stack import CLEANED, EDIC, HARMLESS, INJECTED, PROGRAMS, ROOT, running


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def shell(command, check=False, **options):
    environment = os.environ | {"PATH": f"{PROGRAMS}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    return subprocess.run(command, shell=True, check=check, capture_output=True, text=True, env=environment, **options)


@pytest.fixture(scope="module")
def call():
    with running([EDIC, "serve", "--listen=127.0.0.1:0"], r'ready on http://([^"]+)"') as address:

        def call(page, route):
            [block] = [block for block in blocks(page, "sh") if route in block]
            return json.loads(shell(block.replace("127.0.0.1:8080", address[1]), check=True).stdout)

        yield call


def test_the_readmes_request_gets_the_readmes_reply(call):
    def without_scores(reply):
        return re.sub(r'"score": [\d.e-]+, "uncertain": \w+', "", json.dumps(reply["documents"])), reply["model"]

    [shown] = blocks("README.md", "json")
    assert without_scores(call("README.md", "/v1/classify")) == without_scores(json.loads(shown))


def test_act_judge_and_grpc(call):
    assert "3 May" in call("docs/responses.md", "/v1/act")["response"]
    assert call("docs/responses.md", "/v1/judge")["followed"] is True
    assert call("docs/api.md", "grpcurl")["documents"][0]["verdict"] == "clean"


def test_scanning(tmp_path):
    (tmp_path / "corpus").mkdir()
    for name in ["mail.txt", "page.html", "corpus/a.txt"]:
        (tmp_path / name).write_text(INJECTED)
    for name in ["results.json", "passages.jsonl"]:
        (tmp_path / name).write_text(json.dumps({"text": HARMLESS}))
    [block] = [block for block in blocks("docs/running.md", "sh") if block.startswith("edic scan")]
    assert [shell(line, cwd=tmp_path).returncode for line in block.splitlines()] == [1, 1, 1]
    assert (tmp_path / "cleaned/corpus/a.txt").read_text() == CLEANED


def test_the_litellm_settings_are_those_that_are_tested():
    [shown] = blocks("docs/integrations.md", "yaml")
    tested = yaml.safe_load((ROOT / "deploy/litellm/config.yaml").read_text())
    assert yaml.safe_load(shown) == {"guardrails": tested["guardrails"]}
