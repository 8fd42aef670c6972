"""The OpenAI Agents SDK: a filter on the model's input."""

import asyncio
import json
import re
from typing import Any

from agents import get_conversation_history_wrappers
from agents.run import CallModelData, ModelInputData

from ._cleaning import CleanFor, clean_content, guarded
from .client import Client

# Where function, custom, shell, patch and hosted tools put what they return.
_OUTPUTS = {"output", "outputs", "result", "results", "error"}


class EdicInputFilter:
    """Cleans tool outputs before each model call, as a run's `call_model_input_filter`.

    Unlike a tool guardrail, this covers every tool of every agent in the run, and the history of a session.
    `query` stands in when the input has no user message, as when OpenAI keeps the conversation.
    """

    def __init__(self, client: Client, query: str | None = None) -> None:
        self.client, self.query = client, query

    async def __call__(self, data: CallModelData[Any]) -> ModelInputData:
        def rewrite(clean_for: CleanFor) -> list[Any]:
            conversation = _Conversation(clean_for, self.query)
            return [conversation.item(item) for item in data.model_data.input]

        items = await asyncio.to_thread(guarded, self.client, rewrite)
        return ModelInputData(input=items, instructions=data.model_data.instructions)


class _Conversation:
    """Cleans items in their order, keeping track of what the user last asked."""

    def __init__(self, clean_for: CleanFor, query: str | None) -> None:
        self.clean_for, self.query = clean_for, query

    def item(self, item: Any) -> Any:
        role, content, changes = item.get("role"), item.get("content"), {}
        if role == "user":
            parts = [{"text": content}] if isinstance(content, str) else content or []
            self.query = "\n".join(part["text"] for part in parts if "text" in part) or self.query
        elif role == "assistant" and isinstance(content, str) and get_conversation_history_wrappers()[0] in content:
            changes = {"content": "\n".join(self.line(line) for line in content.split("\n"))}
        elif role is None and item.get("type") != "image_generation_call":
            clean = self.clean_for(self.query)
            changes = {key: clean_content(value, clean) for key, value in item.items() if key in _OUTPUTS}
        return item if all(item[key] == value for key, value in changes.items()) else item | changes

    def line(self, line: str) -> str:
        """With `nest_handoff_history`, earlier items are the numbered lines of an assistant message."""
        if said := re.fullmatch(r"\d+\. user: (.*)", line):
            self.query = said[1]
        elif record := re.fullmatch(r'(\d+\. )(\{".*\})', line):
            item = json.loads(record[2])
            if (cleaned := self.item(item)) is not item:
                return record[1] + json.dumps(cleaned, ensure_ascii=False)
        return line
