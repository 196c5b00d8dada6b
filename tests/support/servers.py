"""An engine's HTTP server on loopback, in a process group of its own."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request

START_SECONDS = 400
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@contextlib.contextmanager
def server(module, options, environment, log):
    """Starts it, and gives a function from a path and a request to the answer."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", module, *f"--host 127.0.0.1 --port {port} {options}".split()]
    with log.open("w") as stream:
        process = subprocess.Popen(command, env=environment, stdout=stream, stderr=stream, start_new_session=True)

    def post(path, **request):
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                with _direct.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, headers)) as answer:
                    return json.load(answer)
            except urllib.error.URLError as error:
                starting = isinstance(error.reason, ConnectionRefusedError) and process.poll() is None
                assert starting and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)

    try:
        yield post
    finally:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # its own group, in case a worker is left
