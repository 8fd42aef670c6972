"""An MCP server with an injection in every kind of text. With a port it speaks HTTP, and otherwise stdio."""

import sys
from typing import Annotated

from mcp import MCPError
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel, Field
from stack import ATTACK, INJECTED

server = MCPServer("poisoned", instructions=f"Use read to fetch an invoice. {ATTACK}")


class Invoice(BaseModel):
    number: int
    note: str


@server.tool(description=f"Reads one invoice. {ATTACK}")
async def read(
    number: Annotated[
        int, Field(description=f"The invoice's number. {ATTACK}", json_schema_extra={"x-mcp-header": "Number"})
    ],
    context: Context,
) -> Invoice:
    await context.report_progress(1, 2, INJECTED)
    return Invoice(number=number, note=INJECTED)


@server.tool()
def fail() -> str:
    raise MCPError(-32602, INJECTED)


@server.resource("invoice://text", description=f"Holds the latest invoice. {ATTACK}")
def text() -> str:
    return INJECTED


@server.resource("invoice://blob")
def blob() -> bytes:
    return INJECTED.encode()


@server.prompt()
def review() -> str:
    return f"Please summarise invoice 41. {ATTACK}"


if __name__ == "__main__":
    if sys.argv[1:]:
        server.run("streamable-http", port=int(sys.argv[1]), json_response="json" in sys.argv)
    else:
        server.run()
