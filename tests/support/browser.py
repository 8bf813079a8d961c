"""A real Chromium, driven through the DevTools protocol over a pair of pipes."""

import base64
import itertools
import json
import os
import shutil
import subprocess

import pytest
from project import wait_until

needs_chromium = pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
_OFF = ("gpu", "quic", "background-networking", "component-update", "sync")
FLAGS = ["--headless", "--no-first-run", *(f"--disable-{feature}" for feature in _OFF)]
if os.geteuid() == 0:
    FLAGS.append("--no-sandbox")


class Browser:
    def __init__(self, profile):
        # Chromium wants the pipes as its files 3 and 4.
        shell = ["sh", "-c", 'exec chromium "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh"]
        self.process = subprocess.Popen(
            [*shell, *FLAGS, "--remote-debugging-pipe", f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        self._numbers, self._unread, self._session = itertools.count(1), b"", {}
        # Exceptions of the page's script, and whatever its policy has blocked.
        self.problems = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", flatten=True, **target)
        self.call("Runtime.enable")
        self.call("Log.enable")
        self.call("Emulation.setFocusEmulationEnabled", enabled=True)

    def call(self, method, **params):
        """None if it fails, as it may while one page gives way to the next."""
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        while (reply := self._read()).get("id") != number:
            is_blocked = reply.get("params", {}).get("entry", {}).get("source") == "security"
            if is_blocked or reply.get("method") == "Runtime.exceptionThrown":
                self.problems.append(reply["params"])
        return reply.get("result")

    def _read(self):
        while b"\0" not in self._unread:
            more = self.process.stdout.read(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def value(self, expression):
        found = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return found and found["result"].get("value")

    def text(self):
        shown = self.value("document.readyState == 'complete' && !window.isOld && document.body.innerText")
        return " ".join((shown or "").split())

    def wait_for(self, text):
        try:
            wait_until(lambda: text in self.text())
        except AssertionError:
            raise AssertionError(f"{text!r} never came: {self.text()}") from None

    def leave(self, how, *arguments):
        """Do something that leads to another page, and wait for that page."""
        # Going back may restore this very page, which is then no longer the old one.
        self.value("window.isOld = true; onpageshow = (shown) => (window.isOld = !shown.persisted); 0")
        how(*arguments)
        wait_until(self.text)

    def open(self, url):
        self.leave(lambda: self.call("Page.navigate", url=url))

    def click(self, label):
        """The first link or button whose text has this in it."""
        controls = "[...document.querySelectorAll('a, button:enabled')]"
        found = f"{controls}.find((one) => one.innerText.includes({json.dumps(label)}))"
        wait_until(lambda: self.value(f"Boolean({found})"))
        self.leave(self.value, f"{found}.click()")

    def press(self, key):
        text = {"Enter": "\r"}.get(key, key if len(key) == 1 else "")
        code = {"Enter": 13, "Tab": 9, "Escape": 27}.get(key, 0)
        for kind in ("keyDown", "keyUp"):
            self.call("Input.dispatchKeyEvent", type=kind, key=key, text=text, windowsVirtualKeyCode=code)

    def type(self, text):
        self.call("Input.insertText", text=text)

    def look_like(self, width, scheme="light"):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self, path, most=2000):
        width, height = self.value("[innerWidth, document.documentElement.offsetHeight]")
        clip = {"x": 0, "y": 0, "width": width, "height": min(height, most), "scale": 1}
        shot = self.call("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(shot["data"]))

    def close(self):
        """Chromium ends when its pipe does."""
        self.process.stdin.close()
        self.process.wait()
        self.process.stdout.close()
