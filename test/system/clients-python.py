"""Runs one task as Hermes would, and prints each stage as a line of JSON.

Usage: clients-python.py SERVER_JSON TASK CWD
"""

import asyncio
import json
import sys

import httpx
from mcp import ClientSession
from mcp.client.streamable_http import streamable_http_client


def print_stage(**fields):
    print(json.dumps(fields), flush=True)


async def main(server, task, cwd):
    async with (
        httpx.AsyncClient(headers=server["headers"], timeout=300, trust_env=False) as http,
        streamable_http_client(server["url"], http_client=http) as (read, write, session_id),
        ClientSession(read, write) as session,
    ):

        async def call_tool(name, **arguments):
            result = await session.call_tool(name, arguments)
            assert not result.isError, result.content
            return result.structuredContent

        await session.initialize()
        print_stage(tools=[tool.name for tool in (await session.list_tools()).tools])

        error_result = await session.call_tool("task_wait", {"taskId": "none"})
        assert error_result.isError and error_result.structuredContent["errorCode"] == "not_found"

        run_result = await call_tool("agent_run", task=task, cwd=cwd, verify="grep -q blue colour.txt")
        print_stage(prompts=run_result["prompts"], session=session_id())

        # The test restarts the daemon, and then sends a line.
        await asyncio.to_thread(sys.stdin.readline)

        wait_result = await call_tool("task_wait", taskId=run_result["taskId"])
        await call_tool("prompt_respond", promptId=wait_result["prompts"][0]["id"], answer="blue")
        while not wait_result["results"]:
            wait_result = await call_tool("task_wait", taskId=run_result["taskId"])
        diff = await call_tool("task_diff", taskId=run_result["taskId"])
        print_stage(result=wait_result["results"][0], diff=diff["diff"], session=session_id())


asyncio.run(main(json.loads(sys.argv[1]), *sys.argv[2:]))
