"""Arguments of `generate` for the tiny models that take more than text, or generate in a way of their own."""

import torch
from support.tiny_models import left_padded

IMAGE = 100  # the token


def media_inputs(model, lengths, pad_token):
    """None for any other model."""
    text, rows, columns = left_padded(lengths), len(lengths), max(lengths)
    text["input_ids"][text["attention_mask"] == 0] = pad_token
    source = {name: value.flip(1) for name, value in text.items()}
    seeded = torch.Generator().manual_seed(2)
    pixels, with_image = torch.randn(rows, 3, 8, 8, generator=seeded), text["input_ids"].clone()
    with_image[:, -2] = IMAGE
    image = text | {"input_ids": with_image, "pixel_values": pixels}
    instruction = {f"qformer_{name}": value for name, value in left_padded([4] * rows).items()}
    return {
        "blip": {"pixel_values": pixels},
        "blip-2": image,
        "dia": source,
        "diffusion_gemma": left_padded([columns] * rows) | {"max_denoising_steps": 2},  # eager fails on padding
        "idefics": text | {"pixel_values": pixels[:, None], "image_attention_mask": torch.ones(rows, columns, 1)},
        "instructblip": image | instruction,
        "instructblipvideo": image | instruction | {"pixel_values": pixels[:, None]},
        "kosmos-2": image | {"image_embeds_position_mask": with_image == IMAGE},
        "kyutai_speech_to_text": {"input_values": torch.randn(rows, 1, 8 * 1920, generator=seeded)},
        "musicgen": source | {"guidance_scale": 3.0},
        "musicgen_melody": source | {"guidance_scale": 3.0},
        "switch_transformers": source,  # whose forward call fails with `use_cache`
        "udop": source | {"bbox": torch.rand(rows, columns, 4, generator=seeded), "pixel_values": pixels},
        "voxtral_realtime": text | {"input_features": torch.randn(rows, 128, 8 * (columns + 6), generator=seeded)},
    }.get(model.config.model_type)
