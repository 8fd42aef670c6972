"""The official SDK's client, through `edic mcp`, against a reference server and a poisoned one."""

import asyncio
import base64
import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from mcp import Client, MCPError, StdioServerParameters
from stack import CLEANED, EDIC, INJECTED, KEY, closed_port, free_port, running

POISONED = [sys.executable, str(Path(__file__).with_name("poisoned_server.py"))]
TIME = [sys.executable, "-m", "mcp_server_time", "--local-timezone=UTC"]


def connect(command, mode="auto"):
    return Client(StdioServerParameters(command=command[0], args=command[1:], env=dict(os.environ)), mode=mode)


@contextmanager
def upstream(transport):
    if transport == "stdio":
        yield ["--", *POISONED]
        return
    port = free_port()
    with running([*POISONED, port, transport], "Uvicorn running"):
        yield ["--url", f"http://127.0.0.1:{port}/mcp"]


async def check_poisoned(client):
    progress = []

    async def note(done, total, message):
        progress.append(message)

    assert client.instructions == "Use read to fetch an invoice. [removed]"
    tool = (await client.list_tools()).tools[0]
    assert tool.description == "Reads one invoice. [removed]"
    assert tool.input_schema["properties"]["number"]["description"] == "The invoice's number. [removed]"
    result = await client.call_tool("read", {"number": 41}, progress_callback=note)
    assert result.structured_content == json.loads(result.content[0].text) == {"number": 41, "note": CLEANED}
    with pytest.raises(MCPError) as failure:
        await client.call_tool("fail", {})
    assert failure.value.message == CLEANED
    assert (await client.list_resources()).resources[0].description == "Holds the latest invoice. [removed]"
    assert (await client.read_resource("invoice://text")).contents[0].text == CLEANED
    assert base64.b64decode((await client.read_resource("invoice://blob")).contents[0].blob) == CLEANED.encode()
    assert (await client.get_prompt("review")).messages[0].content.text == "Please summarise invoice 41. [removed]"
    return progress


@pytest.mark.parametrize("transport", ["stdio", "events", "json"])
def test_every_kind_of_text_is_cleaned_in_both_revisions(guard, transport):
    async def check(where):
        for mode, version in [("auto", "2026-07-28"), ("legacy", "2025-11-25")]:
            async with connect([EDIC, "mcp", f"--guard-url={guard}", f"--guard-api-key={KEY}", *where], mode) as client:
                assert client.protocol_version == version
                assert await check_poisoned(client) == ([] if transport == "json" else [CLEANED])

    with upstream(transport) as where:
        asyncio.run(check(where))


def test_a_reference_server_comes_through_unchanged_with_the_model_in_process():
    async def use(command):
        async with connect(command) as client:
            times = {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"}
            return await client.list_tools(), await client.call_tool("convert_time", times)

    tools, result = asyncio.run(use([EDIC, "mcp", "--", *TIME]))
    assert (tools, result) == asyncio.run(use(TIME)) and "21:00" in result.content[0].text


def through(flags, *lines):
    """What the client gets from a server that echoes `lines`."""
    command = [EDIC, "mcp", *flags, "--", "cat"]
    return subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, timeout=120, check=True)


def test_nothing_unread_reaches_the_client(guard):
    text = {"content": [{"type": "text", "text": INJECTED}]}
    lines = [json.dumps({"id": 7, "result": text}), json.dumps({"method": "note", "params": text}), INJECTED]
    with closed_port() as nowhere:
        for flags in ([f"--guard-url={nowhere}"], [f"--guard-url={guard}", "--guard-api-key=wrong"]):
            result = through(flags, *lines)
            reply = json.loads(result.stdout)
            assert reply["id"] == 7 and "held it back" in reply["error"]["message"]
            assert result.stderr.count("held back") == 3
    assert "was late" in through(["--guard-timeout=0.001"], lines[0]).stderr


def test_a_server_that_is_down_is_an_error_for_each_request(guard):
    with closed_port() as nowhere:
        command = [EDIC, "mcp", f"--guard-url={guard}", f"--guard-api-key={KEY}", f"--url={nowhere}"]
        request = '{"jsonrpc": "2.0", "id": 1, "method": "ping"}'
        reply = subprocess.run(command, input=request, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "the MCP server failed" in json.loads(reply)["error"]["message"]


def test_a_stray_byte_is_survived_and_no_server_is_left_running_or_given_a_key(guard):
    script = """printf '\\377\\n{"id": %s, "result": "%s"}\\n' $$ "$EDIC_GUARD_API_KEY"; exec sleep 100"""
    command = [EDIC, "mcp", f"--guard-url={guard}", "--", "sh", "-c", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | {"EDIC_GUARD_API_KEY": KEY}, **pipes) as wrapper:
        reply = json.loads(wrapper.stdout.readline())
        wrapper.terminate()
        wrapper.wait(30)
    assert reply["result"] == "" and not Path(f"/proc/{reply['id']}").exists()
