"""SmolLM2 reads and answers with a cache of fixed size: whenever it is full, the keys with the least `key_mass` go.

Each KV head of each layer keeps its own keys. They carry their RoPE, so they may move up to close the gaps.
"""

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import pagefold as pf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE_SIZE, CAPACITY, KEPT, RECENT = 16, 96, 64, 16  # an eviction leaves KEPT keys, the RECENT newest among them
DECAY = 0.95  # of a key's score with each token, or the oldest keys would win by their age alone
PROMPT = """Here are my notes on the harbour. The ferry leaves at seven and returns at noon. The baker on the quay \
sells rye bread, and closes on Mondays. Gulls nest on the roof of the customs house. The old crane was painted green \
last spring. Nets are mended in the long shed behind the chapel. In winter the road over the cliff is often closed. \
The lighthouse keeper is called Margaret. Her lamp can be seen from twenty miles away.

What is the lighthouse keeper called, and how far can her lamp be seen?"""


class EvictingCache:
    """Of one request, whose pages are in order, so a key's slot is its place among those kept."""

    def __init__(self, model: nn.Module) -> None:
        config, pages = model.config, CAPACITY // PAGE_SIZE
        layers, heads, dim = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
        pool = torch.empty(layers, 2, pages, PAGE_SIZE, heads, dim, dtype=model.dtype, device=model.device)
        self.caches, self.table = [pf.Cache(k, v) for k, v in pool], torch.arange(pages, device=model.device)[None]
        self.scores = torch.zeros(layers, heads, CAPACITY, device=model.device)
        self.query = torch.empty(1, config.num_attention_heads, dim, dtype=model.dtype, device="meta")
        self.length = self.evicted = 0

    def begin_step(self, tokens: int) -> None:
        if self.length + tokens > CAPACITY:
            self.evict()
        self.length += tokens
        self.scores *= DECAY**tokens
        batch = pf.Batch(self.table.new_tensor([0, tokens]), self.table.new_tensor([self.length]), self.table)
        self.slots = pf.indices.slots(batch, PAGE_SIZE, tokens=tokens)
        self.plan = pf.plan(self.query.expand(tokens, -1, -1), self.caches[0], batch)

    def attend(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *_: object, **__: object) -> tuple:
        """As transformers calls it, with `[1, heads, tokens, dim]`."""
        cache, (q, k, v) = self.caches[module.layer_idx], (each[0].transpose(0, 1) for each in (q, k, v))
        pf.append(cache, k, v, self.slots)
        out, lse = pf.attention(q, cache, self.plan, return_lse=True)
        self.scores[module.layer_idx] += pf.key_mass(q, cache, self.plan, lse, width=CAPACITY)[0]
        return out[None], None

    def evict(self) -> None:
        slots = torch.arange(self.length, device=self.table.device)
        for cache, scores in zip(self.caches, self.scores, strict=True):
            ranking = scores[:, : self.length].index_fill(1, slots[-RECENT:], torch.inf)
            kept = ranking.topk(KEPT).indices.sort().values  # [kv_heads, KEPT]
            k, v = (rows.take_along_dim(kept.T[..., None], 0) for rows in pf.read(cache, slots, dtype=self.query.dtype))
            pf.append(cache, k, v, slots[:KEPT])
            scores[:, :KEPT], scores[:, KEPT:] = scores.gather(1, kept), 0
        self.length, self.evicted = KEPT, self.evicted + self.length - KEPT


@torch.inference_mode()
def generate(model: nn.Module, prompt: list[int], most: int) -> tuple[list[int], EvictingCache]:
    """Greedy. The prompt comes in chunks for which an eviction leaves room."""
    cache, tokens, done = EvictingCache(model), list(prompt), 0
    AttentionInterface.register("evicting", cache.attend)
    model.set_attn_implementation("evicting")
    while len(tokens) < len(prompt) + most:
        new = torch.tensor([tokens[done : done + CAPACITY - KEPT]], device=model.device)
        positions = torch.arange(done, done := done + new.shape[1], device=model.device)  # evicted tokens count
        cache.begin_step(len(positions))
        logits = model(new, position_ids=positions[None], use_cache=False, logits_to_keep=1).logits
        if done == len(tokens):
            tokens.append(int(logits.argmax()))
            if tokens[-1] == model.config.eos_token_id:
                break
    return tokens[len(prompt) :], cache


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": PROMPT}], add_generation_prompt=True).input_ids
    answer, cache = generate(model, prompt, most=24)
    print(tokenizer.decode(answer, skip_special_tokens=True))
    print(f"{len(prompt)} + {len(answer)} tokens in room for {CAPACITY}: each head evicted {cache.evicted} keys")
