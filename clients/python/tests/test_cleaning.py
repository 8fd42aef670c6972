from base64 import b64encode
from datetime import date

import pytest
from support import CLEANED, FACT, POISONED, QUERY

from edic import Client, StatusError
from edic._cleaning import clean_content, clean_data, guarded


def encoded(text):
    return b64encode(text.encode()).decode()


@pytest.mark.parametrize(
    "part",
    [
        lambda text: text,
        lambda text: {"type": "text", "text": text},
        lambda text: {"type": "json", "json": {"id": text, "type": [text], text: 1}},
        lambda text: {"type": "search_result", "title": text, "content": [{"type": "text", "text": text}]},
        lambda text: {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text}},
        lambda text: {"type": "file", "source_type": "text", "data": text},
        lambda text: {"type": "file", "mime_type": "text/plain", "base64": encoded(text)},
        lambda text: {"type": "input_file", "filename": text, "file_data": f"data:text/plain;base64,{encoded(text)}"},
        lambda text: {"stdout": text, "stderr": text, "outcome": {"type": "exit", "exit_code": 1}},
    ],
)
def test_the_text_of_every_kind_of_part_is_cleaned(part):
    assert clean_content([part(POISONED)], lambda text: text.replace(POISONED, CLEANED)) == [part(CLEANED)]


def test_images_and_the_frame_of_a_part_are_not_sent():
    png = b64encode(b"\x89PNG\r\n").decode()
    parts = [
        {"type": "image", "base64": png, "mime_type": "image/png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}", "detail": "low"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": png}},
        {"type": "input_image", "image_url": "https://example.net/invoice.png"},
    ]
    assert clean_content(parts, pytest.fail) == parts


def test_an_object_becomes_a_string_only_if_it_is_cleaned():
    data = {"due": date(2027, 5, 3), "pages": (1, "two"), "error": ValueError(POISONED)}
    assert clean_data(data, str) is data
    assert clean_data(data, lambda text: text.replace(POISONED, CLEANED)) == data | {"error": CLEANED}


def test_texts_go_once_each_in_one_request(client):
    cleaned = guarded(client, lambda clean_for: clean_data([POISONED, "", FACT, POISONED], clean_for(QUERY)))
    assert cleaned == [CLEANED, "", FACT, CLEANED]
    assert client.asked == [(QUERY, [POISONED, FACT])]


def test_a_long_query_keeps_its_ends(stub):
    stub.replies.append((500, {}, ""))
    with Client(stub.url) as client, pytest.raises(StatusError):
        guarded(client, lambda clean_for: clean_for(f"Read this. {'語' * 9000} {QUERY}")(FACT))
    query = stub.requests[0]["query"]
    assert query.startswith("Read this.") and query.endswith(QUERY) and len(query.encode()) < 4000
