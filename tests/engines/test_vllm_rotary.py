"""`Rotary` takes vLLM's table as it is."""

import pytest
import torch
from support.cases import assert_same_bits
from support.vllm_engine import needs_vllm

import pagefold as pf


@needs_vllm
@pytest.mark.parametrize("is_neox_style", [True, False])
@pytest.mark.parametrize("rotary_dim", [64, 24])
def test_append_rotates_as_vllms_layer_does(rotary_dim, is_neox_style):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding

    with set_current_vllm_config(VllmConfig()):
        layer = RotaryEmbedding(64, rotary_dim, 100, 10000.0, is_neox_style, torch.float32)
    (q, k), positions = torch.randn(3, 6, 64).split([4, 2], 1), torch.tensor([99, 0, 7])
    expected = layer.forward_native(positions, q.clone(), k.clone())
    cache, rotary = (
        pf.Cache.zeros(k.shape, k.dtype),
        pf.Rotary(layer.cos_sin_cache, positions, interleaved=not is_neox_style),
    )
    pf.append(cache, k, k, torch.arange(3), rotary=rotary, q=q)
    assert_same_bits([q, cache.k], expected)


@needs_vllm
def test_append_rotates_the_last_elements_as_vllms_deepseek_v4_does():
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import DeepseekV4ScalingRotaryEmbedding

    with set_current_vllm_config(VllmConfig()):
        layer = DeepseekV4ScalingRotaryEmbedding(64, 16, 50, 10000.0, False, 2.0, torch.float32)
    (q, k), positions = torch.randn(3, 5, 64).split([4, 1], 1), torch.tensor([99, 0, 7])
    expected, cache = layer.forward_native(positions, q.clone(), k.clone()), pf.Cache.latent(torch.zeros(3, 64), 64)
    rotary = pf.Rotary(layer.cos_sin_cache, positions, interleaved=True, last=True)
    pf.append(cache, k, None, torch.arange(3), rotary=rotary, q=q)
    assert_same_bits([q, cache.k], expected)
