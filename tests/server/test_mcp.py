"""A real `triptych mcp` process, called by the official client."""

import asyncio
import os
import sys
from contextlib import closing

import anyio
import pytest
from anyio import from_thread
from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client
from running_server import PROGRAM

from triptych.decisions.serving import load_pipeline
from triptych.options import OPEN_PLACEMENT
from triptych.retrieval.documents.corpus import FolderReader
from triptych.retrieval.searching import Index
from triptych.server.mcp_tools import Tools


@pytest.mark.slow
def test_an_agent_searches_reads_and_decides(folders, tmp_path, each_device):
    docs = tmp_path / "docs"
    docs.mkdir()
    (docs / "keys.md").write_text("".join(f"# {word}\nAbout {word}.\n\n" for word in ("ants", "bees", "cows", "dogs")))
    (tmp_path / "outside.txt").write_text("private")
    arguments = [*PROGRAM, "mcp", str(docs), *map(str, folders.values())]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}

    async def talk(session):
        async def call(tool, **given):
            result = await session.call_tool(tool, given)
            return result.content[0].text if result.is_error else result.structured_content

        assert [tool.name for tool in (await session.list_tools()).tools] == ["search", "read", "decide"]
        reports = []

        async def report(progress, total, message):
            reports.append(message)

        first = (await session.call_tool("search", {"question": "bees"}, progress_callback=report)).structured_content
        assert len(first["hits"]) == 4 and first["embedded"] == 1 and reports[0] == "Reading: 1 of 1"
        both = await call("search", question="brick", source=["docs", "notes"], k=8)
        assert both["hits"][0]["source"] == "notes" and len(both["hits"]) == 8 and not both["hits"][0]["weak"]
        (docs / "new.txt").write_text("zebra")
        assert [hit["text"] for hit in (await call("search", question="zebra", path="*.txt"))["hits"]] == ["zebra"]

        (docs / "keys.md").unlink()  # reading needs the index alone
        for place in ("keys.md#3", "keys.md:8"):
            assert [passage["line"] for passage in (await call("read", id=place))["passages"]] == [4, 7, 10]
        assert "no passage" in await call("read", id="../outside.txt:1")
        assert "there is docs, notes" in await call("search", question="a", source=str(tmp_path))

        hits = (await call("search", question="brick", source="notes"))["hits"]
        with Index(folders["notes"]) as index:
            assert [hit["id"] for hit in hits] == [hit.passage.id for hit in index.search("brick")]
        assert [passage["text"] for passage in (await call("read", id="b", source="notes"))["passages"]] == [
            "brick wall"
        ]

        pipeline, claim = load_pipeline(folders["router"]), {"type": "verify", "claim": "It is."}
        for given, request in [
            ({"context": "ooo 1"}, "ooo 1"),
            ({"context": "null"}, "null"),
            ({"context": "[1, 2]"}, "[1, 2]"),
            ({"context": {"text": "ooo 1"}}, "ooo 1"),
            ({"context": "a", "question": "It is.", "type": "verify"}, {"context": "a", "decision": claim}),
        ]:
            answer, own = await call("decide", **given), pipeline(request)
            assert answer["status"] == own["status"] and answer["probabilities"] == pytest.approx(
                own["probabilities"], abs=1e-4
            )
        assert "paths" in await call("search", question="bees", paths="*.txt")
        assert "choices" in await call("decide", context="a", question="Which?", choices=["a", "b"])
        assert "512 tokens" in await call("search", question="bees " * 8000)
        assert "low" in await call("decide", context="a", question="How many?", type="estimate")

    async def connect():
        process = StdioServerParameters(command=sys.executable, args=arguments, env=environment)
        async with stdio_client(process) as streams, ClientSession(*streams) as session:
            await session.initialize()
            await talk(session)

    asyncio.run(connect())


def test_a_cancelled_search_stops(tiny, tmp_path, monkeypatch):
    def cancelling(self, name, stored):
        read.append(name)
        from_thread.run_sync(scope.cancel)
        return iter(())

    async def search():
        nonlocal scope
        with anyio.CancelScope() as scope:
            await anyio.to_thread.run_sync(Tools([tmp_path / "docs", tiny["dpr"]], OPEN_PLACEMENT).search, None, "a")

    read, scope = [], None
    (tmp_path / "docs").mkdir()
    for number in range(5):
        (tmp_path / f"docs/{number}.txt").write_text("a")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(FolderReader, "documents", cancelling)
    anyio.run(search)
    assert read == ["0.txt"]


def test_a_folder_is_embedded_between_calls(tiny, tmp_path, monkeypatch):
    class Call:
        async def report_progress(self, *_):
            pass

    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/a.md").write_text("".join(f"# {number}\n" for number in range(40)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("triptych.retrieval.folder_search.SHARE_SECONDS", 0)
    with closing(Tools([tmp_path / "docs", tiny["dpr"]], OPEN_PLACEMENT)) as tools:
        assert anyio.run(anyio.to_thread.run_sync, tools.search, Call(), "7")["embedded"] == 1 / 40
        tools._embedding["docs"].result(timeout=60)
        assert tools._indexes["docs"].embedded() == (40, 40)
