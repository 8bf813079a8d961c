"""Embedding against a script on the openai SDK: python tests/bench/embeddings.py [ROWS...]

The server is on loopback, and answers every request after 200 ms. DIMENSION sets the size of its vectors.
batchrun syncs what it writes, so a slow disk shows. TMPDIR=/dev/shm leaves the disk out.
"""

import asyncio
import base64
import csv
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

BATCHRUN = str(Path(sys.executable).with_name("batchrun"))
DIMENSION = int(os.environ.get("DIMENSION", 1536))
LATENCY = 0.2
TEXT = "Ticket {} asks why the card was charged twice, and wants the second payment back today."


async def serve():
    import numpy as np
    from aiohttp import web

    vectors = np.random.default_rng(0).normal(size=(2048, DIMENSION)).astype("<f4") / DIMENSION**0.5
    entries = [
        json.dumps({"object": "embedding", "index": index, "embedding": base64.b64encode(vector).decode()})
        for index, vector in enumerate(vectors)
    ]

    async def embed(request):
        count = len((await request.json())["input"])
        await asyncio.sleep(LATENCY)
        usage = json.dumps({"prompt_tokens": 20 * count, "total_tokens": 20 * count})
        body = f'{{"object":"list","model":"m","usage":{usage},"data":[{",".join(entries[:count])}]}}'
        return web.Response(text=body, content_type="application/json")

    async def cpu(request):
        return web.json_response(time.process_time())

    app = web.Application()
    app.router.add_get("/v1/cpu", cpu)
    app.router.add_post("/v1/embeddings", embed)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
    await asyncio.Event().wait()


def sdk_script(url):
    """It has no checkpoint, and writes the vectors in the cheapest form there is."""
    import itertools

    import numpy as np
    import openai

    client = openai.OpenAI(base_url=url, api_key="none")
    with open("rows.csv", newline="") as rows, open("vectors.f32", "wb") as out:
        for group in itertools.batched(csv.DictReader(rows), 256, strict=False):
            reply = client.embeddings.create(model="m", input=[row["text"] for row in group])
            np.array([entry.embedding for entry in reply.data], "<f4").tofile(out)


def server_cpu(url):
    with urllib.request.urlopen(f"{url}/cpu") as reply:
        return json.load(reply)


def measure(label, url, *command):
    """Returns the seconds. The server's CPU time shows whether it has held the command back."""
    served, began = server_cpu(url), time.monotonic()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    seconds, cpu = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    own = f"{seconds:6.1f} s {cpu:6.1f} CPU s {usage.ru_maxrss / 1024:5.0f} MB"
    print(f"{label:26} {own}; the server took {server_cpu(url) - served:.1f} CPU s", flush=True)
    return seconds


def main(count, url):
    print(f"{count:,} rows of {DIMENSION} numbers")
    with open("rows.csv", "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text"])
        writer.writerows([number, TEXT.format(number)] for number in range(count))
    task = {"embed": "{{ text }}", "model": "m", "base_url": url}
    Path("job.yaml").write_text(json.dumps({"input": {"path": "rows.csv", "key": "id"}, "task": task}))
    seconds = measure("batchrun", url, BATCHRUN, "run", "job.yaml")
    (checkpoint,) = Path().glob("batches/*/checkpoint.db")
    print(f"{'its checkpoint':26} {checkpoint.stat().st_size / 1e6:6.0f} MB")
    shutil.rmtree("batches")
    script_seconds = measure("openai SDK script", url, sys.executable, __file__, "--sdk", url)
    print(f"batchrun is {script_seconds / seconds:.2f} times as fast")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--serve"]:
            asyncio.run(serve())
        case ["--sdk", url]:
            sdk_script(url)
        case counts:
            server = subprocess.Popen(
                [sys.executable, __file__, "--serve"], stdout=subprocess.PIPE, text=True
            )
            try:
                url = server.stdout.readline().strip()
                for count in map(int, counts or (10_000, 100_000)):
                    with tempfile.TemporaryDirectory() as scratch:
                        os.chdir(scratch)
                        main(count, url)
            finally:
                server.kill()
