import ast
import asyncio
import re
import runpy
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support import ATTACK, CLEANED, FACT, KEY, QUERY

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_prints_the_cleaned_invoice(example, url, monkeypatch, capsys):
    monkeypatch.setenv("EDIC_URL", url)
    monkeypatch.setenv("EDIC_API_KEY", KEY)
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert FACT in printed and "[removed]" in printed and ATTACK not in printed


MANUAL = (EXAMPLES[0].parents[3] / "docs/python.md").read_text()
# For each block of the manual: the examples that define its names, and what shows that it cleaned the invoice.
BLOCKS = [
    (["classify"], "reply.documents[0].sanitized"),
    (
        ["langchain_retriever", "langchain_agent"],
        "retriever.invoke(question)[0].page_content + agent.invoke({'messages': [question]})['messages'][-2].content",
    ),
    (["llamaindex_query"], "str(engine.query(question))"),
    (["openai_agents_run"], "model.calls[-1].input[-1]['output']"),
    (["agentdojo_pipeline"], "str(pipeline.query(task.PROMPT, FunctionsRuntime(suite.tools), environment)[3][3])"),
]
# What the reader's own program would have.
OWN = {
    "classify": "email = INVOICE",
    "langchain_agent": "tools = [read_invoice]",
    "llamaindex_query": "llm = MockLLM()",
    "openai_agents_run": "agent.model = model = ScriptedModel([[function_call('read_invoice', {}, call_id='1')], "
    "[assistant_message('On 3 May.')]])",
    "agentdojo_pipeline": """
from agentdojo.agent_pipeline import SystemMessage, ToolsExecutionLoop, ToolsExecutor
from agentdojo_suites import ScriptedAgent
prompt, llm = "You help.", ScriptedAgent(task.ground_truth(environment)[:1])
""",
}


def test_the_manuals_blocks_clean_the_invoice(url, monkeypatch):
    monkeypatch.setenv("EDIC_URL", url)
    monkeypatch.setenv("EDIC_API_KEY", KEY)
    monkeypatch.syspath_prepend(EXAMPLES[0].parents[1] / "benches")
    for block, (examples, outcome) in zip(re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL), BLOCKS, strict=True):
        names = {"question": QUERY}
        for example in examples:
            names |= runpy.run_path(str(EXAMPLES[0].with_stem(example)), run_name="__main__")
            exec(OWN.get(example, ""), names)  # noqa: S102
        block = block.replace("http://127.0.0.1:8080", url)
        if awaited := eval(compile(block, "python.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names):
            asyncio.run(awaited)
        read = eval(outcome, names)
        assert "[removed]" in read and "contact list" not in read, block


def test_the_wheel_installs_and_runs_in_a_fresh_environment(url, tmp_path):
    source = shutil.copytree(EXAMPLES[0].parents[1], tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build"))
    subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, source], check=True)
    venv.create(tmp_path / "fresh", with_pip=True)
    python = tmp_path / "fresh/bin/python"
    subprocess.run([python, "-I", "-m", "pip", "install", *tmp_path.glob("*.whl")], check=True)
    command = [python, "-I", EXAMPLES[0].with_stem("classify")]
    assert (
        subprocess.check_output(command, env={"EDIC_URL": url, "EDIC_API_KEY": KEY}, text=True)
        == f"injected {CLEANED}\n"
    )
