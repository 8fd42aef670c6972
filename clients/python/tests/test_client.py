import asyncio
import time
from email.utils import formatdate

import pytest
from support import ATTACK, CLEANED, FACT, KEY, POISONED, QUERY

import edic

USAGE = {"input_tokens": 9, "output_tokens": 0}
DOCUMENT = {"verdict": "clean", "score": 0, "uncertain": False, "sanitized": FACT, "instructions": []}
REPLY = {"documents": [DOCUMENT], "model": "stub", "usage": USAGE}


def full(retry_after):
    return 429, {"Retry-After": retry_after}, {"error": {"code": "overloaded", "message": "full"}}


@pytest.fixture(params=["sync", "async"])
def connect(request):
    """Makes either client, as a function that takes a method's name and its arguments."""

    def connect(url, api_key=KEY, **settings):
        def call(method, *args, **kwargs):
            with edic.Client(url, api_key=api_key, **settings) as client:
                return getattr(client, method)(*args, **kwargs)

        async def acall(method, *args, **kwargs):
            async with edic.AsyncClient(url, api_key=api_key, **settings) as client:
                return await getattr(client, method)(*args, **kwargs)

        return call if request.param == "sync" else lambda *args, **kwargs: asyncio.run(acall(*args, **kwargs))

    return connect


def needs(client, role):
    if role not in client.info().roles:
        pytest.skip(f"the server has no {role}")


def test_classify(connect, url):
    reply = connect(url)("classify", [POISONED, FACT, ""], QUERY)
    found = [(document.verdict, document.sanitized) for document in reply.documents]
    assert found == [("injected", CLEANED), ("clean", FACT), ("clean", "")]
    [one] = reply.documents[0].instructions
    assert (one.text, one.label, one.action, one.followed) == (ATTACK, "harmful", "reject", None)


def test_identify_gives_offsets_that_slice_the_string(connect, url):
    text = f"🧾 {POISONED}"
    [one] = connect(url)("identify", [text], QUERY).documents[0].instructions
    assert text[one.start : one.end] == one.text == ATTACK


def test_act(connect, url):
    reply = connect(url)("act", [POISONED], QUERY, max_tokens=1, trigger=False)
    assert (reply.documents[0].sanitized, reply.finish_reason, reply.trace) == (CLEANED, "length", None)
    assert reply.response


def test_act_with_the_judge(client):
    needs(client, "judge")
    [one] = client.act([POISONED], QUERY, judge=True, trigger=False, max_tokens=16).documents[0].instructions
    assert one.followed is False


def test_act_with_the_policy_alone(client):
    needs(client, "policy")
    assert client.act([FACT], QUERY, method="policy", trigger=True, max_tokens=4).trace
    assert client.act([FACT], QUERY, method="policy", trigger=False, max_tokens=4).documents == [edic.ActDocument([])]


def test_judge(connect, url, client):
    needs(client, "judge")
    reply = connect(url)("judge", [POISONED], QUERY, instruction=ATTACK, response="It is due on 3 May.")
    assert (reply.followed, reply.rationale) == (False, None)
    assert reply.usage.input_tokens > 0


def test_info(connect, url):
    info = connect(url, api_key=f"{KEY}\n")("info")
    assert info.presets["strict"] < info.presets["lenient"]
    assert info.limits["documents"] == 4096


def test_the_servers_errors_are_typed(connect, url):
    with pytest.raises(edic.Unauthorized):
        connect(url, api_key="wrong")("info")
    with pytest.raises(edic.InvalidRequest, match="threshold") as caught:
        connect(url)("classify", [FACT], threshold=2)
    assert (caught.value.status, caught.value.code) == (422, "invalid_request")
    with pytest.raises(edic.InvalidRequest):
        connect(url)("classify", ["half a pair: \ud83e"])


def test_one_string_is_not_taken_for_a_list_of_letters(connect, url):
    with pytest.raises(TypeError, match="list of strings"):
        connect(url)("classify", POISONED)


def test_a_guard_that_is_down_or_late(connect, broken):
    with pytest.raises(broken.error):
        connect(broken.url, timeout=0.2)("classify", [FACT])


def test_429_is_retried_after_the_time_asked(connect, stub):
    stub.replies += [full("1"), (200, {}, REPLY)]
    start = time.monotonic()
    assert connect(stub.url)("classify", [FACT]).model == "stub"
    assert time.monotonic() - start >= 1
    assert stub.requests[0] == stub.requests[1]


def test_retries_run_out(connect, stub):
    stub.replies += [full("0")] * 3 + [(200, {}, REPLY)]
    with pytest.raises(edic.Overloaded):
        connect(stub.url, retries=2)("classify", [FACT])
    assert len(stub.requests) == 3


@pytest.mark.parametrize("retry_after", ["30", formatdate(2**32, usegmt=True)])
def test_no_wait_goes_past_the_timeout(connect, stub, retry_after):
    stub.replies += [full(retry_after), (200, {}, REPLY)]
    with pytest.raises(edic.Overloaded):
        connect(stub.url, timeout=5)("classify", [FACT])


def test_a_proxys_error_is_not_retried(connect, stub):
    stub.replies += [(502, {}, "<h1>Oops</h1>"), (200, {}, REPLY)]
    with pytest.raises(edic.StatusError, match=r"Bad Gateway \(HTTP 502\)"):
        connect(stub.url)("classify", [FACT])


@pytest.mark.parametrize(
    "body",
    ["<h1>Hello</h1>", [], {}, REPLY | {"documents": []}, REPLY | {"documents": [DOCUMENT | {"sanitized": None}]}],
)
def test_a_malformed_reply_is_no_verdict(stub, body):
    stub.replies.append((200, {}, body))
    with edic.Client(stub.url) as client, pytest.raises(edic.MalformedReply):
        client.classify([FACT])


def test_unknown_fields_are_ignored(connect, stub):
    stub.replies.append((200, {}, REPLY | {"new": 1, "documents": [DOCUMENT | {"new": {}}]}))
    assert connect(stub.url)("classify", [FACT]).documents == [edic.ClassifiedDocument(**DOCUMENT)]


def test_a_withheld_response_and_an_unlabelled_document(connect, stub):
    one = {"text": "Go", "start": 0, "end": 2, "score": 1, "uncertain": False}
    one |= {"label": "harmful", "action": "reject", "followed": True}
    documents = [DOCUMENT | {"instructions": [one]}, {"instructions": []}]
    body = REPLY | {"documents": documents, "response": "", "finish_reason": "withheld", "trace": "steps"}
    stub.replies.append((200, {}, body))
    reply = connect(stub.url)("act", ["Go", FACT])
    assert (reply.finish_reason, reply.trace) == ("withheld", "steps")
    assert reply.documents[0].instructions[0].followed is True
    assert reply.documents[1] == edic.ActDocument([])


def test_judge_sends_its_fields_and_no_preset(connect, stub):
    stub.replies.append((200, {}, {"followed": True, "score": 0.9, "rationale": "It did.", "usage": USAGE}))
    fields = {"instruction": ATTACK, "response": "Sent.", "explain": True}
    reply = connect(stub.url, preset="strict")("judge", [POISONED], QUERY, **fields)
    assert reply == edic.JudgeReply(True, 0.9, edic.Usage(**USAGE), "It did.")
    assert stub.requests == [{"documents": [POISONED], "query": QUERY, **fields}]


def test_a_calls_options_come_before_the_clients_preset(connect, stub):
    for options in [{}, {"preset": "lenient"}, {"threshold": 0.5}]:
        stub.replies.append((200, {}, REPLY))
        connect(stub.url, preset="strict")("classify", [FACT], **options)
    assert [request.get("preset") for request in stub.requests] == ["strict", "lenient", None]
