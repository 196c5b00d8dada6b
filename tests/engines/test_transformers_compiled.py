"""`generate` over a static cache, whose decode step transformers compiles."""

import pytest
import torch
from support.any_model import eager_model
from support.tiny_models import GREEDY, assert_close, enable, left_padded, pair, tiny, transformers
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.usefixtures("transformers_inference")

STATIC = GREEDY | {"cache_implementation": "static", "max_new_tokens": 6}


@pytest.fixture(autouse=True)
def a_fresh_compiler():
    """What it remembers of another test's model can keep it from compiling this one."""
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def whole(**options):
    config = transformers.CompileConfig(fullgraph=True, **options)
    config._compile_all_devices = True
    return config


def prompts(device="cpu"):
    inputs = left_padded([9, 20, 20], device)
    inputs["attention_mask"][2, 15:18] = 0
    return inputs


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("gemma2", "deepseek_v3", "qwen3_5_text"))],
)
def test_decode_is_one_graph_with_one_plan_for_each_kind_of_layer(name):
    build = eager_model if name == "qwen3_5_text" else lambda name: tiny(name, num_hidden_layers=2)
    model, graphs = enable(build(name)), []
    config = whole(mode=None, backend=lambda graph, _: graphs.append(graph.code) or graph.forward)
    ours, theirs = (
        model.generate(**prompts(), **STATIC, compile_config=config),
        build(name).generate(**prompts(), **STATIC),
    )
    assert_close(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert len(graphs) == 1 + (name == "gemma2")  # transformers' windows count in an int, which then becomes a symbol
    assert graphs[0].count("pagefold.attend") == 2
    assert graphs[0].count("pagefold.plan") == 1 + (name == "gemma2")


@pytest.mark.slow
def test_a_forward_call_compiles_whole_with_or_without_a_static_cache():
    (model, eager), inputs = pair("gemma2", num_hidden_layers=2), prompts()
    compiled, real = torch.compile(model, fullgraph=True, backend="aot_eager"), inputs["attention_mask"].bool()
    for options in {"use_cache": False}, {"past_key_values": transformers.StaticCache(model.config, 32)}:
        assert_close(compiled(**inputs, **options).logits[real], eager(**inputs).logits[real])


@pytest.mark.slow
def test_inductor_does_not_copy_the_cache():
    model, eager = pair(num_hidden_layers=1)
    options = STATIC | {"max_cache_len": 1008}
    generate = lambda: model.generate(**prompts(), **options, compile_config=whole(mode=None))  # noqa: E731
    ours, (code,) = torch._inductor.utils.run_and_get_code(generate)
    assert_close(torch.stack(ours.logits), torch.stack(eager.generate(**prompts(), **STATIC).logits))
    allocations = [line for line in code.splitlines() if "empty_strided_cpu((" in line]
    assert allocations and not [line for line in allocations if "1008, 32" in line or ", 16, 2, 32" in line]


def test_a_decode_step_reads_nothing_back():
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            assert torch.Tag.data_dependent_output not in function.tags, function
            assert function is not torch.ops.aten.nonzero.default
            return function(*args, **kwargs or {})

    model, (tokens, mask) = enable(tiny("gemma2", num_hidden_layers=2)), prompts().values()
    cache = transformers.StaticCache(model.config, 32)
    model(tokens[:, :-1], attention_mask=mask[:, :-1], past_key_values=cache)
    with NoReads():
        assert model(tokens[:, -1:], attention_mask=mask, past_key_values=cache).logits.shape == (3, 1, 97)


def assert_as_close_as_eager(result, exact, inputs, dtype):
    """`exact` is the eager model in float32. It reads the generated text in one pass."""

    def logits(model):
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, len(result.logits) - 1), value=1)
        given = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1) * mask}
        return model(result.sequences[:, :-1], **given).logits[:, -len(result.logits) :].float()

    expected = logits(exact)
    rounding = (logits(exact.to(dtype)) - expected).norm()
    assert (torch.stack(result.logits, 1) - expected).norm() <= 1.5 * rounding + 1e-4 * expected.norm()


def test_bfloat16_in_rows_that_are_not_whole_pages(device):
    (model, exact), inputs = pair(device=device, num_hidden_layers=2, head_dim=64), prompts(device)
    options = {"past_key_values": transformers.StaticCache(model.config, 45), "disable_compile": True}
    result = model.bfloat16().generate(**inputs, **GREEDY, max_new_tokens=12, **options)
    assert_as_close_as_eager(result, exact, inputs, torch.bfloat16)


@pytest.mark.gpu
def test_a_gpu_captures_the_steps_of_a_windowed_model():
    """transformers counts a window in an int, so each length gets a graph of its own, with any attention."""
    options = {"device": "cuda", "num_hidden_layers": 1, "head_dim": 64, "sliding_window": 16}
    (model, exact), inputs = pair("mistral", **options), prompts("cuda")
    model.bfloat16()
    for _ in range(3):  # a warm-up, the captures, and their replays
        result = model.generate(**inputs, **STATIC, compile_config=whole())
    assert_as_close_as_eager(result, exact, inputs, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_gpu_replays_the_step_without_a_sync(dtype, calls):
    (model, exact), inputs = pair(device="cuda", num_hidden_layers=2, head_dim=64), prompts("cuda")
    result = model.to(dtype).generate(**inputs, **STATIC | {"max_new_tokens": 24}, compile_config=whole())
    assert calls["attend"] <= 2 * 4  # the prompt, a warm-up and the capture. Python has no part in a replay
    assert_as_close_as_eager(result, exact, inputs, dtype)

    cache, step = transformers.StaticCache(model.config, 48), model.get_compiled_call(whole())
    model(**inputs, past_key_values=cache)
    mask, positions = (torch.ones(3, width, dtype=torch.long, device="cuda") for width in (21, 1))
    try:
        for mode in "default", "default", "default", "error":
            torch.cuda.set_sync_debug_mode(mode)
            given = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache, "use_cache": True}
            step(**model.prepare_inputs_for_generation(positions, **given, logits_to_keep=1), return_dict=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
