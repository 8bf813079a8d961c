"""Run the command in a process that is forked from one which has done its imports.

Importing is most of the time that a short run takes, and the tests make some two thousand. A run that is
given any option of its own, or whose Python would start differently, gets the installed command instead.
"""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor

LIBRARIES = (
    "aiohttp.web",
    "genai_prices",
    "jsonschema",
    "ruamel.yaml",
    "sqlite_utils",
    "tenacity",
    "xlsxwriter",
)
# The command line notes when it was imported, and the others need extras.
NOT_IMPORTED = (
    *("batchrun.cli", "batchrun.__main__"),
    *("batchrun.databases.alchemy", "batchrun.executors.ray", "batchrun.tasks.tools.mcp"),
    *(f"batchrun.feeds.cascade.{name}" for name in ("classifier", "features", "learning", "local_guesser")),
)
MESSAGE_SIZE = 1 << 20


def _how_python_starts():
    network = os.path.exists("/proc/self/ns/net") and os.readlink("/proc/thread-self/ns/net")
    settings = ("PYTHON", "LANG", "LC_", "TZ", "SSL_", "TMPDIR")
    return network, {name: value for name, value in os.environ.items() if name.startswith(settings)}


_AT_FIRST = _how_python_starts()
# Two take turns, so that one run and the next have different hash seeds, as they would in real use.
_idle = deque([None, None])


def is_possible():
    return sys.platform == "linux" and _how_python_starts() == _AT_FIRST


def run(command, folder, timeout):
    """As subprocess.run does with capture_output and text."""
    parent = (_idle.popleft() if _idle else None) or _start_parent()
    (out, theirs_out), (err, theirs_err) = os.pipe(), os.pipe()
    request = json.dumps([command, str(folder), dict(os.environ), timeout]).encode()
    socket.send_fds(parent, [request], [theirs_out, theirs_err])
    os.close(theirs_out)
    os.close(theirs_err)
    with open(out) as stdout, open(err) as stderr, ThreadPoolExecutor(1) as pool:
        said = pool.submit(stderr.read)
        printed = stdout.read(), said.result()
    code = int(parent.recv(MESSAGE_SIZE))
    _idle.append(parent)
    return subprocess.CompletedProcess(command, code, *printed)


def _start_parent():
    """It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno())]
        streams = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd="/", **streams)
    return ours


def _import_all():
    import batchrun

    modules = [module.name for module in pkgutil.walk_packages(batchrun.__path__, "batchrun.")]
    for name in (*LIBRARIES, *(name for name in modules if not name.startswith(NOT_IMPORTED))):
        importlib.import_module(name)
    for name in [name for name in sys.modules if name.startswith("batchrun.cli")]:
        del sys.modules[name]
    del batchrun.cli
    gc.freeze()


def _serve(connection):
    """Returns only in a child, with what that is to run."""
    while True:
        request, streams, *_ = socket.recv_fds(connection, MESSAGE_SIZE, 2)
        if not request:
            os._exit(0)
        if not (child := os.fork()):
            os.dup2(streams[0], 1)
            os.dup2(streams[1], 2)
        for stream in streams:
            os.close(stream)
        if not child:
            return json.loads(request)
        connection.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())


if __name__ == "__main__":
    _import_all()
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        sys.argv, folder, environment, timeout = _serve(connection)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.alarm(timeout)
    from batchrun.cli import main

    try:
        main()
    except SystemExit as end:
        # These are the first steps of Python's own exit. The rest would free every module, which is slow.
        threading._shutdown()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(end.code or 0)
