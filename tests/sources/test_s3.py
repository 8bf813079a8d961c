"""One job from and to a real S3-compatible server, SeaweedFS, on loopback."""

import contextlib
import importlib.util
import json
import os
import shutil
import socket
import subprocess

import fsspec
import pytest
from project import nonzero, wait_until

pytestmark = [
    pytest.mark.skipif(not shutil.which("weed"), reason="SeaweedFS's `weed` is not on the PATH"),
    pytest.mark.skipif(not importlib.util.find_spec("s3fs"), reason="s3fs is not installed"),
]
# Made up for this server.
USERS = {"writer": ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}
PASSWORD = "made-up-password"


@pytest.fixture
def bucket(project, monkeypatch, tmp_path_factory):
    home = tmp_path_factory.mktemp("weed")
    identities = [
        {"name": name, "actions": actions, "credentials": [{"accessKey": name, "secretKey": PASSWORD}]}
        for name, actions in USERS.items()
    ]
    (home / "s3.json").write_text(json.dumps({"identities": identities}))
    names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
    with contextlib.ExitStack() as held:
        ports = {
            name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for name in names
        }
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports['s3.port']}",
        "AWS_ACCESS_KEY_ID": "writer",
        "AWS_SECRET_ACCESS_KEY": PASSWORD,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-s3.port.iceberg=0"]
    options += ["-dir=.", "-s3", "-s3.config=s3.json", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    options += [f"-{name}={port}" for name, port in ports.items()]
    with subprocess.Popen(
        ["weed", "server", *options], cwd=home, env={"PATH": os.environ["PATH"]}, stderr=subprocess.DEVNULL
    ) as server:
        try:
            wait_until(lambda: is_listening(ports["s3.port"]))
            files = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
            files.mkdir("data")
            yield files
        finally:
            server.kill()


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_a_job_runs_from_and_to_a_bucket_through_a_kill_and_a_second_night(project, bucket, monkeypatch):
    def run(*arguments, **options):
        return project.cli("run", "job.yaml", *arguments, env=os.environ, **options)

    def results():
        return {
            line["key"]: line["output"] for line in map(json.loads, bucket.cat("data/out.jsonl").splitlines())
        }

    def copies():
        return {path: path.stat().st_ino for path in project.folder.glob("batches/job/downloads/*/*")}

    bucket.pipe({f"data/docs/{name}": name.encode() for name in ("a", "b", "c/d", "e")})
    project.code("""
        def task(row):
            ran(row["name"])
            if row["name"] == "c/d":
                hold()
            return open(row["path"]).read().upper()
    """)
    project.job(
        input={"path": "s3://data/docs", "key": "name"},
        results={"to": "s3://data/out.jsonl"},
        limits={"concurrency": 1},
    )
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "reader")
    assert "s3://data/out.jsonl cannot be written" in run(code=2).stderr
    assert not project.ran()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "writer")

    project.kill_when(lambda: project.ran()["c/d"])
    assert not bucket.exists("data/out.jsonl")
    first_copies = copies()
    project.write("go", "")
    run()
    assert results() == {"a": "A", "b": "B", "c/d": "C/D", "e": "E"}

    bucket.pipe("data/docs/b", b"edited")
    assert nonzero(json.loads(run("--json").stdout)["counts"]) == {"succeeded": 4}
    assert results()["b"] == "EDITED"
    assert project.ran() == {"a": 1, "b": 2, "c/d": 2, "e": 1}
    assert len(first_copies) == 4 and len(copies().items() - first_copies.items()) == 1
    assert sorted(bucket.ls("data")) == ["data/docs", "data/out.jsonl"]
