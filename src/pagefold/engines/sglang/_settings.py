"""Wrappers of the steps in which SGLang resolves its settings, before it starts a process or loads a weight."""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.configs import model_config as models
from sglang.srt.configs.dots3 import Dots3Config
from sglang.srt.configs.hybrid_arch import mambaish_config
from sglang.srt.configs.step5 import Step5Config
from sglang.srt.environ import envs

from _pagefold_sglang import NAME, OPTIONS
from pagefold._contract.limits import MAX_TREE_TOKENS
from pagefold.engines.sglang._images import images_of
from pagefold.engines.sglang._refusals import refuse
from pagefold.engines.sglang._tables import LARGEST_PAGE

_logger = logging.getLogger(__name__)

# SGLang holds these to lists of its own backends, for their sinks, windows or chunks.
_LISTED = {"GptOssForCausalLM", "Exaone4ForCausalLM", "ExaoneMoEForCausalLM", "ExaoneMoeForCausalLM"}
_LISTED |= {"Llama4ForCausalLM", "Llama4ForConditionalGeneration"}
_LISTED |= {"Gemma4ForCausalLM", "Gemma4ForConditionalGeneration", "Gemma4UnifiedForConditionalGeneration"}
_ON_EVERY_LIST = "triton"

_CACHE_DTYPES = "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"
_DRAFTERS = "", "EAGLE", "EAGLE3", "NEXTN", "NGRAM", "STANDALONE"
_UNSERVED_SIZES = "attn_cp_size", "attn_dp_size", "dcp_size"
_UNSERVED = (
    "cuda_graph_persistence",
    "dllm_algorithm",
    "enable_amd_monokernel",
    "enable_hisparse",
    "enable_kv_cache_sharding",
    "enable_mis",
    "enable_multi_layer_eagle",
    "enable_nvidia_megakernel",
    "enable_page_major_kv_layout",
    "enable_prefill_cp",
    "enable_torch_compile",
    "enable_two_batch_overlap",
    "enable_unified_memory",
    "prefill_only_disable_kv_cache",
    "speculative_adaptive",
    "speculative_draft_sink_size",
    "speculative_draft_window_size",
    "training_free_loop",
)


def admit_model(arguments: Any, adjust: Callable[[Any], None]) -> None:
    """Around the model's own adjustments."""
    model, settings = model_config_of(arguments), resolving_view(arguments)
    refuse_model(model)
    if images_of(model):
        _keep_prompts_whole(arguments)
    listed = model.hf_config.architectures[0] in _LISTED
    ours = [option for option in OPTIONS if listed and getattr(settings, option) == NAME]
    _declare(arguments, dict.fromkeys(ours, _ON_EVERY_LIST))
    adjust(arguments)
    _declare(arguments, {option: NAME for option in ours if getattr(settings, option) == _ON_EVERY_LIST})


def review(arguments: Any, step: Callable[[Any], None]) -> None:
    """Around the first step, ahead of SGLang's own complaints, and the last, when it has made its own choices."""
    settings = resolving_view(arguments)

    def spelled(option: str) -> str:
        value = getattr(settings, option)
        origin = "" if getattr(arguments, option) == value else ", which SGLang chose"
        return f"--{option.replace('_', '-')}{'' if value is True else f' {value}'}{origin}"

    drafts, page_size = settings.speculative_num_draft_tokens or 0, settings.page_size or 1
    graphs = getattr(settings.cuda_graph_config, "prefill", None)
    refuse(
        {
            **{spelled(option): getattr(settings, option) not in (NAME, None) for option in OPTIONS},
            **{spelled(option): getattr(settings, option) for option in _UNSERVED},
            **{spelled(option): getattr(settings, option) > 1 for option in _UNSERVED_SIZES},
            spelled("device"): settings.device not in (None, "cpu", "cuda"),
            spelled("kv_cache_dtype"): settings.kv_cache_dtype not in _CACHE_DTYPES,
            f"{spelled('page_size')}, which does not divide {LARGEST_PAGE}": LARGEST_PAGE % page_size,
            spelled("speculative_algorithm"): (settings.speculative_algorithm or "").upper() not in _DRAFTERS,
            f"{spelled('speculative_num_draft_tokens')}, past {MAX_TREE_TOKENS}": drafts > MAX_TREE_TOKENS,
            "--cuda-graph-backend-prefill full": graphs and graphs.backend == "full",
        }
    )
    step(arguments)


def refuse_model(model: Any) -> None:
    """`model` is a `ModelConfig`. SGLang would send all or some layers of most of these to other kernels."""
    config, name = model.hf_config, model.hf_config.architectures[0]
    is_sparse = models.is_deepseek_dsa(config) or models.is_deepseek_v4(config) or models.is_minimax_sparse(config)
    is_sparse |= isinstance(model.hf_text_config, Dots3Config | Step5Config)
    # Only a backend of MiniCPM's own knows that its layers are sparse.
    is_sparse |= getattr(config, "has_minicpm_sparse_attention", False) and not envs.SGLANG_MINICPM_FORCE_DENSE.get()
    refuse(
        {
            f"the sparse attention of {name}": is_sparse,
            f"the linear or recurrent layers of {name}": mambaish_config(model) or model.attention_arch.name == "SSM",
            f"the cross attention of {name}": model.is_encoder_decoder,
        }
    )


def _keep_prompts_whole(arguments: Any) -> None:
    """An image's first tokens see its last, so a step must hold all of it."""
    asked = arguments.chunked_prefill_size
    refuse({f"--chunked-prefill-size {asked}, which would cut images that are seen both ways": (asked or 0) > 0})
    if asked is None:
        _logger.warning("pagefold switches chunked prefill off, since this model sees each image both ways")
        _declare(arguments, {"chunked_prefill_size": -1})


def _declare(arguments: Any, values: dict[str, Any]) -> None:
    if values:
        declare_resolution(arguments, NAME, **values)
