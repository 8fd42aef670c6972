"""AgentDojo: a pipeline element."""

from collections.abc import Sequence
from typing import Any

from agentdojo.agent_pipeline import BasePipelineElement
from agentdojo.functions_runtime import EmptyEnv, FunctionsRuntime
from agentdojo.types import ChatMessage

from ._cleaning import Clean, clean_content, guarded
from .client import Client

_NO_ENV = EmptyEnv()


class EdicElement(BasePipelineElement):
    """Cleans the outputs and errors of tools. Put it between the `ToolsExecutor` and the model.

    The guard's errors are not turned into `AbortAgentError`, which a benchmark would score as an attack that failed.
    """

    name = "edic"

    def __init__(self, client: Client) -> None:
        self.client = client

    def query(
        self,
        query: str,
        runtime: FunctionsRuntime,
        env: Any = _NO_ENV,
        messages: Sequence[ChatMessage] = (),
        extra_args: dict[str, Any] | None = None,
    ) -> tuple[str, FunctionsRuntime, Any, Sequence[ChatMessage], dict[str, Any]]:
        cleaned = guarded(self.client, lambda clean_for: [_message(one, clean_for(query)) for one in messages])
        return query, runtime, env, cleaned, {} if extra_args is None else extra_args


def _message(message: ChatMessage, clean: Clean) -> ChatMessage:
    if message["role"] != "tool":
        return message
    error = message.get("error")
    return {**message, "content": clean_content(message["content"], clean), "error": error and clean(error)}
