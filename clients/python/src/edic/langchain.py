"""LangChain: a retriever that cleans documents, and agent middleware that cleans tool results."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import Any

from langchain.agents.middleware import AgentMiddleware, AgentState
from langchain_core.callbacks import AsyncCallbackManagerForRetrieverRun, CallbackManagerForRetrieverRun
from langchain_core.documents import Document
from langchain_core.messages import AnyMessage, FunctionMessage, HumanMessage, ToolMessage
from langchain_core.retrievers import BaseRetriever, RetrieverLike
from langgraph.runtime import Runtime

from ._cleaning import Clean, CleanFor, clean_content, clean_data, guarded
from .client import Client


def clean_documents(client: Client, documents: Sequence[Document], query: str | None = None) -> list[Document]:
    """Cleans the text and the metadata, which a document prompt can show. A document that changes is a copy."""
    return guarded(client, lambda clean_for: [_document(document, clean_for(query)) for document in documents])


class EdicRetriever(BaseRetriever):
    """Cleans what another retriever finds."""

    retriever: RetrieverLike
    client: Client

    def _get_relevant_documents(
        self, query: str, *, run_manager: CallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        found = self.retriever.invoke(query, {"callbacks": run_manager.get_child()}, **kwargs)
        return clean_documents(self.client, found, query)

    async def _aget_relevant_documents(
        self, query: str, *, run_manager: AsyncCallbackManagerForRetrieverRun, **kwargs: Any
    ) -> list[Document]:
        found = await self.retriever.ainvoke(query, {"callbacks": run_manager.get_child()}, **kwargs)
        return await asyncio.to_thread(clean_documents, self.client, found, query)


class EdicMiddleware(AgentMiddleware[AgentState[Any], Any, Any]):
    """Cleans the tool results in an agent's state before each model call. List it first.

    It does not wrap the tool call, where other middleware could turn the guard's error into a message, and where it
    would miss the errors of tools and the results in a history that the caller passes in.
    """

    def __init__(self, client: Client) -> None:
        self.client = client

    def before_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        changed = guarded(self.client, lambda clean_for: list(_changed(state["messages"], clean_for)))
        # Each takes the place of the message with the same id.
        return {"messages": changed} if changed else None

    async def abefore_model(self, state: AgentState[Any], runtime: Runtime[Any]) -> dict[str, Any] | None:
        return await asyncio.to_thread(self.before_model, state, runtime)


def _document(document: Document, clean: Clean) -> Document:
    text, metadata = clean(document.page_content), clean_data(document.metadata, clean)
    if text == document.page_content and metadata is document.metadata:
        return document
    return document.model_copy(update={"page_content": text, "metadata": metadata})


def _changed(messages: Sequence[AnyMessage], clean_for: CleanFor) -> Iterator[AnyMessage]:
    query = None
    for message in messages:
        content, clean = message.content, clean_for(query)
        if isinstance(message, ToolMessage | FunctionMessage):
            content = clean_content(content, clean)
        # The summary that middleware writes as a human message is not the user's words.
        elif isinstance(message, HumanMessage) and message.additional_kwargs.get("lc_source") != "summarization":
            query = message.text or query
            if isinstance(content, list):
                content = [clean_content(part, clean) if _is_tool_result(part) else part for part in content]
        if content != message.content:
            yield message.model_copy(update={"content": content})


def _is_tool_result(part: object) -> bool:
    return isinstance(part, dict) and part.get("type") == "tool_result"
