"""The entry point, and the settings that the real SGLang resolves with it. No engine starts."""

import argparse
import math
import os
import sys
import tomllib
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from support import ROOT, output_of
from support.sglang_engine import environment, needs_sglang
from support.tiny_models import tiny, transformers

import _pagefold_sglang as plugin


def test_the_package_declares_the_entry_point():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert project["project"]["entry-points"]["sglang.srt.plugins"] == {"pagefold": "_pagefold_sglang:register"}
    assert "src/_pagefold_sglang" in project["tool"]["scikit-build"]["wheel"]["packages"]


@pytest.mark.parametrize("version", ["0.5.23", "1.0.0", "1.0.1.post1", "1.0.2", "1.0.10", "0.0.0.dev0"])
def test_another_release_is_refused_once_the_backend_is_chosen(monkeypatch, version):
    registry, hooks = MagicMock(), MagicMock()
    modules = {"": MagicMock(__version__=version), ".srt.arg_groups": MagicMock()}
    modules |= {".srt.layers.attention.attention_registry": registry, ".srt.arg_groups.resolution_hooks": hooks}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"sglang{name}", module)
    plugin.register()
    (factory,), (hook,) = (
        each().call_args.args for each in (registry.register_attention_backend, hooks.register_resolution_hook)
    )
    hook(arguments := SimpleNamespace(attention_backend="triton"), step := MagicMock())
    step.assert_called_once_with(arguments)
    for chosen in (lambda: hook(SimpleNamespace(attention_backend="pagefold"), step), lambda: factory(None)):
        with pytest.raises(RuntimeError, match=f"SGLang is {version}, and this pagefold serves 1.0.1"):
            chosen()


def test_a_local_build_of_the_release_is_served():
    assert plugin.refuse_unserved("1.0.1+cu130") is None


@pytest.fixture(scope="module")
def resolve(tmp_path_factory):
    """From a transformers configuration and a command line to the settings, as SGLang has resolved them."""
    with patch.dict(os.environ, environment(tmp_path_factory.mktemp("sglang"))):
        from sglang.srt.arg_groups.model_override_base import resolved_view
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import ServerArgs

        load_plugins()
        ServerArgs.add_cli_args(parser := argparse.ArgumentParser())

        def resolve(line="", config=None):
            (config or tiny_config("llama", "LlamaForCausalLM")).save_pretrained(
                folder := tmp_path_factory.mktemp("model")
            )
            line = f"--model-path {folder} --device cpu --dtype float32 --attention-backend pagefold {line}"
            arguments = ServerArgs.from_cli_args(parser.parse_args(line.split()))
            arguments.resolve_once()
            return resolved_view(arguments)

        yield resolve


@needs_sglang
class TestInSglang:
    def test_installing_alone_changes_no_setting_and_imports_nothing(self, resolve, tmp_path):
        tiny_config("gpt_oss", "GptOssForCausalLM").save_pretrained(tmp_path)
        program = f"""if True:
            import sys
            from sglang.srt.plugins import load_plugins
            from sglang.srt.server_args import ServerArgs

            def resolved():
                arguments = ServerArgs(model_path={str(tmp_path)!r}, device="cpu", random_seed=0)
                arguments.resolve_once()
                return repr(arguments._resolved_overrides)

            before = resolved()
            load_plugins()
            print(resolved() == before, "_pagefold_sglang" in sys.modules, "pagefold" in sys.modules)"""
        assert output_of("-c", program).split()[-3:] == ["True", "True", "False"]

    @pytest.mark.parametrize(("family", "name"), [("llama", "LlamaForCausalLM"), ("gpt_oss", "GptOssForCausalLM")])
    def test_the_option_is_all_that_it_takes(self, resolve, family, name):
        settings = resolve("--enable-deterministic-inference", tiny_config(family, name))
        assert (settings.attention_backend, settings.page_size, settings.disable_radix_cache) == ("pagefold", 1, False)

    @pytest.mark.parametrize(
        "line",
        [
            "--decode-attention-backend torch_native",
            "--prefill-attention-backend torch_native",
            "--page-size 48",
            "--enable-torch-compile",
            "--enable-unified-memory",
            "--enable-page-major-kv-layout",
            "--enable-two-batch-overlap",
            "--enable-mis",
            "--enable-hisparse",
            "--enable-nvidia-megakernel",
            "--kv-cache-dtype nvfp4",
            "--kv-cache-dtype mxfp8",
            "--dcp-size 2 --tp-size 2",
            "--attn-dp-size 2 --tp-size 2",
            "--attn-cp-size 2 --tp-size 2",
            "--dllm-algorithm LowConfidence",
            "--cuda-graph-backend-prefill full",
            "--speculative-algorithm DFLASH",
            "--speculative-num-draft-tokens 65 --speculative-algorithm NGRAM",
            "--speculative-draft-attention-backend triton --speculative-algorithm NGRAM",
        ],
    )
    def test_an_option_is_refused_by_name(self, resolve, line):
        with pytest.raises(ValueError, match=f"pagefold does not serve.*{' '.join(line.split()[:2])}"):
            resolve(line)

    def test_each_option_that_is_refused_exists(self, resolve):
        from pagefold.engines.sglang import _settings

        settings = resolve()
        assert not any(getattr(settings, option) for option in _settings._UNSERVED)

    @pytest.mark.parametrize(
        ("family", "name", "message"),
        [
            ("deepseek_v32", "DeepseekV32ForCausalLM", "sparse attention"),
            ("lfm2", "Lfm2ForCausalLM", "linear or recurrent layers"),
            ("whisper", "WhisperForConditionalGeneration", "cross attention"),
        ],
    )
    def test_a_model_is_refused_by_name(self, resolve, family, name, message):
        with pytest.raises(ValueError, match=f"{message} of {name}"):
            resolve(config=transformers.AutoConfig.for_model(family, architectures=[name]))

    def test_minicpms_sparse_layers_are_dense_only_on_request(self, resolve, monkeypatch):
        from sglang.srt.configs.minicpm import MiniCPMHybridConfig

        config = MiniCPMHybridConfig(architectures=["MiniCPMForCausalLM"], sparse_config={"topk": 64})
        with pytest.raises(ValueError, match="sparse attention of MiniCPMForCausalLM"):
            resolve(config=config)
        monkeypatch.setenv("SGLANG_MINICPM_FORCE_DENSE", "1")
        assert resolve(config=config).attention_backend == "pagefold"

    def test_a_backend_that_sglang_puts_in_its_place_is_refused(self, resolve, monkeypatch):
        from sglang.srt.arg_groups import model_hook, overrides

        def handle_model_specific_adjustments(arguments):
            overrides.declare_resolution(arguments, "a model", attention_backend="torch_native")

        monkeypatch.setattr(model_hook, "handle_model_specific_adjustments", handle_model_specific_adjustments)
        with pytest.raises(ValueError, match="--attention-backend torch_native, which SGLang chose"):
            resolve()

    def test_gemma4_keeps_chunked_prefill_unless_it_sees_images_both_ways(self, resolve):
        def chunk(line, **text):
            config = transformers.Gemma4Config(
                text_config=text, vision_config={}, architectures=["Gemma4ForConditionalGeneration"]
            )
            return resolve(line, config).chunked_prefill_size

        both_ways = {"use_bidirectional_attention": "vision"}
        assert chunk("", **both_ways) == -1 and chunk("--disable-multimodal", **both_ways) == chunk("") > 0

    def test_images_that_are_seen_both_ways_are_never_cut(self, resolve):
        config = transformers.Gemma3Config(architectures=["Gemma3ForConditionalGeneration"])
        assert resolve("--enable-multimodal", config).chunked_prefill_size == -1
        assert resolve("--chunked-prefill-size 64", config).chunked_prefill_size == 64  # SGLang then leaves images out
        with pytest.raises(ValueError, match="--chunked-prefill-size 64, which would cut images"):
            resolve("--enable-multimodal --chunked-prefill-size 64", config)

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"kv_cache_dtype": torch.bfloat16}, "a cache of torch.bfloat16 in a model of torch.float32"),
            ({"prefill_aware_swa": True}, "prefill_aware_swa"),
            ({"layout": "hnd"}, "a pool of layout hnd"),
            ({"pool": "MHATokenToKVPoolFP4"}, "a pool of class MHATokenToKVPoolFP4"),
        ],
    )
    def test_a_runner_is_refused_by_name(self, resolve, change, message):
        from sglang.srt.mem_cache import memory_pool
        from sglang.srt.mem_cache.kv.router import PlainPoolRouter

        from pagefold.engines.sglang._plugin import _refuse_runner

        pool = object.__new__(getattr(memory_pool, change.get("pool", "MHATokenToKVPool")))
        vars(pool).update(start_layer=0, layer_num=1, kv_cache_layout=change.get("layout", "nhd"))
        runner = {"dtype": torch.float32, "kv_cache_dtype": torch.float32, "prefill_aware_swa": False}
        with (
            patch.object(type(pool), "layer_router", PlainPoolRouter(pool, "full")),
            pytest.raises(ValueError, match=message),
        ):
            _refuse_runner(SimpleNamespace(**runner | change, token_to_kv_pool=pool))

    @pytest.mark.parametrize(
        ("requests", "change", "form", "keeps_graph"),
        [
            ([(500, 0)], {}, "MHA", True),
            ([(8000, 0)], {}, "MHA", False),
            ([(100, 16000)] * 80, {}, "MLA", True),
            ([(100, 16000)] * 80, {"shared": 1}, "MLA", True),
            ([(100, 16000)] * 80, {"shared": 15900}, "MHA_CHUNKED_KV", False),
            ([(1000, 16000)] * 8, {"shared": 16000}, "MHA_CHUNKED_KV", False),
            ([(100, 140000)] * 8, {"shared": 140000}, "MLA", True),
            ([(100, 500)] * 8, {"shared": 500}, "MLA", True),
            ([(4000, 50000), (1, 9000)], {}, "MHA_ONE_SHOT", False),
            ([(4000, 200000)], {}, "MHA_CHUNKED_KV", False),
            ([(4000, 50000)], {"is_cuda": False}, "MLA", True),
            ([(4000, 50000)], {"disable_chunked_prefix_cache": True}, "MLA", True),
            ([(4000, 50000)], {"enable_deterministic_inference": True}, "MLA", True),
            ([(8192, 0)], {"unscaled": 8192}, "MHA", False),
            ([(8193, 0)], {"unscaled": 8192}, "MLA", True),
            ([(4000, 4000)], {"unscaled": 8192}, "MHA_ONE_SHOT", False),
            ([(4000, 4000), (1, 8192)], {"unscaled": 8192}, "MLA", True),
        ],
    )
    def test_mla_expands_where_that_pays(self, resolve, monkeypatch, requests, change, form, keeps_graph):
        from sglang.srt.model_executor.forward_mode import ForwardMode

        from pagefold.engines.sglang import _latent

        usual = {"is_cuda": True, "disable_chunked_prefix_cache": False, "enable_deterministic_inference": False}
        facts, (new, cached) = SimpleNamespace(**usual | change), zip(*requests, strict=True)
        monkeypatch.setattr(_latent, "get_schedule", lambda: facts)
        monkeypatch.setattr(_latent, "get_exec", lambda: SimpleNamespace(deterministic=facts))
        monkeypatch.setattr(_latent, "_unscaled_positions", change.get("unscaled", math.inf))
        batch = SimpleNamespace(forward_mode=ForwardMode.EXTEND, seq_lens=facts, get_max_chunk_capacity=lambda: 2**17)
        batch.extend_seq_lens_cpu, batch.extend_prefix_lens_cpu = new, cached
        batch.req_pool_indices, slots = torch.arange(len(new)), torch.arange(len(new) * max(cached)).view(len(new), -1)
        slots[1:, : change.get("shared", 0)] = slots[0, : change.get("shared", 0)]
        monkeypatch.setattr(_latent, "get_req_to_token_pool", lambda: SimpleNamespace(req_to_token=slots))
        assert _latent.keeps_its_graph(16, batch) == keeps_graph
        assert [_latent.form_of(SimpleNamespace(num_local_heads=16), batch).name for _ in range(2)] == [form] * 2

    def test_mla_passes_its_queries_in_parts_unless_it_scales_them(self, resolve, monkeypatch):
        from pagefold.engines.sglang import _latent

        monkeypatch.setattr(_latent, "TAKE_PARTS", ["fa3"])
        monkeypatch.setattr(_latent, "_unscaled_positions", math.inf)
        scaled = {"original_max_position_embeddings": 8192, "beta": 0.1}
        for scaling, names in ((None, ["fa3", "pagefold"]), (scaled, ["fa3"]), (None, ["fa3"])):
            _latent.join(SimpleNamespace(hf_text_config=SimpleNamespace(llama_4_scaling=scaling)))
            assert names == _latent.TAKE_PARTS


def tiny_config(family, name):
    config = tiny(family).config
    config.architectures = [name]
    return config
