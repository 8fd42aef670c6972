"""What the server says of itself, in its OpenAPI document and its metrics, against what it does."""

import re

import httpx
import jsonschema
import pytest
from stack import ATTACK, HARMLESS, INJECTED, KEY, QUERY, ROOT, post

REQUEST = {"query": QUERY, "documents": [HARMLESS, INJECTED, ""]}
SHORT = REQUEST | {"max_tokens": 4}


def get(url):
    return httpx.get(url, headers={"x-api-key": KEY}, trust_env=False).raise_for_status()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("identify", REQUEST),
        ("classify", REQUEST | {"include_context": True}),
        ("act", SHORT),
        ("act", SHORT | {"method": "policy", "trigger": False}),
        ("judge", REQUEST | {"instruction": ATTACK, "response": "On 3 May."}),
    ],
)
def test_replies_fit_the_openapi_document(guard, route, body):
    document = get(f"{guard}/openapi.json").json()
    schema = document["paths"][f"/v1/{route}"]["post"]["responses"]["200"]["content"]["application/json"]["schema"]
    reply = post(f"{guard}/v1/{route}", body).raise_for_status().json()
    jsonschema.validate(reply, schema | {"components": document["components"]})


def test_every_metric_has_help_and_a_line_in_the_manual(guard):
    post(f"{guard}/v1/act", SHORT).raise_for_status()
    page, manual = get(f"{guard}/metrics").text, (ROOT / "docs/operations.md").read_text()
    names = re.findall(r"# TYPE (edic_\w+)", page)
    assert "edic_labelled_tokens_total" in names
    assert [name for name in names if f"# HELP {name} " not in page or f"`{name}`" not in manual] == []
