"""One call from request to reply, without the I/O, so that both clients share it."""

import json
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Generic, Literal, TypeVar, get_args, get_origin

import httpx

from .errors import InvalidRequest, MalformedReply, Overloaded, StatusError, TimedOut, Unauthorized, Unreachable

Reply = TypeVar("Reply")

_ERRORS = {400: InvalidRequest, 401: Unauthorized, 413: InvalidRequest, 422: InvalidRequest, 429: Overloaded}


class Call(Generic[Reply]):
    def __init__(
        self, route: str, body: Mapping[str, Any] | None, shape: type[Reply], timeout: float, retries: int
    ) -> None:
        self._route, self._body, self._shape = route, body, shape
        self._timeout, self._deadline, self._retries = timeout, time.monotonic() + timeout, retries

    @contextmanager
    def attempt(self, http: httpx.Client | httpx.AsyncClient) -> Iterator[httpx.Request]:
        """Gives a request that has the time that is left, and translates the errors of sending it."""
        method, content = ("GET", None) if self._body is None else ("POST", json.dumps(self._body))
        try:
            yield http.build_request(method, f"/v1/{self._route}", content=content, timeout=max(self._left(), 0.001))
        except httpx.TimeoutException as error:
            raise TimedOut(f"the guard did not answer within {self._timeout:g} s") from error
        except httpx.RequestError as error:
            raise Unreachable(f"cannot reach the guard at {http.base_url.netloc.decode()}: {error}") from error

    def pause(self, response: httpx.Response) -> float | None:
        """The seconds to wait before another attempt, or None if this response is final."""
        if response.status_code != 429 or self._retries <= 0:
            return None
        self._retries -= 1
        # The jitter keeps callers who were refused together from coming back together.
        seconds = _retry_after(response) + random.uniform(0, 0.25)
        return seconds if seconds < self._left() else None

    def reply(self, response: httpx.Response) -> Reply:
        if response.status_code != 200:
            raise _status_error(response)
        try:
            reply: Reply = _read(self._shape, response.json())
        except (TypeError, ValueError) as error:
            raise MalformedReply(f"cannot read the reply to {self._route}: {error}") from error
        if self._body and hasattr(reply, "documents") and len(reply.documents) != len(self._body["documents"]):
            raise MalformedReply(f"sent {len(self._body['documents'])} documents and got {len(reply.documents)}")
        return reply

    def _left(self) -> float:
        return self._deadline - time.monotonic()


def _retry_after(response: httpx.Response) -> float:
    header = response.headers.get("retry-after", "")
    if header.isdecimal():
        return float(header)
    date = parsedate_tz(header)
    return max(mktime_tz(date) - time.time(), 0) if date else 1


def _status_error(response: httpx.Response) -> StatusError:
    try:
        error = response.json()["error"]
        code, message = error["code"], error["message"]
    except (KeyError, TypeError, ValueError):
        code, message = None, response.reason_phrase
    return _ERRORS.get(response.status_code, StatusError)(response.status_code, code, message)


def _read(shape: Any, value: Any) -> Any:
    """Checks JSON against a type. Fields and names that a newer server adds are no error."""
    origin, inner = get_origin(shape), get_args(shape)
    if isinstance(shape, type) and is_dataclass(shape):
        given = _read(dict, value)
        return shape(**{one.name: _read(one.type, given[one.name]) for one in fields(shape) if one.name in given})
    if origin is list:
        return [_read(inner[0], item) for item in _read(list, value)]
    if origin is dict:
        return {key: _read(inner[1], item) for key, item in _read(dict, value).items()}
    if origin is Literal:
        return _read(str, value)
    if type(None) in inner:
        return None if value is None else _read(inner[0], value)
    if not isinstance(value, (int, float) if shape is float else shape):
        raise TypeError(f"expected {shape.__name__} and got {type(value).__name__}")
    return value
