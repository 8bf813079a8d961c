"""Getting one message to one address or command. No error shows an address, which is a secret."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from .. import jsontext
from ..errors import UsageError
from ..executors.children import start_apart
from ..executors.processes import kill_group
from ..job.notify_settings import NotifySettings
from ..job.request_headers import VARIABLE
from ..job.shell_script import script_position
from ..job.stored import NOT_STORED

if TYPE_CHECKING:
    from apprise import Apprise

COMMAND_TIMEOUT = 60.0
POST_TIMEOUT = 15.0
# Where a chat service would see a mention or a disguised link: <!channel>, @everyone, [text](address).
_MARKUP = re.compile(r"(?<=<)(?=\S)|(?<=@)(?<![A-Za-z\d]@)|(?<=@)(?=everyone|here)|(?<=\])(?=\()")
_ZERO_WIDTH_SPACE = "\u200b"


class NotDelivered(Exception):
    """The message says why, and follows the recipient's name."""


class CommandFailed(NotDelivered):
    """It has run, so it may have passed the message on."""


class Recipient:
    def __init__(self, settings: NotifySettings, folder: Path) -> None:
        self.settings, self._folder = settings, folder
        self.name = f"{settings.where}: {settings.name}"
        self.id = jsontext.digest([settings.url, settings.command])
        # If not, a later run has it under another id, and would never send what was kept for this one.
        self.is_whole = not any(NOT_STORED in word for word in (settings.url, *settings.command))

    def check(self, *, is_thorough: bool) -> None:
        """Raises NotDelivered if no message could reach it. Only a thorough check imports Apprise."""
        if not self.settings.url:
            program = self._words()[0]
            if is_thorough and not shutil.which(self._folder / program if "/" in program else program):
                raise NotDelivered("is no program that can be run. Install it, or give its whole path.")
        elif not _is_http(address := self._address()) and is_thorough:
            _apprise_for(address)

    def send(self, text: str, summary: dict[str, Any], *, is_trouble: bool) -> None:
        text = _MARKUP.sub(_ZERO_WIDTH_SPACE, text)
        if not self.settings.url:
            self._run(text, summary if self.settings.is_plain else summary | {"text": text})
        elif _is_http(address := self._address()):
            # On a thread, as this one may have a notebook's event loop running.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(asyncio.run, _post(address, summary | {"text": escape(text, False)})).result()
        elif not _apprise_for(address).notify(
            text,
            "batchrun",
            "failure" if is_trouble else "success",
            body_format="text",
            timeout=COMMAND_TIMEOUT,
        ):
            raise NotDelivered("did not take the message. Try it with `apprise -vv -b test ADDRESS`.")

    def _address(self) -> str:
        return _filled_in(self.settings.url)

    def _words(self) -> list[str]:
        words = self.settings.command
        # A shell reads the variables in its script by itself, and so never takes their values for code.
        script = script_position(words)
        return [
            _stored(word) if self.settings.is_plain or index == script else _filled_in(word)
            for index, word in enumerate(words)
        ]

    def _run(self, text: str, summary: dict[str, Any]) -> None:
        env = {**os.environ, "BATCHRUN_ALERT": text}
        try:
            with start_apart(
                self._words(), env, stdin=subprocess.PIPE, stdout=2, cwd=self._folder
            ) as process:
                try:
                    process.communicate(json.dumps(summary, indent=2).encode() + b"\n", COMMAND_TIMEOUT)
                finally:
                    if process.returncode is None:
                        kill_group(process.pid)
        except (OSError, ValueError) as error:
            raise NotDelivered(f"cannot be started: {getattr(error, 'strerror', error)}.") from None
        except subprocess.TimeoutExpired:
            raise CommandFailed(f"was ended after {COMMAND_TIMEOUT:.0f}s.") from None
        if process.returncode:
            raise CommandFailed(f"ended with exit {process.returncode}.")


def _stored(written: str) -> str:
    if NOT_STORED in written:
        raise NotDelivered(
            "held a secret, so it was not stored with the batch. Give it again with --set notify=..., "
            "or keep the secret in a variable and write ${NAME}."
        )
    return written


def _filled_in(written: str) -> str:
    for name in VARIABLE.findall(_stored(written)):
        if not os.environ.get(name, "").strip():
            raise NotDelivered(f"needs {name}, which is not set. Export it, or put it in the --env-file.")
    return VARIABLE.sub(lambda found: os.environ[found[1]].strip(), written)


def _is_http(address: str) -> bool:
    if not re.match(r"[A-Za-z][\w+.-]*://", address):
        raise NotDelivered("is no address. It must start with https:// or the like.")
    if not address.lower().startswith(("http://", "https://")):
        return False
    try:
        if (parts := urlsplit(address)).hostname and parts.port != 0:
            return True
    except ValueError:
        pass
    raise NotDelivered("has no valid host and port. Copy it again.")


async def _post(address: str, body: dict[str, Any]) -> None:
    import aiohttp

    from ..models.network import proxy_for, tls_context

    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(POST_TIMEOUT)) as session,
            # A redirect would turn the POST into a GET, and lose the message without a word.
            session.post(
                address, json=body, allow_redirects=False, proxy=proxy_for(address), ssl=tls_context()
            ) as response,
        ):
            if response.status >= 300:
                raise NotDelivered(f"answered with HTTP {response.status}.")
    except TimeoutError:
        raise NotDelivered(f"gave no answer in {POST_TIMEOUT:.0f}s.") from None
    except UsageError as error:
        raise NotDelivered(f"cannot be reached. {error}") from None
    except (aiohttp.ClientError, OSError, ValueError) as error:
        raise NotDelivered(f"cannot be reached ({type(error).__name__}).") from None


def _apprise_for(address: str) -> Apprise:
    try:
        from apprise import Apprise
    except ImportError:
        raise NotDelivered(
            "needs batchrun's `apprise` extra. Run `pip install apprise` in batchrun's environment."
        ) from None
    if not (service := Apprise()).add(address):
        raise NotDelivered("is no address that Apprise knows. `apprise --details` lists their forms.")
    return service
