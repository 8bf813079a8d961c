import base64
import io
import shutil
import sys

import pytest
from file_server import FileServer
from project import nonzero, read_csv, read_json_lines

import batchrun
from batchrun.errors import UsageError
from batchrun.sources import remote

TABLE = b"id,text\n1,one\n2,two\n"
SECRET = "s3cr3t-value"


@pytest.fixture
def web():
    made = FileServer()
    yield made
    made.close()


@pytest.fixture
def docs(project, web):
    """A job whose command reads each file of a remote folder."""
    web.files = {"docs/a.txt": b"a\n1", "docs/b c.txt": b"b\n2", "docs/sub/a.txt": b"c\n3", "docs/.x": b""}
    project.job({"command": ["cat", "{{ path }}"]}, input={"path": f"{web.url}/docs/", "key": "name"})
    return project


def outputs(batch):
    return {row["name"]: row.get("output") for row in read_csv(batch.files["results"])}


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def test_a_file_is_read_like_a_local_one_and_only_changed_rows_run(project, web):
    project.code("def task(row): ran(row['id']); return row['text']")
    project.job(input={"path": f"{web.url}/in.csv"})
    web.files["in.csv"] = TABLE
    batchrun.run("job.yaml")
    web.files["in.csv"] = TABLE.replace(b"two", b"2")
    batchrun.run("job.yaml")
    batchrun.run("job.yaml", project.write("in.csv", web.files["in.csv"]))
    assert project.ran() == {"1": 1, "2": 2}


def test_a_signed_url_is_sent_exactly_and_is_neither_stored_nor_shown(project, web):
    web.files["in.jsonl"] = b'{"text": "one"}\n'
    query = f"/in.jsonl?when=a%2Fb%3A&s={SECRET}"
    url = web.url.replace("//", f"//me:{SECRET}@") + query
    said = project.cli("run", url, "--command", "echo {{ text }}", "-o", "out.jsonl").stderr
    assert [(method, path) for method, path, login in web.requests if login] == [("GET", query)]
    assert read_json_lines(project.folder / "out.jsonl")[0]["output"] == "one"
    web.refused["in.jsonl"] = 403
    said += project.cli("run", url, "--command", "echo {{ text }}", code=2).stderr
    assert "/in.jsonl?[not-stored] cannot be read: the server answered HTTP 403" in said
    assert SECRET not in said and SECRET.encode() not in everything_in(project.folder / "batches/in")


@pytest.mark.parametrize("written", ["{url}", "${{LINK}}"])
def test_a_signed_url_in_the_job_is_not_stored_and_resume_does_without_it(project, web, monkeypatch, written):
    web.files["in.csv"] = TABLE
    monkeypatch.setenv("LINK", url := f"{web.url}/in.csv?{SECRET}")
    project.code("def task(row): return 1")
    project.job(input={"path": written.format(url=url)})
    batchrun.run("job.yaml", limit=1)
    monkeypatch.delenv("LINK")
    assert batchrun.resume().state == "complete"
    assert SECRET.encode() not in everything_in(project.folder / "batches")


def test_a_download_that_breaks_off_is_tried_again_and_is_never_half_an_input(project, web):
    web.files["in.csv"], web.breaks["in.csv"] = TABLE, 4
    with pytest.raises(UsageError, match=r"in\.csv cannot be read"):
        batchrun.run(lambda row: 1, f"{web.url}/in.csv", name="job")
    assert nonzero(batchrun.run(lambda row: 1, f"{web.url}/in.csv", name="job").counts) == {"succeeded": 2}


def test_a_sign_in_page_is_not_read_as_rows(project, web):
    web.files["in.csv"] = b"\n<!DOCTYPE html>\n<p>Sign in</p>\n"
    said = project.cli("run", f"{web.url}/in.csv", "--command", "echo {{ row }}", code=2).stderr
    assert "gives a web page" in said


@pytest.mark.parametrize("progress", [True, False])
def test_the_download_bar_is_drawn_only_with_progress(docs, monkeypatch, progress):
    terminal, draw = io.StringIO(), remote._Bar
    terminal.isatty = lambda: True
    monkeypatch.setattr(
        remote, "_Bar", lambda *given, **options: draw(*given, **options | {"delay": 0, "file": terminal})
    )
    batchrun.run("job.yaml", progress=progress)
    assert ("Downloading" in terminal.getvalue()) == progress


def test_a_folder_is_downloaded_once_and_then_only_what_has_changed(docs, web):
    first = batchrun.run("job.yaml")
    assert outputs(first) == {"a.txt": "a\n1", "b c.txt": "b\n2", "sub/a.txt": "c\n3"}
    assert batchrun.run("job.yaml").id == first.id
    web.files["docs/a.txt"] = b"A\n1"
    del web.files["docs/b c.txt"]
    second = batchrun.run("job.yaml")
    assert (outputs(second), second.summary["reused"]) == ({"a.txt": "A\n1", "sub/a.txt": "c\n3"}, 1)
    assert web.downloads == {"docs/a.txt": 2, "docs/b c.txt": 1, "docs/sub/a.txt": 1}


def test_a_server_that_tells_of_no_versions_is_asked_for_everything(docs, web):
    web.has_etags = False
    batchrun.run("job.yaml")
    web.files["docs/a.txt"] = b"A\n1"
    assert outputs(batchrun.run("job.yaml"))["a.txt"] == "A\n1"


def test_rows_stay_the_same_when_the_state_moves_or_the_files_become_local(docs, web):
    batchrun.run("job.yaml")
    shutil.move("batches", "elsewhere")
    assert batchrun.run("job.yaml", state="elsewhere").summary["reused"] == 3
    for name, content in web.files.items():
        docs.write(name, content)
    assert batchrun.run("job.yaml", "docs", state="elsewhere").summary["reused"] == 3
    with pytest.raises(UsageError, match="Use `name`"):
        batchrun.run("job.yaml", key="path")


def test_a_copy_that_a_task_has_written_to_is_replaced(docs):
    first = batchrun.run("job.yaml")
    docs.write(read_csv(first.files["results"])[0]["path"], "changed")
    assert batchrun.run("job.yaml").id == first.id


def test_a_pattern_downloads_only_what_it_matches_and_a_workspace_finds_the_files(docs, web):
    batch = batchrun.run("job.yaml", f"{web.url}/docs/*/*.txt", task={"workspace": "empty"})
    assert (outputs(batch), web.downloads) == ({"sub/a.txt": "c\n3"}, {"docs/sub/a.txt": 1})
    with pytest.raises(UsageError, match="No file matches"):
        batchrun.run("job.yaml", f"{web.url}/docs/*.pdf")


def test_a_folders_files_are_attachments(project, web, server):
    web.files["docs/a.pdf"] = b"%PDF-1.4 made up"
    task = server.task(prompt="Read", attachments="path")
    batchrun.run({"task": task}, f"{web.url}/docs/")
    assert base64.b64encode(web.files["docs/a.pdf"]).decode() in str(server.calls[0].body)


def test_no_remote_name_leads_out_of_the_cache(docs, web):
    odd = [
        "..%2F..%2F..%2F..%2Fout.txt",
        "x%2F..%2F..%2F..%2F..%2F..%2Fout.txt",
        "../",
        "?sort=1",
        "%2Fout.txt",
    ]
    web.extra_links = odd
    web.files = {"docs/" + "n" * 300 + ".txt": b"long", "docs/sub": b"file", "docs/sub/a": b"below"}
    web.files |= {"docs/../../../../out.txt": b"x", "docs/x/../../../../../out.txt": b"x"}
    web.files["docs//out.txt"] = b"slash"
    rows = read_csv(batchrun.run("job.yaml").files["results"])
    assert {"long", "file", "below"} <= {row["output"] for row in rows}
    cache = docs.folder / "batches/job/downloads"
    assert all((docs.folder / row["path"]).resolve().parent.parent == cache for row in rows)
    assert not any(path.read_bytes() == b"x" for path in cache.glob("*/*"))


def test_a_forbidden_file_fails_its_row_and_a_broken_download_stops_the_start(docs, web):
    web.refused["docs/a.txt"], web.breaks["docs/b c.txt"] = 403, 3
    with pytest.raises(UsageError, match=r"b c\.txt in .* cannot be read"):
        batchrun.run("job.yaml")
    batch = batchrun.run("job.yaml")
    assert outputs(batch) == {"a.txt": "", "b c.txt": "b\n2", "sub/a.txt": "c\n3"}
    assert "HTTP 403" in read_csv(batch.files["failures"])[0]["_error"]
    web.refused.clear()
    assert nonzero(batchrun.run("job.yaml").counts) == {"succeeded": 3}


def test_prune_frees_the_copies_of_finished_rows_and_retry_gets_them_back(docs, web):
    def copies():
        return sorted(path.name for path in docs.folder.glob("batches/job/downloads/*/*"))

    batchrun.run("job.yaml", limit=1)
    docs.cli("prune")
    assert copies() == ["a.txt", "b c.txt"]
    web.requests.clear()
    assert (nonzero(batchrun.resume().counts), web.requests) == ({"succeeded": 3}, [])
    docs.cli("prune")
    assert copies() == []
    assert not batchrun.retry(key="a.txt").counts["failed"]
    assert web.downloads["docs/a.txt"] == 2


@pytest.mark.parametrize(
    ("missing", "url", "advice"),
    [
        ("s3fs", "s3://bucket/in.csv", "`pip install s3fs`"),
        ("gcsfs", "gs://bucket/in.csv", "`pip install gcsfs`"),
        ("adlfs", "az://container/in.csv", "`pip install adlfs`"),
        ("huggingface_hub", "hf://datasets/a/b/in.csv", "`pip install huggingface_hub`"),
        ("fsspec", "s3://bucket/in.csv", "`remote` extra. Run `pip install fsspec s3fs`"),
        ("s3fs", "s4://bucket/in.csv", "unknown scheme, s4"),
    ],
)
def test_a_missing_package_is_named(project, monkeypatch, missing, url, advice):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(UsageError, match=advice):
        batchrun.run(lambda row: 1, url, name="job")
