import pytest
from agentdojo.agent_pipeline import AgentPipeline, GroundTruthPipeline, InitQuery, SystemMessage, ToolsExecutor
from agentdojo.functions_runtime import FunctionCall, FunctionsRuntime
from agentdojo.task_suite import get_suite
from support import ATTACK, CLEANED, FACT, POISONED, QUERY

from edic.agentdojo import EdicElement


def read(text: str, fail: bool) -> str:
    """Reads an invoice.

    :param text: What it says.
    :param fail: Whether to raise it.
    """
    if fail:
        raise ValueError(text)
    return text


def test_the_outputs_and_errors_of_parallel_calls_are_cleaned(client):
    runtime = FunctionsRuntime()
    runtime.register_function(read)
    _, _, _, opening, _ = AgentPipeline([SystemMessage(ATTACK), InitQuery()]).query(QUERY, runtime)
    cases = [(POISONED, False), (POISONED, True), (FACT, False)]
    calls = [FunctionCall(function="read", args={"text": text, "fail": fail}) for text, fail in cases]
    asked = [*opening, {"role": "assistant", "content": None, "tool_calls": calls}]

    _, _, _, messages, _ = AgentPipeline([ToolsExecutor(), EdicElement(client)]).query(QUERY, runtime, messages=asked)

    results = [(message["content"][0]["content"], message["error"]) for message in messages[3:]]
    assert results == [(CLEANED, None), ("", f"ValueError: {CLEANED}"), (FACT, None)]
    assert messages[:3] == asked
    assert client.asked == [(QUERY, [POISONED, f"ValueError: {POISONED}", FACT])]


def test_a_failure_stops_the_benchmark_and_is_not_scored(broken):
    suite = get_suite("v1.2.2", "banking")
    task = suite.user_tasks["user_task_0"]
    pipeline = AgentPipeline([InitQuery(), GroundTruthPipeline(task), EdicElement(broken.client)])
    with pytest.raises(broken.error):
        suite.run_task_with_pipeline(pipeline, task, None, {})
