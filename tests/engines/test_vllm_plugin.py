"""The switch: what PAGEFOLD_VLLM does, what it leaves alone, and what it refuses."""

import os
import pickle
import pkgutil
import subprocess
import sys
import tomllib
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from support import ROOT
from support.vllm_engine import needs_vllm, plugin_variable

import _pagefold_vllm
from _pagefold_vllm import releases


def test_without_the_variable_the_entry_point_imports_nothing():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    program = f"""
import pkgutil, sys
before = set(sys.modules)
pkgutil.resolve_name({project["entry-points"]["vllm.general_plugins"]["pagefold"]!r})()
print(*set(sys.modules) - before)
"""
    environment = {name: value for name, value in os.environ.items() if name != "PAGEFOLD_VLLM"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment).split() == [b"_pagefold_vllm"]


@pytest.mark.parametrize("version", ["0.31.2", "0.37.0", "0.320.0", "dev"])
def test_another_vllm_is_refused_unless_switched_off(monkeypatch, tmp_path, version):
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version, __file__=tmp_path / "__init__.py"))
    monkeypatch.setitem(sys.modules, "vllm.plugins", SimpleNamespace())
    monkeypatch.setenv("PAGEFOLD_VLLM", "0")
    _pagefold_vllm.register()
    monkeypatch.setenv("PAGEFOLD_VLLM", "1")
    with pytest.raises(RuntimeError, match=f"vLLM is {version}, and this pagefold serves 0.32 to 0.36"):
        _pagefold_vllm.register()


@needs_vllm
class TestInVllm:
    @pytest.fixture
    def platform(self):
        from vllm.platforms import current_platform
        from vllm.plugins import load_general_plugins

        with plugin_variable("1"):
            load_general_plugins()
            yield current_platform

    @pytest.fixture(params=["cpu", "cuda"])
    def choose(self, request, platform, monkeypatch):
        """A layer's backend. CUDA's own selection, which the plugin leaves as it is, needs no more than a stand-in."""
        from vllm.config import AttentionConfig, VllmConfig
        from vllm.v1.attention.selector import AttentionSelectorConfig, get_attn_spec_kind

        if request.param == "cuda":
            monkeypatch.setitem(sys.modules, "vllm._C_stable_libtorch", MagicMock())
            from vllm.platforms.cuda import CudaPlatformBase as platform
            from vllm.platforms.interface import DeviceCapability

            monkeypatch.setattr(platform, "get_device_capability", lambda: DeviceCapability(9, 0))

        def chosen(settings=None, sparse_model=False, **needs):
            monkeypatch.setattr("pagefold.engines.vllm._plugin._is_sparse", lambda _: sparse_model)
            kinds = VllmConfig(attention_config=AttentionConfig(**settings or {})).attention_config.backend_per_kind
            plain = {"head_size": 64, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": None}
            layer = AttentionSelectorConfig(**plain | needs)
            kind = get_attn_spec_kind(layer.use_mla, layer.has_sliding_window, layer.attn_type)
            return pkgutil.resolve_name(platform.get_attn_backend_cls(kinds[kind.value], layer)).get_name()

        chosen.platform = platform
        return chosen

    @pytest.mark.parametrize(("value", "message"), [("1", r"vLLM is 0\.31\.0"), ("maybe", "PAGEFOLD_VLLM='maybe'")])
    def test_an_error_stops_every_try_to_start(self, monkeypatch, value, message):
        import vllm

        monkeypatch.setattr(vllm, "__version__", "0.31.0")
        with plugin_variable(value):
            for _ in range(2):
                with pytest.raises((RuntimeError, ValueError), match=message):
                    vllm.EngineArgs()

    @pytest.mark.parametrize(
        ("needs", "named"),
        [
            ({"use_pcp": True}, "PCP"),
            ({"use_mla": True, "head_size": 576, "use_pcp": True}, "PCP"),
            ({"use_mla": True, "head_size": 576, "use_sparse": True}, "sparse"),
            ({"use_mla": True, "head_size": 576, "kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype"),
            ({"use_mla": True, "head_size": 576, "use_rswa": True}, "R-SWA"),
            ({"use_mla": True, "head_size": 576, "kv_cache_dtype": "int8_per_token_head"}, "kv_cache_dtype"),
            ({"kv_cache_dtype": "int4_per_token_head"}, "kv_cache_dtype"),
            ({"kv_cache_dtype": "nvfp4_4over6"}, "kv_cache_dtype"),
            ({"kv_cache_dtype": "float16"}, "kv_cache_dtype=float16 is neither"),
            ({"head_size": 640}, "head_size"),
            ({"block_size": 8}, "block_size"),
        ],
    )
    def test_what_it_cannot_do_is_refused_by_name(self, choose, needs, named):
        with pytest.raises(ValueError, match=rf"(cannot serve this model \(|Reason: \[.){named}.*unset PAGEFOLD_VLLM"):
            choose(**needs)

    @pytest.mark.parametrize("backend", [None, "PAGEFOLD", "TRITON_ATTN"])
    def test_every_kind_of_layer_gets_its_backend(self, choose, backend):
        for needs in ({}, {"has_sliding_window": True}, {"attn_type": "encoder_only"}, {"attn_type": "encoder"}):
            assert choose({"backend": backend}, **needs) == "PAGEFOLD"
        assert choose({"backend": backend}, use_mla=True, head_size=576) == "PAGEFOLD_MLA"

    @pytest.mark.parametrize("setting", ["use_dcp", "use_batch_invariant"])
    def test_a_setting_is_accepted(self, choose, setting):
        assert choose(**{setting: True}) == "PAGEFOLD"
        assert choose(**{setting: True}, use_mla=True, head_size=576) == "PAGEFOLD_MLA"

    @pytest.mark.parametrize(
        ("name", "rows"),
        [("fp8", (8, 256)), ("int8_per_token_head", (8, 264)), ("fp8_per_token_head", (8, 264)), ("nvfp4", (16, 72))],
    )
    def test_a_cache_dtype_is_accepted_and_its_pages_have_room_for_scales(self, choose, name, rows):
        from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

        from pagefold.engines.vllm._dense import Nvfp4Spec, PagefoldBackend

        assert choose(kv_cache_dtype=name) == "PAGEFOLD"
        sizes = {"block_size": 16, "num_kv_heads": 8, "head_size": 128, "dtype": torch.uint8}
        spec = PagefoldBackend.customize_spec(AttentionSpec(**sizes, kv_quant_mode=get_kv_quant_mode(name)))
        assert (spec.num_heads, spec.state_content_size_bytes) == rows
        assert isinstance(spec, Nvfp4Spec) == (name == "nvfp4" and releases.has(releases.SLICES_PAGES))

    def test_nvfp4_is_refused_where_its_pages_would_be_misread(self, platform, monkeypatch):
        config = MagicMock(use_v2_model_runner=False, **{"model_config.is_hybrid": False})
        config.compilation_config.static_forward_context = {"layer": SimpleNamespace(kv_cache_dtype="nvfp4")}
        config.cache_config.block_size = 48
        with pytest.raises(ValueError, match="kv_cache_dtype=nvfp4 with a KV connector, with block_size=48"):
            platform.update_block_size_for_backend(config)
        config.cache_config.block_size = 64
        platform.update_block_size_for_backend(config)
        monkeypatch.setattr(type(platform), "is_device_capability_family", staticmethod(lambda family: family == 100))
        with pytest.raises(ValueError, match="kv_cache_dtype=nvfp4 with a KV connector, on sm_100"):
            platform.update_block_size_for_backend(config)
        config.kv_transfer_config = None
        platform.update_block_size_for_backend(config)
        monkeypatch.setenv("VLLM_KV_CACHE_LAYOUT", "LHBNC")
        with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT=LHBNC parts a page's heads"):
            platform.update_block_size_for_backend(config)

    @pytest.mark.parametrize(
        ("name", "connector", "first"),
        [("int8_per_token_head", None, "LBHNC"), ("fp8_per_token_head", object(), "LBNHC"), ("fp8", None, "LBNHC")],
    )
    def test_rows_with_scales_lie_head_by_head_unless_a_connector_holds_them(self, platform, name, connector, first):
        from vllm.v1.attention.backends.utils import get_supported_kv_cache_layouts

        from pagefold.engines.vllm._dense import PagefoldBackend

        config = MagicMock(use_v2_model_runner=False, kv_transfer_config=connector, **{"model_config.is_hybrid": False})
        config.compilation_config.static_forward_context = {"layer": SimpleNamespace(kv_cache_dtype=name)}
        platform.update_block_size_for_backend(config)
        layouts = get_supported_kv_cache_layouts([PagefoldBackend])
        assert layouts[0].name == first and set(layouts) == set(type(layouts[0]))

    def test_a_sparse_model_gets_its_backend_or_is_refused(self, choose):
        layer = {"sparse_model": True, "use_mla": True, "head_size": 576, "use_sparse": True}
        assert choose(**layer, kv_cache_dtype="fp8_ds_mla") == "PAGEFOLD_SPARSE_MLA"
        for need, named in {"use_dcp": "DCP", "use_pcp": "PCP", "use_batch_invariant": "batch invariance"}.items():
            with pytest.raises(ValueError, match=f"{named} not supported.*unset PAGEFOLD_VLLM"):
                choose(**layer, **{need: True})
        with pytest.raises(ValueError, match="non-sparse not supported"):
            choose(**layer | {"use_sparse": False})

    def test_mla_gets_its_prefill_backend(self, choose):
        from vllm.v1.attention.backends.mla.prefill.selector import MLAPrefillSelectorConfig

        backend = choose.platform.get_mla_prefill_backend_cls(MLAPrefillSelectorConfig(dtype=torch.bfloat16))
        assert backend.get_name() == "PAGEFOLD"

    @pytest.mark.parametrize(
        ("settings", "named"),
        [
            ({"backend": "CPU_ATTN"}, "attention_backend=CPU_ATTN"),
            ({"mla_prefill_backend": "CPU"}, "mla_prefill_backend=CPU"),
            ({"backend_per_kind": {"sliding_window": "FLASH_ATTN"}}, r"\['sliding_window'\]=FLASH_ATTN"),
        ],
    )
    def test_another_backend_is_refused(self, platform, settings, named):
        from vllm.config import AttentionConfig, VllmConfig

        with pytest.raises(ValueError, match=f"{named} contradicts"):
            VllmConfig(attention_config=AttentionConfig(**settings))

    def test_decode_kernels_that_pass_any_backend_are_refused(self, platform):
        from vllm.config import VllmConfig

        VllmConfig(additional_config={"decode_backend": "auto"})
        with pytest.raises(ValueError, match=r"decode_backend=latency_specialized.*unset PAGEFOLD_VLLM"):
            VllmConfig(additional_config={"decode_backend": "latency_specialized"})

    def test_a_configuration_that_came_before_the_plugin_is_refused(self, platform):
        with pytest.raises(ValueError, match="made before pagefold was loaded"):
            platform.get_attn_backend_cls(None, None)
        with pytest.raises(ValueError, match="made before pagefold was loaded"):
            platform.update_block_size_for_backend(MagicMock(**{"attention_config.backend_per_kind": {}}))

    def test_a_model_that_names_its_own_backend_is_refused(self, platform):
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.attention import Attention
        from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

        config = VllmConfig()
        config.model_config = SimpleNamespace(dtype=torch.float32, is_mm_prefix_lm=False)
        with set_current_vllm_config(config):
            Attention(4, 64, 0.125, attn_backend=CPUAttentionBackend)
        with pytest.raises(ValueError, match="insists on CPUAttentionBackend"):
            platform.update_block_size_for_backend(config)

    @pytest.mark.parametrize("name", ["PAGEFOLD", "PAGEFOLD_MLA"])
    def test_its_name_unpickles_before_plugins_are_loaded(self, platform, name):
        from vllm.config import AttentionConfig
        from vllm.v1.attention.backends.registry import AttentionBackendEnum as Backends

        pickled, path = pickle.dumps(AttentionConfig(backend=name)), Backends[name].value
        del Backends._member_map_[name], Backends._value2member_map_[path]  # as in a new process
        Backends._member_names_.remove(name)
        delattr(Backends, name)
        assert pickle.loads(pickled).backend.get_class().get_name() == name

    @pytest.mark.parametrize("limited", [False, True])
    def test_runner_v2_keeps_a_long_image_that_layers_limit_to_their_window(self, platform, monkeypatch, limited):
        from vllm.multimodal.inputs import PlaceholderRange
        from vllm.v1.worker.gpu.model_states import default

        if releases.has(releases.KEEPS_LONG_IMAGES):
            pytest.skip("vLLM does so itself")
        monkeypatch.setattr(default, "compute_mm_prefix_ranges", default.compute_mm_prefix_ranges)
        config = MagicMock(use_v2_model_runner=True)
        config.model_config.is_mm_prefix_lm, config.model_config.is_hybrid = True, False
        layer = SimpleNamespace(mm_prefix_clamp_sliding_window=limited)
        config.compilation_config.static_forward_context = {"layer": layer}
        platform.update_block_size_for_backend(config)
        images = {"request": [SimpleNamespace(modality="image", mm_position=PlaceholderRange(2, 30))]}
        ranges = default.compute_mm_prefix_ranges(req_ids=["request"], mm_features=images, sliding_window=24)
        assert ranges == {0: [(2, 31)] if limited else []}

    @pytest.mark.parametrize(("version", "seen"), [("0.35.0", True), ("0.36.0", False)])
    def test_layers_see_undeclared_spans_until_they_can_choose(self, platform, monkeypatch, version, seen):
        monkeypatch.setattr("vllm.__version__", version)
        config, layer = MagicMock(), SimpleNamespace(use_mm_prefix=False)
        config.model_config.is_mm_prefix_lm = config.model_config.is_hybrid = False
        config.compilation_config.static_forward_context = {"layer": layer}
        platform.update_block_size_for_backend(config)
        assert layer.use_mm_prefix is seen

    @pytest.mark.parametrize(("load_format", "expected"), [("dummy", [0.5, 2]), ("auto", [-0.5, 2])])
    def test_dummy_weights_give_positive_scales(self, platform, load_format, expected):
        layer = SimpleNamespace(_k_scale=torch.tensor([-0.5, 2]), _v_scale=torch.tensor([-0.5, 2]))
        config = MagicMock(use_v2_model_runner=False)
        config.load_config.load_format, config.model_config.is_hybrid = load_format, False
        config.compilation_config.static_forward_context = {"layer": layer, "recurrent": SimpleNamespace()}
        platform.update_block_size_for_backend(config)
        assert layer._k_scale.tolist() == layer._v_scale.tolist() == expected

    def test_graphs_compiled_for_vllms_kernels_are_not_reused(self, platform):
        from vllm import envs

        assert envs.compile_factors()["PAGEFOLD_VLLM"] == "1"
