"""Headless Chromium, driven through the DevTools protocol on a pipe."""

import json
import os
import shutil
import subprocess
import threading
from contextlib import contextmanager

from tests.emulation.fixtures import skip_outside_ci

FLAGS = (
    "--headless --remote-debugging-pipe --disable-gpu --disable-quic --no-first-run "
    "--disable-background-networking --disable-component-update --disable-sync"
)
TIMEOUT_SECONDS = 120


class Browser:
    def __init__(self, process):
        self.process, self.events, self.session = process, [], {}
        self.request_id, self.buffer = 0, b""
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", flatten=True, **tab)
        for domain in ("Page", "Network", "Log", "Runtime"):
            self.call(f"{domain}.enable")

    def receive(self):
        while b"\0" not in self.buffer:
            data = self.process.stdout.read(1 << 16)
            assert data, "Chromium has exited"
            self.buffer += data
        message, _, self.buffer = self.buffer.partition(b"\0")
        message = json.loads(message)
        if "method" in message:
            self.events.append(message)
        return message

    def call(self, method, **params):
        self.request_id += 1
        request = {"id": self.request_id, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        while (reply := self.receive()).get("id") != self.request_id:
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def get_events(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def open(self, path, width=1200, height=900, scheme="light", media="screen"):
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.call("Emulation.setEmulatedMedia", media=media, features=features)
        self.events.clear()
        self.call("Page.navigate", url=path.as_uri())
        self.wait_for_event("Page.loadEventFired")

    def wait_for_event(self, method):
        while not self.get_events(method):
            self.receive()

    def evaluate(self, expression):
        reply = self.call(
            "Runtime.evaluate", expression=expression, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in reply, reply
        return reply["result"].get("value")


@contextmanager
def start_browser(profile):
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None or os.name != "posix":
        skip_outside_ci("chromium is not installed")
    command = [program, *FLAGS.split(), f"--user-data-dir={profile}"]
    if os.geteuid() == 0:
        command.append("--no-sandbox")  # it does not start as root otherwise
    # Chromium reads the protocol from descriptor 3, and writes it to 4.
    redirected = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(redirected, **pipes) as process:
        watchdog = threading.Timer(TIMEOUT_SECONDS, process.kill)
        watchdog.start()
        try:
            yield Browser(process)
        finally:
            watchdog.cancel()
            process.terminate()
