"""A real PostgreSQL on loopback, with a password."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

PASSWORD = "s3same@open"
_PLACES = sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)
PG_CTL = shutil.which("pg_ctl", path=os.pathsep.join([*_PLACES, os.environ.get("PATH", "")]))


class Postgres:
    def __init__(self, *, is_durable=False):
        # It refuses to run as root, and its own user cannot enter root's temporary folders.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._options = f"-p {self.port} -h 127.0.0.1 -k '' -c fsync={'on' if is_durable else 'off'}"
        self._control("initdb", "-o", "-U app -A password --pwfile password -E UTF8 --no-locale --no-sync")
        self.start()

    def _control(self, *words, check=True):
        command = [PG_CTL, "-D", "data", *words]
        subprocess.run(command, cwd=self._folder, user=self._user, check=check, stdout=subprocess.DEVNULL)

    def start(self):
        self._control("start", "-l", "log", "-o", self._options)

    def crash(self):
        self._control("stop", "-m", "immediate", check=False)

    def close(self):
        self.crash()
        shutil.rmtree(self._folder)

    def url(self, user="app"):
        return f"postgres://{user}:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    def __call__(self, statements):
        """The rows of the first."""
        place = {"host": "127.0.0.1", "port": self.port, "dbname": "postgres"}
        with psycopg.connect(**place, user="app", password=PASSWORD, autocommit=True) as db:
            cursor = db.execute(statements)
            return cursor.fetchall() if cursor.description else None
