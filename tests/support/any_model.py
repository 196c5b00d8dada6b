"""A tiny random model of any architecture that transformers has, with all its kinds of layer."""

import copy
import re
import sys

import torch
from support.tiny_models import left_padded, transformers

# Configs differ in what they call their sizes.
_NAMES_BY_VALUE = {
    0: "pad_token_id",
    1: "bos_token_id decoder_start_token_id depth n_group topk_group n_groups num_expert_group indexer_kv_heads "
    "attn_layer_offset",
    2: "eos_token_id num_key_value_heads num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts "
    "num_kv_shared_layers max_window_layers num_layers zero_expert_num encoder_layers decoder_layers "
    "num_decoder_layers linear_num_key_heads swa_num_key_value_heads attn_layer_period hc_count hc_mult "
    "hc_sinkhorn_iters index_topk_blocks",
    4: "num_hidden_layers n_layer num_attention_heads n_head num_heads num_experts n_routed_experts num_local_experts "
    "moe_num_experts laurel_rank encoder_attention_heads decoder_attention_heads linear_num_value_heads "
    "linear_num_heads swa_num_attention_heads index_block_size index_kpool indexer_compress_ratio d_rel",
    8: "sliding_window attention_chunk_size qk_rope_head_dim qk_nope_head_dim rotary_dim hidden_size_per_layer_input "
    "sliding_window_size attention_window_size mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size "
    "mamba_chunk_size chunk_size mamba_dt_rank hc_lowrank index_topk indexer_budget",
    16: "head_dim v_head_dim q_lora_rank moe_intermediate_size shared_expert_intermediate_size d_kv swa_head_dim "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size expert_ffn_hidden_size mamba_d_head "
    "moe_shared_expert_intermediate_size linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim "
    "index_head_dim indexer_head_dim rel_extent",
    32: "intermediate_size ffn_dim ffn_hidden_size global_head_dim kv_lora_rank d_ff encoder_ffn_dim decoder_ffn_dim "
    "index_n_heads indexer_n_heads",  # with few heads, an indexer's scores would tie at 0
    64: "hidden_size n_embd d_model embed_dim word_embed_proj_dim out_hidden_size lru_width",
    128: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size mamba_d_ssm",
}
SIZES = {name: value for value, names in _NAMES_BY_VALUE.items() for name in names.split()}
SIZES |= {"initializer_range": 0.2, "init_std": 0.2, "attn_logit_softcapping": 1.0}
SIZES |= dict.fromkeys(["use_sliding_window", "is_decoder", "scale_attn_by_inverse_layer_idx"], True)
_HYBRID = ["linear_attention", "full_attention"] * 2
_DENSE_THEN_SPARSE = ["dense", "sparse"] * 2
_THREE_AXES = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}
_IMAGE = {"image_size": 8, "patch_size": 4}
_QUERIES = {"num_query_tokens": 1, "image_token_index": 100}
_CODEC = {"num_filters": 2, "depths": [1] * 7}
OWN = {  # where the defaults lack a kind of layer, or the sizes above do not suit
    "apertus1p5": {"image_token_offset": 100, "audio_token_offset": 116},
    "apertus1p5_vision_tokenizer": {"codebook_size": 16, "base_channels": 32, "num_res_blocks": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "blip-2": _QUERIES,
    "blip_2_vision_model": _IMAGE,
    "blip_text_model": {"encoder_hidden_size": 64},
    "blip_vision_model": _IMAGE,
    "blt": {"encoder_hash_byte_group_vocab": 16, "num_hidden_layers": 4},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "chameleon": {"vocabulary_map": {"<image>": 100}},
    "cohere_asr_v2_alignment_head": {"word_timestamp_layer": 1, "word_boundary_layer": 2},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _THREE_AXES}},
    "dbrx": {
        "n_heads": 4,
        "n_layers": 4,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 64, "moe_num_experts": 4},
    },
    "deepseek_ocr2_text": {"mlp_layer_types": _DENSE_THEN_SPARSE},
    "dia": {"delay_pattern": [0, 1]},
    "dia_decoder": {"cross_hidden_size": 64, "num_channels": 2},
    "diffusion_gemma": {"canvas_length": 4},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "dots3_note_text": {
        **{f"swa_{name}": 16 for name in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "v_head_dim")},
        "swa_head_dim": 24,
        "swa_num_attention_heads": 2,
        "swa_num_key_value_heads": 2,
        "shared_experts_intermediate_size": 16,
    },
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64},
    "emu3": {"vocabulary_map": {"<image>": 100}},
    "emu3_vqgan": {"codebook_size": 16, "base_channels": 32, "num_res_blocks": 1},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [16, 16], "rope_parameters": _THREE_AXES},
    "florence_vision": {"embed_dim": [32] * 4, "num_heads": [4] * 4, "num_groups": [4] * 4, "projection_dim": 64},
    "fun_asr_nano": {"adaptor_config": {"hidden_size": 64, "intermediate_size": 16}},
    "glm4v_text": {"hidden_size": 256},
    "glm5_next_text": {"qk_rope_head_dim": 0},
    "glm_ocr_text": {"hidden_size": 256},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/1"},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_vl_text": {"rope_parameters": _THREE_AXES},
    "hy_v4_vl_text": {"rope_parameters": _THREE_AXES | {"mrope_section": [2, 1, 1]}},
    "idefics_vision": _IMAGE,
    "inkling2_vision": {"text_hidden_size": 64, "projection_hidden_dim": 64},
    "inkling_text": {"log_scaling_n_floor": 6},
    "instructblip": _QUERIES,
    "instructblip_vision_model": _IMAGE,
    "instructblipvideo": {"num_query_tokens": 1, "video_token_index": 100},
    "instructblipvideo_vision_model": _IMAGE,
    "janus_vqgan": {"base_channels": 32, "num_res_blocks": 1, "projection_dim": 64, "image_token_embed_dim": 64},
    "kolibri1_1": {"index_num_heads": 2, "index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "kosmos-2": {"latent_query_num": 1},
    "kosmos_2_text_model": {"layers": 2, "attention_heads": 4},
    "kosmos_2_vision_model": _IMAGE,
    "kyutai_speech_to_text": {"audio_pad_token_id": 0, "num_codebooks": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "mimi": {"upsample_groups": 64, "num_quantizers": 8, "num_filters": 4},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2, "index_n_heads": 2},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_spark_audio": {"hidden_sizes": [16] * 4},
    "muse_spark_text": {"moe_hidden_size": 64},
    "musicgen_decoder": {"pad_token_id": 128, "bos_token_id": 128, "is_decoder": None},
    "musicgen_melody_decoder": {"pad_token_id": 128, "bos_token_id": 128, "is_decoder": None},
    "nemotron3_5_transcribe_word_timestamp": {"blank_token_id": 1},
    "nemotron3_diarization": {"head_config": {"audio_hidden_size": 64}},
    "qwen2_5_omni_text": {"hidden_size": 512},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 100},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 100},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "switch_transformers": {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    "udop": _IMAGE | {"decoder_start_token_id": 1},
    "unlimited_ocr_text": {"num_key_value_heads": 4},
    "vibevoice_acoustic_tokenizer": _CODEC,
    "vibevoice_acoustic_tokenizer_encoder": _CODEC,
    "wavtokenizer_encoder": {"codebook_dim": 64, "codebook_size": 12},
    "whisper": {"max_source_positions": 10, "num_mel_bins": 8, "begin_suppress_tokens": []},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
ATTEMPTS = [  # a config may take only some changes. None keeps the default
    {},
    {"layer_types": None, "sliding_window": None},
    {"layer_types": None, "num_hidden_layers": None, "num_kv_shared_layers": None},
    {"layer_types": None, "head_dim": None, "hidden_size": 512},
]
MOST_PARAMETERS = 60_000_000
_MIXER = re.compile(
    r"(Mamba\w*|DeltaNet|(Delta|Lightning|Linear)Attention|ShortConv\w*|RecurrentBlock|Indexer|Compressor)$"
)
_TASKS = "CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ"


def classes():
    """The name of each architecture's class. An encoder-decoder is built whole."""
    auto = transformers.models.auto.modeling_auto
    named = {name: each for task in _TASKS for name, each in getattr(auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items()}
    return named | {
        name: auto.MODEL_FOR_TEXT_TO_WAVEFORM_MAPPING_NAMES[name] for name in ("musicgen", "musicgen_melody")
    }


def shrunk(config_class, attempt, changes):
    default = config_class()
    fields = vars(default) | {alias: vars(default).get(name) for alias, name in default.attribute_map.items()}
    options = {name: size for name, size in SIZES.items() if name in fields and not isinstance(fields[name], list)}
    for name in {"layer_types", "mlp_layer_types"} & vars(default).keys():
        if fields[name]:
            options[name] = (list(dict.fromkeys(fields[name])) * 4)[:4]
    if "kv_lora_rank" in fields:
        attempt = attempt | {"num_key_value_heads": 4, "head_dim": None}
    if "layer_types" in attempt:
        attempt = attempt | {"mlp_layer_types": None}
    if default.is_encoder_decoder:
        attempt = attempt | {"is_decoder": None, "num_hidden_layers": None if "encoder_layers" in fields else 4}
    parts = [name for name in default.sub_configs if fields.get(name)]
    options |= {name: shrunk(type(fields[name]), attempt, changes) for name in parts}
    options = {name: attempt.get(name, value) for name, value in options.items()} | OWN.get(default.model_type, {})
    options |= {name: value for name, value in changes.items() if name in fields or not default.sub_configs}
    return config_class(**{name: value for name, value in options.items() if value is not None})


def missing_layers(model):
    """The kinds of layer that its default config names or its source defines, and that it lacks."""
    config, default = (each.get_text_config(decoder=True) for each in (model.config, type(model.config)()))
    named, built = (set(getattr(each, "layer_types", None) or ()) for each in (default, config))
    classes = {type(module) for module in model.modules()}
    source = sys.modules[type(model.get_decoder()).__module__]
    defined = {name for name, each in vars(source).items() if getattr(each, "__module__", None) == source.__name__}
    mixers = {name for name in defined if _MIXER.search(name) and issubclass(getattr(source, name), torch.nn.Module)}
    unbuilt = {name for name in mixers if not any(issubclass(each, getattr(source, name)) for each in classes)}
    return sorted((named - built) | unbuilt) if config.model_type == default.model_type else []


def eager_model(model_type, attempt=None, **changes):
    model_class = getattr(transformers, classes()[model_type])
    config = shrunk(model_class.config_class, attempt or {}, changes)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        if model_class(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise MemoryError("it stays large")
    torch.manual_seed(0)
    model = model_class(config).eval()
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():  # such as sinks and biases
            parameter.data.normal_(std=0.2)
    if missing := missing_layers(model):
        raise LookupError(f"it lacks {', '.join(missing)}")
    return model


def _encoded(states):
    output = transformers.modeling_outputs.BaseModelOutput(states)
    output.attention_mask = None  # which some speech models read
    return output


def prompts_for(model, lengths, device="cpu"):
    """Left-padded. An encoder-decoder gets them for its decoder, and a padded text or random states to attend to."""
    inputs = left_padded(lengths, device)
    if not model.config.is_encoder_decoder:
        return inputs
    source = {
        name: value.flip(1) for name, value in left_padded([length // 2 + 3 for length in lengths], device).items()
    }
    if model.main_input_name != "input_ids":
        states = torch.randn(len(lengths), 10, 64, generator=torch.Generator().manual_seed(2)).to(device)
        source = {"encoder_outputs": _encoded(states)}
    return source | {f"decoder_{name}": value for name, value in inputs.items()}
