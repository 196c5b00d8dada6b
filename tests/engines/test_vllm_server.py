"""SmolLM2 behind vLLM's OpenAI-style server on loopback, whose engine and worker are processes of their own."""

import pytest
from support import environment_with_tests
from support.models import SMOLLM2, load_smollm2
from support.servers import server
from support.vllm_engine import assert_logprobs, needs_vllm

pytestmark = needs_vllm


@pytest.fixture
def post(tmp_path):
    options = (
        f"--model {SMOLLM2} --dtype float32 --enforce-eager --max-model-len 512 "
        "--block-size 16 --attention-backend PAGEFOLD --worker-extension-cls support.vllm_worker.Counter"
    )
    environment = environment_with_tests() | {
        "PAGEFOLD_VLLM": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
        "VLLM_SERVER_DEV_MODE": "1",  # for /collective_rpc
    }
    with server("vllm.entrypoints.openai.api_server", options, environment, tmp_path / "server.log") as post:
        yield post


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
