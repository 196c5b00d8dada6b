"""Tiny random models that take images or sound, with the processors that vLLM loads beside them."""

import random
import sys
from types import SimpleNamespace

import torch
from support.vllm_models import random_model, save_model


def save_tokenizer(path):
    """Of 128 words, among them those that Gemma puts around images and sounds."""
    import tokenizers
    import transformers

    special = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special |= {"video_token": "<|video|>", "boa_token": "<boa>", "eoa_token": "<eoa>", "audio_token": "<audio>"}
    words = ["<pad>", "<bos>", "<eos>", *special.values(), *("\n" * count for count in range(1, 5))]
    words += [f"w{number}" for number in range(len(words), 128)]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<bos>", eos_token="<eos>", extra_special_tokens=special
    )
    tokenizer.save_pretrained(path)
    return tokenizer


def random_images(count):
    from PIL import Image

    return [Image.frombytes("RGB", (32, 32), random.Random(seed).randbytes(3 * 32 * 32)) for seed in range(count)]


def stand_in_for_gemma3s_resizer(monkeypatch):
    """vLLM imports the one that needs torchvision, for an annotation."""
    from transformers import Gemma3ImageProcessorPil

    stand_in = SimpleNamespace(Gemma3ImageProcessor=Gemma3ImageProcessorPil)
    monkeypatch.setitem(sys.modules, "transformers.models.gemma3.image_processing_gemma3", stand_in)


def save_gemma3_with_images(path, text_config):
    """Returns the model and its processor. An image is 16 tokens of id 5."""
    from safetensors.torch import save_file
    from transformers import Gemma3ImageProcessorPil, Gemma3Processor

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = random_model(
        "Gemma3ForConditionalGeneration",
        text_config=text_config,
        vision_config=sizes | {"image_size": 32, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=3,
        eoi_token_index=4,
        image_token_index=5,
    )
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)  # which starts as zeros
    save_model(model.bfloat16().float(), path)
    weights = {name.replace("tower.", "tower.vision_model."): each.clone() for name, each in model.state_dict().items()}
    save_file(weights, path / "model.safetensors")  # under the names of the published checkpoints
    resizer = Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
    processor = Gemma3Processor(resizer, save_tokenizer(path), image_seq_length=16)
    processor.save_pretrained(path)
    return model, processor


def save_whisper(path):
    """Returns the model and its extractor of features. Its heads are as wide as published ones."""
    import transformers

    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 256}
    settings = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
    tokens |= {"vocab_size": 128, "suppress_tokens": None, "begin_suppress_tokens": None}
    model = random_model("WhisperForConditionalGeneration", d_model=256, init_std=0.1, **settings, **tokens)
    save_model(model.bfloat16().float(), path)
    extractor, words = transformers.WhisperFeatureExtractor(), {f"w{number}": number for number in range(127)}
    transformers.WhisperProcessor(extractor, transformers.WhisperTokenizer(words, [])).save_pretrained(path)
    return model, extractor
