"""The least that this design can cost: workers and group commit, with no policy, history or result files.

Usage: floor.py INPUT CONCURRENCY [URL]
"""

import asyncio
import contextlib
import csv
import json
import sqlite3
import sys


async def main(path, concurrency, url=None):
    db = sqlite3.connect("floor.db")
    db.executescript(
        """PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;
        CREATE TABLE rows (id INTEGER PRIMARY KEY, input TEXT, output TEXT)"""
    )
    with open(path, newline="") as file, db:
        db.executemany(
            "INSERT INTO rows (input) VALUES (?)", ([json.dumps(row)] for row in csv.DictReader(file))
        )
    rows, loop, ready = (
        iter(db.execute("SELECT id, input FROM rows").fetchall()),
        asyncio.get_running_loop(),
        [],
    )

    def commit():
        with db:
            db.executemany("UPDATE rows SET output = ? WHERE id = ?", [entry[:2] for entry in ready])
        while ready:
            ready.pop()[2].set_result(None)

    async def work(session):
        for number, text in rows:
            output = json.loads(text)["id"]
            if session:
                body = {"model": "m", "messages": [{"role": "user", "content": text}]}
                async with session.post(f"{url}/chat/completions", json=body) as reply:
                    output = (await reply.json())["choices"][0]["message"]["content"]
            if not ready:
                loop.call_soon(commit)
            ready.append((json.dumps(output), number, loop.create_future()))
            await ready[-1][2]

    opened = contextlib.nullcontext()
    if url:
        import aiohttp

        opened = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    async with opened as session:
        await asyncio.gather(*(work(session) for _ in range(int(concurrency))))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
