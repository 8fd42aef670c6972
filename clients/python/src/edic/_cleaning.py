"""What the adapters share: finding the text in a value, and putting the cleaned text in its place."""

import base64
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .client import Client

T = TypeVar("T")
Clean = Callable[[str], str]
CleanFor = Callable[[str | None], Clean]
"""Takes the user's query."""

# A token is at least a byte, so this and the template fit the server's default limit of 4,096 tokens.
_QUERY_BYTES = 3600

# The fields of a content part that steer the provider, that hold further parts, and that hold a file.
_CONTROLS = {
    *("type", "id", "file_id", "tool_use_id", "mime_type", "media_type", "source_type"),
    *("detail", "cache_control", "outcome"),
}
_NESTED = {"content", "output", "source", "file", "image_url"}
_FILES = {"base64", "data", "file_data", "url", "file_url", "image_url"}


def guarded(client: Client, rewrite: Callable[[CleanFor], T]) -> T:
    """Runs `rewrite` twice: to collect its texts, which go in one request for each query, and to replace them."""
    texts: defaultdict[str | None, dict[str, str]] = defaultdict(dict)

    def clean_for(query: str | None) -> Clean:
        return lambda text: texts[query].setdefault(text, text) if text else text

    rewrite(clean_for)
    for query, batch in texts.items():
        reply = client.classify(list(batch), _abridged(query))
        texts[query] = {text: document.sanitized for text, document in zip(batch, reply.documents, strict=True)}
    # Not `clean_for` again: a text that was not collected must be an error.
    return rewrite(lambda query: lambda text: texts[query][text] if text else text)


def clean_data(value: Any, clean: Clean) -> Any:
    """Cleans any value, keys included. What is clean is returned as the same object."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        pairs = list(value.items())
        cleaned = clean_data(pairs, clean)
        return value if cleaned is pairs else dict(cleaned)
    if isinstance(value, list | tuple):
        items = [clean_data(item, clean) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    # Any other object reaches a prompt as its string.
    text = value if isinstance(value, str) else str(value)
    return value if clean(text) == text else clean(text)


def clean_content(content: Any, clean: Clean) -> Any:
    """Cleans a tool's output, which is a string or content parts in LangChain's, OpenAI's or Anthropic's style."""
    if isinstance(content, list):
        return [clean_content(part, clean) for part in content]
    if not isinstance(content, dict):
        return clean_data(content, clean)

    def field(key: str, value: Any) -> Any:
        if key in _CONTROLS:
            return value
        if key in _FILES and isinstance(value, str) and content.get("type") != "text":
            return _clean_file(value, clean)
        return clean_content(value, clean) if key in _NESTED else clean_data(value, clean)

    return {key: field(key, value) for key, value in content.items()}


def _clean_file(file: str, clean: Clean) -> str:
    """Cleans a file that is UTF-8 text. The guard cannot read an image, a PDF or what is behind a link."""
    if re.fullmatch(r"https?://\S+", file):
        return file
    match = re.fullmatch(r"(data:[^,]*;base64,)?([A-Za-z0-9+/\r\n]+=*)\s*", file)
    if not match:
        return clean(file)
    try:
        text = base64.b64decode(match[2]).decode()
    except UnicodeDecodeError:
        return file
    except ValueError:
        return clean(file)
    return file if clean(text) == text else (match[1] or "") + base64.b64encode(clean(text).encode()).decode()


def _abridged(query: str | None) -> str | None:
    """Keeps both ends of a long message, where the request usually is, rather than have the server refuse it."""
    encoded, half = (query or "").encode(errors="replace"), _QUERY_BYTES // 2
    if len(encoded) <= _QUERY_BYTES:
        return query
    return (encoded[:half] + b"\n...\n" + encoded[-half:]).decode(errors="ignore")
