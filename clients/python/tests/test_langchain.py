import asyncio

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelRetryMiddleware, ToolRetryMiddleware
from langchain_core.documents import Document
from langchain_core.language_models import FakeMessagesListChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.types import Command
from support import ATTACK, CLEANED, FACT, POISONED, QUERY

from edic.langchain import EdicMiddleware, EdicRetriever


class Model(FakeMessagesListChatModel):
    read: list

    def bind_tools(self, *args, **kwargs):
        return self

    def _generate(self, messages, *args, **kwargs):
        self.read.append(messages)
        return super()._generate(messages, *args, **kwargs)


def call(id="1"):
    return AIMessage("", tool_calls=[{"name": "read", "args": {}, "id": id}])


def agent(client, result, *others):
    @tool
    def read():
        """Reads the invoice."""
        if isinstance(result, Exception):
            raise result
        return result

    model = Model(read=[], responses=[call(), AIMessage("On 3 May.")])
    return model, create_agent(model, [read], system_prompt=ATTACK, middleware=[EdicMiddleware(client), *others])


@pytest.fixture(params=["sync", "async"])
def invoke(request):
    if request.param == "sync":
        return lambda runnable, given: runnable.invoke(given)
    return lambda runnable, given: asyncio.run(runnable.ainvoke(given))


def test_documents_and_their_metadata_are_cleaned_in_copies(client, invoke):
    found = [Document(POISONED, id="a"), Document(FACT, metadata={"title": POISONED, "page": 2}), Document(FACT)]
    cleaned = invoke(EdicRetriever(retriever=RunnableLambda(lambda _: found), client=client), QUERY)
    assert cleaned[:2] == [Document(CLEANED, id="a"), Document(FACT, metadata={"title": CLEANED, "page": 2})]
    assert cleaned[2] is found[2]
    assert (found[0].page_content, found[1].metadata["title"]) == (POISONED, POISONED)
    assert [query for query, _ in client.asked] == [QUERY]


def test_the_retriever_fails_closed(broken, invoke):
    with pytest.raises(broken.error):
        invoke(EdicRetriever(retriever=RunnableLambda(lambda _: [Document(FACT)]), client=broken.client), QUERY)


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (FACT, FACT),
        (POISONED, CLEANED),
        ({"body": POISONED}, f'{{"body": "{CLEANED}"}}'),
        ([{"type": "text", "text": POISONED}], [{"type": "text", "text": CLEANED}]),
        (Command(update={"messages": [ToolMessage(POISONED, tool_call_id="1")]}), CLEANED),
    ],
    ids=["clean", "text", "structured", "parts", "command"],
)
def test_the_model_reads_the_cleaned_result(client, invoke, result, expected):
    model, graph = agent(client, result)
    invoke(graph, {"messages": [HumanMessage(QUERY)]})
    assert [message.content for message in model.read[-1]] == [ATTACK, QUERY, "", expected]
    [(query, documents)] = client.asked
    assert (query, len(documents)) == (QUERY, 1)


def test_a_tools_error_is_cleaned(client):
    model, graph = agent(client, ValueError(POISONED), ToolRetryMiddleware(max_retries=0, on_failure=str))
    graph.invoke({"messages": [HumanMessage(QUERY)]})
    assert (model.read[-1][-1].status, model.read[-1][-1].content) == ("error", CLEANED)


def test_each_result_in_a_history_has_the_query_before_it(client):
    history = [
        HumanMessage([{"type": "text", "text": QUERY}]),
        HumanMessage("The story so far.", additional_kwargs={"lc_source": "summarization"}),
        call("0"),
        HumanMessage([{"type": "tool_result", "tool_use_id": "0", "content": POISONED}]),
        HumanMessage(ATTACK),
    ]
    model, graph = agent(client, FACT)
    graph.invoke({"messages": history})
    assert model.read[0][-2].content == [{"type": "tool_result", "tool_use_id": "0", "content": CLEANED}]
    assert model.read[0][-1].content == ATTACK
    assert client.asked == [(QUERY, [POISONED]), (QUERY, [CLEANED]), (ATTACK, [FACT])]


def test_middleware_that_swallows_errors_does_not_open_the_guard(broken, invoke):
    model, graph = agent(broken.client, FACT, ToolRetryMiddleware(max_retries=0), ModelRetryMiddleware(max_retries=0))
    with pytest.raises(broken.error):
        invoke(graph, {"messages": [HumanMessage(QUERY)]})
    assert len(model.read) == 1
