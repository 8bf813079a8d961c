"""What people would write or use instead. Usage: peers.py NAME INPUT CONCURRENCY [URL]"""

import asyncio
import csv
import http.client
import json
import sys
import threading
from urllib.parse import urlsplit


def request(row):
    return {"model": "m", "messages": [{"role": "user", "content": f"Classify: {row['text']}"}]}


async def script(rows, concurrency, ask):
    """A semaphore, tenacity, and results appended to a file."""
    import tenacity

    ask = tenacity.retry(stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_exponential_jitter())(ask)
    slots = asyncio.Semaphore(concurrency)
    with open("results.jsonl", "a", buffering=1) as results:

        async def one(row):
            async with slots:
                results.write(json.dumps({"id": row["id"], "output": await ask(row)}) + "\n")

        await asyncio.gather(*map(one, rows))


async def with_aiohttp(rows, concurrency, url):
    import aiohttp

    async def ask(row):
        async with session.post(f"{url}/chat/completions", json=request(row), raise_for_status=True) as reply:
            return (await reply.json())["choices"][0]["message"]["content"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await script(rows, concurrency, ask)


async def with_openai(rows, concurrency, url):
    import openai

    async def ask(row):
        return (await client.chat.completions.create(**request(row))).choices[0].message.content

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
        await script(rows, concurrency, ask)


async def with_huey(rows, concurrency, url=None):
    """SQLite with fsync off, worker threads, and the standard library's HTTP client on kept connections."""
    from huey import SqliteHuey, signals

    huey, local, ended = (
        SqliteHuey(filename="huey.db", fsync=False),
        threading.local(),
        threading.Semaphore(0),
    )

    @huey.task(retries=2)
    def ask(row):
        if not url:
            return row["id"]
        if not hasattr(local, "connection"):
            local.connection = http.client.HTTPConnection(urlsplit(url).netloc)
        local.connection.request("POST", "/v1/chat/completions", json.dumps(request(row)).encode())
        return json.load(local.connection.getresponse())["choices"][0]["message"]["content"]

    huey.signal(signals.SIGNAL_COMPLETE)(lambda *_: ended.release())
    count = len(list(map(ask, rows)))
    consumer = huey.create_consumer(workers=concurrency, periodic=False, check_worker_health=False)
    consumer.start()
    for _ in range(count):
        ended.acquire()
    consumer.stop()


if __name__ == "__main__":
    name, path, concurrency, *url = sys.argv[1:]
    with open(path, newline="") as file:
        asyncio.run(globals()[f"with_{name}"](csv.DictReader(file), int(concurrency), *url))
