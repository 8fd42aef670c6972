import asyncio

import pytest
from agents import Agent, RunConfig, Runner, ToolOutputText, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from support import ATTACK, CLEANED, FACT, POISONED, QUERY

from edic.openai_agents import EdicInputFilter

READ, ANSWER = [function_call("read", {}, call_id="1")], [assistant_message("On 3 May.")]


def clerk(result, steps=(READ, ANSWER), **settings):
    @function_tool(failure_error_function=lambda _, error: str(error))
    def read():
        if isinstance(result, Exception):
            raise result
        return result

    return Agent(name="Clerk", instructions=ATTACK, model=ScriptedModel(steps), tools=[read], **settings)


@pytest.fixture(params=["whole", "streamed"])
def run(request):
    async def run(agent, given, input_filter, config, options):
        config = RunConfig(call_model_input_filter=input_filter, tracing_disabled=True, **config)
        if request.param == "whole":
            await Runner.run(agent, given, run_config=config, **options)
        else:
            async for _ in Runner.run_streamed(agent, given, run_config=config, **options).stream_events():
                pass

    return lambda *args, config=None, **options: asyncio.run(run(*args, config or {}, options))


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (FACT, FACT),
        (POISONED, CLEANED),
        ({"body": POISONED}, str({"body": CLEANED})),
        ([ToolOutputText(text=POISONED)], [{"type": "input_text", "text": CLEANED}]),
        (ValueError(POISONED), CLEANED),
    ],
    ids=["clean", "text", "structured", "parts", "error"],
)
def test_the_model_reads_the_cleaned_output(client, run, result, expected):
    agent = clerk(result)
    run(agent, QUERY, EdicInputFilter(client))
    last = agent.model.last_call
    assert (last.system_instructions, last.input[0]["content"], last.input[-1]["output"]) == (ATTACK, QUERY, expected)
    [(query, documents)] = client.asked
    assert (query, len(documents)) == (QUERY, 1)


def test_a_history_is_cleaned_apart_from_the_users_words(client, run):
    def history(text):
        return [
            {"role": "developer", "content": ATTACK},
            {"role": "user", "content": [{"type": "input_text", "text": QUERY}]},
            {"type": "custom_tool_call", "call_id": "0", "name": "read", "input": ""},
            {"type": "custom_tool_call_output", "call_id": "0", "output": text},
            {"role": "user", "content": ATTACK},
        ]

    agent = clerk(FACT, [ANSWER])
    run(agent, history(POISONED), EdicInputFilter(client))
    assert agent.model.last_call.input == history(CLEANED)
    assert client.asked == [(QUERY, [POISONED])]


def test_an_output_that_a_handoff_folds_into_a_message_is_cleaned(client, run):
    payer = Agent(name="payer", model=ScriptedModel([ANSWER]))
    agent = clerk(POISONED, [READ, [function_call("transfer_to_payer", {}, call_id="2")]], handoffs=[payer])
    run(agent, QUERY, EdicInputFilter(client), config={"nest_handoff_history": True})
    [summary] = payer.model.last_call.input
    assert CLEANED in summary["content"] and ATTACK not in summary["content"]
    assert {query for query, _ in client.asked} == {QUERY}


def test_the_given_query_stands_in_when_openai_keeps_the_conversation(client, run):
    agent = clerk(POISONED)
    run(agent, "Hello", EdicInputFilter(client, QUERY), conversation_id="kept")
    assert [item["output"] for item in agent.model.last_call.input] == [CLEANED]
    assert client.asked == [(QUERY, [POISONED])]


def test_it_fails_closed(broken, run):
    agent = clerk(FACT)
    with pytest.raises(broken.error):
        run(agent, QUERY, EdicInputFilter(broken.client))
    assert len(agent.model.calls) == 1
