"""Multi-token prediction and assistants. Any drafts give the same text, so the drafts too are held to eager's."""

import copy
from functools import partialmethod

import pytest
import torch
from support.any_model import eager_model
from support.tiny_models import GREEDY, assert_same_use, enable, left_padded, pair, transformers

pytestmark = pytest.mark.usefixtures("transformers_inference")


@pytest.mark.parametrize(("family", "depth"), [("deepseek_v3", 2), pytest.param("glm4_moe", 1, marks=pytest.mark.slow)])
def test_multi_token_prediction(device, family, depth, monkeypatch, calls):
    from transformers.modeling_layers import MtpModel

    drafts = []

    def load(main, **_):
        torch.manual_seed(1)
        model = MtpModel(main, depth).to(device).eval()
        for parameter in model.layers.parameters():
            parameter.normal_(std=0.2)
        model.register_forward_hook(lambda _, __, output: drafts.append(output[1]))
        return model

    def logits(model):
        drafts.clear()
        return *model.generate(**left_padded([20], device), **GREEDY, max_new_tokens=5, use_mtp=True).logits, *drafts

    monkeypatch.setattr(MtpModel, "from_pretrained", load)
    experts = {
        "n_routed_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "n_group": 1,
        "topk_group": 1,
    }
    assert_same_use(pair(family, device, num_hidden_layers=2, num_mtp_layers=depth, **experts), logits)
    assert drafts and calls["attend"] == 2 + len(drafts) * (2 + depth)


@pytest.mark.parametrize("served", [False, True], ids=["eager assistant", "both"])
def test_gemma4s_assistant_reads_the_targets_keys(device, served, monkeypatch):
    drafting = transformers.generation.candidate_generator.SinglePositionMultiTokenCandidateGenerator
    if transformers.__version__ < "5.20":  # 5.19 does not pass these unused arguments, but requires them
        monkeypatch.setattr(drafting, "__init__", partialmethod(drafting.__init__, input_ids=None, model_kwargs=None))
    eager = eager_model("gemma4_text").to(device)
    own = {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 4}
    config = transformers.Gemma4AssistantConfig(text_config=eager.config.to_dict() | own, backbone_hidden_size=64)
    assistant = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device).eval()
    assistant.generation_config.num_assistant_tokens = 2

    def logits(model):
        drafter, drafts = copy.deepcopy(assistant), []
        if served and model is not eager:
            enable(drafter)
        drafter.register_forward_hook(lambda _, __, output: drafts.append(output.logits))
        result = model.generate(**left_padded([20], device), **GREEDY, max_new_tokens=5, assistant_model=drafter)
        assert drafts
        return *result.logits, *drafts

    assert_same_use((enable(copy.deepcopy(eager)), eager), logits)


@pytest.mark.parametrize(
    "options", [{"prompt_lookup_num_tokens": 3}, {"assistant_early_exit": 1}], ids=["lookup", "early exit"]
)
def test_a_model_drafts_for_itself(device, options):
    tokens = left_padded([6], device)["input_ids"].repeat(1, 3)
    models = pair(device=device, num_hidden_layers=2)
    assert_same_use(models, lambda model: model.generate(tokens, **GREEDY, max_new_tokens=6, **options).logits)
