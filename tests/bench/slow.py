"""The suite `slow` of speed.py: replies that take seconds, small servers, rate limits, an outage and a pool.

Each run is a whole process with a loopback server of its own. They mostly sleep, so they go side by side.
"""

import asyncio
import contextlib
import json
import math
import random
import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from aiohttp import web

sys.path.append(str(Path(__file__).parents[1] / "support"))
from protocols import Say, chat
from simulation import Bucket

HOSTED_MODEL = "openai/gpt-6-luna"
# Runs start this many seconds apart, so that none waits for another's imports.
STAGGER = 1.0


@dataclass
class Case:
    rows: int
    model: str = "m"
    concurrency: int | None = None
    # Reply times are lognormal, and each row takes as long in every run of one seed.
    median: float = 0.05
    sigma: float = 0.0
    first_row_takes: float | None = None
    slots: int | None = None
    # A second's worth may be saved up. It may be a function of the time.
    per_second: object = None
    counts_tokens: bool = False
    # A hosted provider's limit, which its headers report.
    rpm: int | None = None
    at_once: float = math.inf
    down_between: tuple = (0, 0)
    has_credit: bool = True
    # For a pool, the case of each of its servers.
    pool: tuple = ()
    # The least time that the limit allows.
    ideal: float | None = None


@dataclass
class Server:
    case: Case
    seed: int
    began: float | None = None
    busy: int = 0
    peak: int = 0
    refused: int = 0
    calls_while_down: int = 0
    longest_wait: float = 0.0
    seconds: float = 0.0
    bucket: Bucket | None = field(init=False, default=None)

    def __post_init__(self):
        case = self.case
        self.slots = asyncio.Semaphore(case.slots) if case.slots else contextlib.nullcontext()
        if case.rpm:
            self.bucket = Bucket(case.rpm / 60, case.rpm)
        elif case.per_second:
            self.bucket = Bucket(case.per_second, 0)
            self.bucket.burst = self.bucket.level = self.bucket.rate(0)

    async def handle(self, request):
        case, row = self.case, int(re.search(r"row (\d+)", await request.text())[1])
        self.began = self.began or time.monotonic()
        now, chance = time.monotonic() - self.began, random.Random(f"{self.seed} {row}")
        seconds, tokens = case.median * chance.lognormvariate(0, case.sigma), chance.randint(6, 18)
        if row == 0 and case.first_row_takes:
            seconds = case.first_row_takes
        if case.down_between[0] <= now < case.down_between[1]:
            self.calls_while_down += 1
            return web.json_response({"error": {"message": "unavailable"}}, status=503)
        if not case.has_credit:
            return web.json_response({"error": {"code": "insufficient_quota"}}, status=429)
        cost = tokens if case.counts_tokens else 1
        if self.busy >= case.at_once or (self.bucket and self.bucket.wait(now, cost)):
            self.refused += 1
            headers = {"Retry-After": "1", **self.limit_headers()}
            return web.json_response({"error": {"message": "slow down"}}, status=429, headers=headers)
        headers = self.limit_headers()
        self.busy += 1
        self.peak = max(self.peak, self.busy)
        async with self.slots:
            self.longest_wait = max(self.longest_wait, time.monotonic() - self.began - now)
            await asyncio.sleep(seconds)
        self.busy -= 1
        return web.json_response(chat(Say("ok", tokens=(tokens - 1, 1, 0)), 0), headers=headers)

    def limit_headers(self):
        if not self.case.rpm:
            return {}
        left = self.bucket.allowance("requests")
        return {
            "x-ratelimit-limit-requests": str(left.limit),
            "x-ratelimit-remaining-requests": str(left.remaining),
            "x-ratelimit-reset-requests": f"{left.full_in * 1000:.0f}ms",
        }


def cases():
    found = {}
    for sigma in (0.3, 0.6, 1.0):
        hosted = Case(200, HOSTED_MODEL, median=5, sigma=sigma, rpm=10_000)
        found[f"hosted, 200 rows, sigma {sigma}"] = hosted
        found[f"hosted, 2,000 rows, sigma {sigma}"] = replace(hosted, rows=2000)
        found[f"hosted, first takes 30 s, sigma {sigma}"] = replace(hosted, rows=400, first_row_takes=30)
        found[f"4 slots, sigma {sigma}"] = Case(100, HOSTED_MODEL, median=5, sigma=sigma, slots=4)
        found[f"4 slots, quick, sigma {sigma}"] = Case(1000, median=0.2, sigma=sigma, slots=4)
    for rows in (200, 2000):
        found[f"no headers, {rows:,} rows"] = Case(rows, HOSTED_MODEL, median=5, sigma=0.6)
        found[f"large local server, {rows:,} rows"] = Case(rows, "vllm/m", median=5, sigma=0.6)

    def changing(now):
        return 100 if now < 10 else 30 if now < 20 else 150

    # They serve 64, 4, 32 and no rows a second, on average, and the third only for ten seconds.
    fast = Case(0, median=0.25 / math.exp(0.3**2 / 2), sigma=0.3, slots=16)
    slow, dying = (
        replace(fast, median=4 * fast.median, slots=4),
        replace(fast, slots=8, down_between=(10, math.inf)),
    )
    pool = (fast, slow, dying, replace(fast, has_credit=False))
    return found | {
        "pool: fast, slow, dying, no credit": Case(2000, pool=pool, ideal=(2000 - 32 * 10) / (64 + 4)),
        "limit: 100 calls a second": Case(3000, per_second=100, ideal=29),
        "limit: 2 calls a second": Case(80, per_second=2, ideal=39),
        "limit: 1,200 tokens a second": Case(2000, per_second=1200, counts_tokens=True, ideal=19),
        "limit: 10 calls at once": Case(2000, at_once=10, ideal=10),
        "limit: 100, then 30, then 150": Case(3000, per_second=changing, ideal=20 + 1600 / 150),
        "limit: 60 a minute, with headers": Case(100, HOSTED_MODEL, median=5, sigma=0.3, rpm=60, ideal=45),
        "outage of 8 s at concurrency 32": Case(2000, concurrency=32, down_between=(1, 9)),
    }


async def run(batchrun, case, seed, starting):
    """Returns the server, with what it saw. Of a pool, that is the first."""
    servers, app = [Server(each, seed) for each in case.pool or [case]], web.Application()
    for number, server in enumerate(servers):
        app.router.add_post(f"/{number}/v1/chat/completions", server.handle)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=2048).start()
    command = [batchrun, "run", "rows.csv", "--prompt", "row {{ id }}", "--model", case.model]
    urls = [f"http://127.0.0.1:{runner.addresses[0][1]}/{number}/v1" for number in range(len(servers))]
    if case.pool:
        command += ["--set", f"task.endpoints={json.dumps([{'base_url': url} for url in urls])}"]
    else:
        command += ["--base-url", urls[0]]
    if case.concurrency:
        command += ["--concurrency", str(case.concurrency)]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.csv").write_text("id\n" + "".join(f"{row}\n" for row in range(case.rows)))
        async with starting:
            began, pipe = time.monotonic(), asyncio.subprocess.PIPE
            process = await asyncio.create_subprocess_exec(*command, cwd=folder, stdout=pipe, stderr=pipe)
            await asyncio.sleep(STAGGER)
        _, said = await process.communicate()
        servers[0].seconds = time.monotonic() - began
    await runner.cleanup()
    if process.returncode:
        sys.exit(f"{command} failed:\n{said.decode()}")
    return servers[0]


async def figures(batchrun, case, seed, starting):
    """By their formats."""
    if case.median > 1 and not (case.slots or case.ideal):
        both = (run(batchrun, each, seed, starting) for each in (case, replace(case, concurrency=256)))
        default, fixed = await asyncio.gather(*both)
        return {"{:.1f} s": default.seconds, "{:.2f}x the time at 256": default.seconds / fixed.seconds}
    seen = await run(batchrun, case, seed, starting)
    found = {"{:.1f} s": seen.seconds}
    if case.slots:
        found["longest wait {:.1f}x the median reply"] = seen.longest_wait / case.median
        found["{:.0f} at once"] = seen.peak
    elif case.ideal:
        found["{:.2f}x the ideal"] = seen.seconds / case.ideal
        if not case.pool:
            found["{:.1%} 429s"] = seen.refused / case.rows
    else:
        found["{:.0f} calls while down"] = seen.calls_while_down
    return found


async def one_round(batchrun, chosen, seed):
    starting = asyncio.Lock()
    return await asyncio.gather(*(figures(batchrun, case, seed, starting) for case in chosen))


def main(batchrun, rounds, words):
    chosen = {name: case for name, case in cases().items() if all(word in name for word in words)}
    results = [asyncio.run(one_round(batchrun, chosen.values(), seed)) for seed in range(rounds)]
    for name, *seeds in zip(chosen, *results, strict=True):
        medians = (form.format(statistics.median(seed[form] for seed in seeds)) for form in seeds[0])
        print(f"{name:38}{', '.join(medians)}")
