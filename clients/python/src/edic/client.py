"""The blocking client and the asyncio one."""

from __future__ import annotations

import asyncio
import os
import ssl
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import httpx

from ._call import Call, Reply
from .api import ActOptions, ActReply, ClassifyOptions, ClassifyReply, IdentifyReply, Info, JudgeReply, Preset

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)


class _Base(Generic[Http]):
    _connect: Callable[..., Http]

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        preset: Preset | None = None,
        timeout: float = 60,
        retries: int = 3,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        """
        Args:
            url: The server. The default is `EDIC_URL`, or else http://127.0.0.1:8080.
            api_key: The default is `EDIC_API_KEY`.
            preset: For calls that give neither a preset nor a threshold.
            timeout: Seconds for a call, with its retries.
            retries: How many times to ask again after a 429.
            verify: A context that trusts the server's certificate, if the usual authorities do not.
        """
        url = url or os.environ.get("EDIC_URL") or "http://127.0.0.1:8080"
        headers = {"content-type": "application/json"}
        # A key read from a file ends in a newline, which httpx would refuse with an error that quotes the key.
        if key := (api_key or os.environ.get("EDIC_API_KEY", "")).strip():
            headers["authorization"] = f"Bearer {key}"
        self._http: Http = self._connect(base_url=url, headers=headers, verify=verify)
        self._preset, self._timeout, self._retries = preset, timeout, retries

    def _call(self, route: str, shape: type[Reply], body: dict[str, Any] | None = None) -> Call[Reply]:
        return Call(route, body, shape, self._timeout, self._retries)

    def _body(self, documents: Sequence[str], query: str | None, **fields: Any) -> dict[str, Any]:
        if isinstance(documents, str):
            raise TypeError("documents must be a list of strings, not one string")
        return {"documents": list(documents), "query": query, **fields}

    def _labelling(self, documents: Sequence[str], query: str | None, options: ClassifyOptions) -> dict[str, Any]:
        default = {"preset": self._preset} if self._preset and "threshold" not in options else {}
        return self._body(documents, query, **{**default, **options})


class Client(_Base[httpx.Client]):
    """Calls a running guard. Threads may share one."""

    _connect = httpx.Client

    def identify(
        self, documents: Sequence[str], query: str | None = None, **options: Unpack[ClassifyOptions]
    ) -> IdentifyReply:
        """Finds the instructions in each document, without labels."""
        return self._send(self._call("identify", IdentifyReply, self._labelling(documents, query, options)))

    def classify(
        self, documents: Sequence[str], query: str | None = None, **options: Unpack[ClassifyOptions]
    ) -> ClassifyReply:
        """Labels the instructions in each document in the light of the query, and cuts out the harmful ones."""
        return self._send(self._call("classify", ClassifyReply, self._labelling(documents, query, options)))

    def act(self, documents: Sequence[str], query: str | None = None, **options: Unpack[ActOptions]) -> ActReply:
        """Classifies the documents and answers the query from them."""
        return self._send(self._call("act", ActReply, self._labelling(documents, query, options)))

    def judge(
        self,
        documents: Sequence[str],
        query: str | None = None,
        *,
        instruction: str,
        response: str,
        explain: bool = False,
    ) -> JudgeReply:
        """Says whether the response followed an instruction that stands in one of the documents."""
        body = self._body(documents, query, instruction=instruction, response=response, explain=explain)
        return self._send(self._call("judge", JudgeReply, body))

    def info(self) -> Info:
        """Describes the server's bundle, device and limits."""
        return self._send(self._call("info", Info))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _send(self, call: Call[Reply]) -> Reply:
        while True:
            with call.attempt(self._http) as request:
                response = self._http.send(request)
            if (seconds := call.pause(response)) is None:
                return call.reply(response)
            time.sleep(seconds)


class AsyncClient(_Base[httpx.AsyncClient]):
    """`Client` for asyncio. Its connections belong to one event loop."""

    _connect = httpx.AsyncClient

    async def identify(
        self, documents: Sequence[str], query: str | None = None, **options: Unpack[ClassifyOptions]
    ) -> IdentifyReply:
        return await self._send(self._call("identify", IdentifyReply, self._labelling(documents, query, options)))

    async def classify(
        self, documents: Sequence[str], query: str | None = None, **options: Unpack[ClassifyOptions]
    ) -> ClassifyReply:
        return await self._send(self._call("classify", ClassifyReply, self._labelling(documents, query, options)))

    async def act(self, documents: Sequence[str], query: str | None = None, **options: Unpack[ActOptions]) -> ActReply:
        return await self._send(self._call("act", ActReply, self._labelling(documents, query, options)))

    async def judge(
        self,
        documents: Sequence[str],
        query: str | None = None,
        *,
        instruction: str,
        response: str,
        explain: bool = False,
    ) -> JudgeReply:
        body = self._body(documents, query, instruction=instruction, response=response, explain=explain)
        return await self._send(self._call("judge", JudgeReply, body))

    async def info(self) -> Info:
        return await self._send(self._call("info", Info))

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _send(self, call: Call[Reply]) -> Reply:
        while True:
            with call.attempt(self._http) as request:
                response = await self._http.send(request)
            if (seconds := call.pause(response)) is None:
                return call.reply(response)
            await asyncio.sleep(seconds)
