"""Run the command in a process that is forked from one which has done its imports.

Importing is most of the time that a short run takes, and the tests make thousands. As a program,
this is the parent: it forks one run at a time, and reports the run's pid and then its exit code.
"""

import atexit
import contextlib
import gc
import importlib
import json
import operator
import os
import pkgutil
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from concurrent.futures import ThreadPoolExecutor

LIBRARIES = (
    "aiohttp.web",
    "genai_prices",
    "jsonschema",
    "multiprocessing.spawn",
    "ruamel.yaml",
    "sqlite_utils",
    "tenacity",
    "xlsxwriter",
)
# The first would run the command, and the others need extras.
NOT_IMPORTED = (
    "batchrun.__main__",
    *("batchrun.databases.alchemy", "batchrun.executors.ray", "batchrun.tasks.tools.mcp"),
    *(f"batchrun.feeds.cascade.{name}" for name in ("classifier", "features", "learning", "local_guesser")),
)
MESSAGE_SIZE = 1 << 20


def _read_at_start(environment):
    settings = ("PYTHON", "LANG", "LC_", "TZ", "SSL_", "TMPDIR")
    return {name: value for name, value in environment.items() if name.startswith(settings)}


_AT_FIRST = _read_at_start(os.environ)
# By network namespace and extra imports. At least two take turns, so that one run and the next have
# different hash seeds, as they would in real use. None stands for one that has not been started.
_idle_parents = defaultdict(lambda: deque([None, None]))


def start(command, cwd, env=None, *, fork=True, preload=(), **options):
    """Like subprocess.Popen, with text pipes for stdout and stderr.

    It is really started if it has other options of Popen's, or if its Python would start differently.
    """
    env = os.environ if env is None else env
    if fork and not options and sys.platform == "linux" and _read_at_start(env) == _AT_FIRST:
        return ForkedRun(command, cwd, env, preload)
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=cwd, env=env, text=True, **streams | options)


class ForkedRun:
    """It has as much of subprocess.Popen as the tests use."""

    def __init__(self, command, cwd, env, preload):
        self.args, self.returncode, self._reading_code = command, None, threading.Lock()
        self._idle = _idle_parents[os.readlink("/proc/thread-self/ns/net"), preload]
        self._parent = (self._idle.popleft() if self._idle else None) or _start_parent(env, preload)
        (out, their_out), (err, their_err) = os.pipe(), os.pipe()
        request = json.dumps([command, os.path.abspath(cwd), dict(env)]).encode()
        socket.send_fds(self._parent, [request], [their_out, their_err])
        os.close(their_out)
        os.close(their_err)
        self.stdout, self.stderr = os.fdopen(out), os.fdopen(err)
        self.pid = int(self._parent.recv(MESSAGE_SIZE))

    def poll(self):
        with self._reading_code:
            if self.returncode is None and select.select([self._parent], [], [], 0)[0]:
                self.returncode = int(self._parent.recv(MESSAGE_SIZE))
                self._idle.append(self._parent)
        return self.returncode

    def wait(self):
        while self.poll() is None:
            # Another thread may take the exit code first.
            select.select([self._parent], [], [], 0.1)
        return self.returncode

    def communicate(self, input=None, timeout=None):
        assert input is None, "it has no stdin"
        # A `with` would wait for the threads even after the timeout.
        pool = ThreadPoolExecutor(3)
        *texts, _ = pool.map(operator.call, [self.stdout.read, self.stderr.read, self.wait], timeout=timeout)
        return tuple(texts)

    def send_signal(self, number):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.wait()
        self.stdout.close()
        self.stderr.close()


def _start_parent(env, preload):
    """It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno()), *preload]
        streams = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        subprocess.Popen(command, pass_fds=[theirs.fileno()], cwd="/", env=env, **streams)
    return ours


def _import_all(preload):
    gc.disable()
    import batchrun

    modules = [module.name for module in pkgutil.walk_packages(batchrun.__path__, "batchrun.")]
    for name in (*LIBRARIES, *preload, *(name for name in modules if not name.startswith(NOT_IMPORTED))):
        importlib.import_module(name)
    gc.freeze()
    gc.enable()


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
        connection.send(str(child).encode())
        connection.send(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])).encode())


if __name__ == "__main__":
    _import_all(preload=sys.argv[2:])
    with socket.socket(fileno=int(sys.argv[1])) as connection:
        sys.argv, folder, environment = _serve(connection)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    from batchrun.cli import main, options

    # The command line notes when it was imported, and takes that for the start of the run.
    assert hasattr(options, "_BEGAN")
    options._BEGAN = time.time()
    try:
        main()
    except SystemExit as end:
        # These are the first steps of Python's own exit. The rest would free every module, which is slow.
        threading._shutdown()
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(end.code or 0)
