"""SmolLM2 behind vLLM's OpenAI-style server on loopback, whose engine and worker are processes of their own."""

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

import pytest
from support import environment_with_tests
from support.models import SMOLLM2, load_smollm2
from support.vllm_engine import assert_logprobs, needs_vllm

pytestmark = needs_vllm

START_SECONDS = 400
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
def post(tmp_path):
    """Starts the server, and gives a function from a path and a request to the answer."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = (
        f"--model {SMOLLM2} --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 512 "
        "--block-size 16 --attention-backend PAGEFOLD --worker-extension-cls support.vllm_worker.Counter"
    )
    environment = environment_with_tests() | {
        "PAGEFOLD_VLLM": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    }
    command = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *options.split()]
    log = tmp_path / "server.log"
    with log.open("w") as stream:
        server = subprocess.Popen(command, env=environment, stdout=stream, stderr=stream, start_new_session=True)

    def post(path, **request):
        body, headers = json.dumps(request).encode(), {"Content-Type": "application/json"}
        deadline = time.monotonic() + START_SECONDS
        while True:
            try:
                with _direct.open(urllib.request.Request(f"http://127.0.0.1:{port}{path}", body, headers)) as answer:
                    return json.load(answer)
            except urllib.error.URLError as error:
                starting = isinstance(error.reason, ConnectionRefusedError) and server.poll() is None
                assert starting and time.monotonic() < deadline, log.read_text()
                time.sleep(0.2)

    yield post
    server.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        server.wait(30)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)  # its own group, in case a worker is left


def test_a_chat_with_smollm2(post):
    model, _ = load_smollm2()
    question = [{"role": "user", "content": "What is the capital of France?"}]
    options = {"temperature": 0, "max_tokens": 7, "logprobs": True, "return_token_ids": True}
    for _ in range(2):  # the second time from the prefix cache
        answer = post("/v1/chat/completions", model=SMOLLM2, messages=question, **options)
        (choice,) = answer["choices"]
        assert choice["message"]["content"] == "The capital of France is Paris."
        logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        assert_logprobs(model, answer["prompt_token_ids"], choice["token_ids"], logprobs)
    (calls,) = post("/collective_rpc", method="pagefold_calls")["results"]
    assert calls == {"plan": 2 * 7, "append": 2 * 7 * 30, "attention": 2 * 7 * 30}
