"""As test_vllm_gpu.py, for models that encode, or take images or sound.

A case saves its model, and returns its prompts, its engine's options, and what gives an answer's distances from
transformers in float32. The first answer, held against the last prompt, shows what a fault would cost.
"""

import pytest
import torch
from engines import test_vllm_gpu
from engines.test_vllm_gpu import LIMITS, SHARED_CARD, SMALL, TRITON, WINDOW, Case, draw, publish, serve
from support.vllm_engine import distance, needs_vllm
from support.vllm_media import random_images, save_gemma3_with_images, save_tokenizer, save_whisper
from support.vllm_models import random_model, save_model

pytestmark = needs_vllm
folder = test_vllm_gpu.folder  # a fixture


def modernbert(folder):
    model = random_model("ModernBertModel", **SMALL, local_attention=128, cls_token_id=1, sep_token_id=2)
    save_model(model.bfloat16().float(), folder)
    save_tokenizer(folder)
    prompts = [draw(length, length) for length in (700, 5, 130)]
    prompts.append(prompts[0][:400] + draw(300, "other"))

    def gaps(index, answer):  # of tokens before any that differ
        with torch.no_grad():
            states = model(torch.tensor([prompts[index]])).last_hidden_state[0]
        return (torch.tensor(answer["states"]) - states)[:400].abs().mean(1)

    return [{"prompt_token_ids": each} for each in prompts], {"runner": "pooling", "max_model_len": 2048}, gaps


def gemma3_with_images(folder):
    text_config = WINDOW | {"head_dim": 256, "initializer_range": 0.02, "query_pre_attn_scalar": 3, "vocab_size": 128}
    model, processor = save_gemma3_with_images(
        folder, text_config | {"layer_types": ["sliding_attention", "full_attention"]}
    )
    text, images = "w20 <start_of_image> " + "w21 w22 w24 " * 80 + "<start_of_image> w23", random_images(6)
    pairs = images[:2], images[2:4], images[4:]

    def gaps(index, answer):
        inputs = processor(text=text, images=pairs[index], return_tensors="pt")

        def with_images(ids):
            return model(ids, pixel_values=inputs["pixel_values"], token_type_ids=(ids == 5).long())

        return distance(with_images, inputs["input_ids"][0].tolist(), answer["tokens"], answer["logprobs"])

    options = {"limit_mm_per_prompt": {"image": 2}, "max_model_len": 1024, "max_num_batched_tokens": 256}
    options |= TRITON if torch.cuda.is_available() else {}
    return [{"prompt": text, "multi_modal_data": {"image": each}} for each in pairs], options, gaps


def whisper(folder):
    model, extractor = save_whisper(folder)
    sounds, start = [torch.linspace(0, top, 160000).square().sin().numpy() for top in (60, 300, 700)], [1, 7, 8, 9]

    def gaps(index, answer):
        features = extractor(sounds[index], sampling_rate=16000, return_tensors="pt")
        return distance(
            lambda ids: model(**features, decoder_input_ids=ids), start, answer["tokens"], answer["logprobs"]
        )

    heard = [{"prompt": "", "multi_modal_data": {"audio": (sound, 16000)}} for sound in sounds]
    prompts = [{"encoder_prompt": each, "decoder_prompt": {"prompt_token_ids": start}} for each in heard]
    return prompts, {"max_model_len": 448, "max_num_batched_tokens": 3000}, gaps


def compare(make, folder, logs, **options):
    prompts, own, gaps = make(folder)
    files = [folder / f"prompt-{index}" for index in range(len(prompts))]
    for prompt, file in zip(prompts, files, strict=True):
        torch.save(prompt, file)
    rounds = [[(str(file), 64, False) for file in files]]
    options |= SHARED_CARD | {"max_num_seqs": 4, "skip_tokenizer_init": False} | own
    results, failures = serve(["pagefold", "stock"], Case(make.__name__, {}), folder, rounds, logs, **options)
    assert not failures, "\n\n".join(failures)
    (ours,), (stock,) = (results[name]["rounds"] for name in ("pagefold", "stock"))
    near, theirs = (torch.cat(list(map(gaps, range(len(files)), each["answers"]))).mean() for each in (ours, stock))
    fault = gaps(len(files) - 1, ours["answers"][0]).mean()
    publish(logs, [f"pagefold: {near:.4f}", f"stock: {theirs:.4f}", f"with another input: {fault:.4f}"])
    assert "attention" in ours["calls"] and "attention" not in stock["calls"]
    assert near <= LIMITS["new tokens"] * theirs < fault / 2


CASES = pytest.mark.parametrize("make", [modernbert, gemma3_with_images, whisper])


@pytest.mark.gpu
@CASES
def test_answers_are_as_close_as_stocks(make, folder, tmp_path):
    compare(make, folder, tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs the CPU's vLLM")
@CASES
def test_the_comparison_also_runs_on_the_cpu(make, folder, tmp_path):
    compare(make, folder, tmp_path, enforce_eager=True, block_size=32)
