"""A serving engine for SmolLM2, with continuous batching, CUDA graphs, shared prefixes and trees of drafts.

It gives the tokens of plain greedy decoding. The engine says which tokens run and which pages a request holds, and
pagefold derives positions, slots and masks from that. Without a GPU it runs the same steps, and captures no graph.
"""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import pagefold as pf

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGES, PAGE_SIZE, TABLE_WIDTH = 48, 16, 32
MAX_REQUESTS, TREE_SIZE, TREE_DEPTH = 4, 12, 4
STEP_SIZES = 16, 48, 128  # in tokens, with a graph for each. The last has room for every request's tree

Tree = dict[tuple[int, ...], int]  # each node's path from the root, and its place among the request's new tokens


@dataclass(eq=False)
class Request:
    prompt: list[int]
    most: int  # tokens of the answer
    answer: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    cached: int = 0  # tokens whose keys are in the cache
    new: list[int] = field(default_factory=list)  # this step's tokens: a chunk of the prompt, or the nodes of `tree`
    tree: Tree = field(default_factory=dict)


def draft(text: list[int]) -> Tree:
    """The root is the last token. Its branches are what followed it earlier in the text, the latest first."""
    tree = {(text[-1],): 0}
    for start in reversed(range(len(text))):
        if text[start] == text[-1]:
            for path in itertools.accumulate((token,) for token in text[start : start + TREE_DEPTH]):
                if len(tree) < TREE_SIZE:
                    tree.setdefault(path, len(tree))
    return tree


def common_pages(request: Request, other: Request) -> list[int]:
    """The other's full pages with which both prompts begin. A prompt's last token must still run, for its logits."""
    same = itertools.takewhile(bool, map(int.__eq__, request.prompt[:-1], other.prompt))
    return other.pages[: sum(same) // PAGE_SIZE]


def fill(buffer: Tensor, values: list[int], padding: int) -> None:
    buffer.copy_(torch.tensor(values + [padding] * (len(buffer) - len(values))))


def captured(function: Callable[[], tuple[Tensor, Tensor]]) -> Callable[[], tuple[Tensor, Tensor]]:
    function()  # compiles the kernels. The buffers hold only padding so far, so nothing is written
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = function()
    return lambda: graph.replay() or results


class Engine:
    """For a Llama of transformers, whose modules do all but attention and RoPE."""

    def __init__(self, model: nn.Module) -> None:
        config, device = model.config, model.device
        self.model, self.waiting, self.running = model, deque[Request](), list[Request]()
        shape = PAGES, PAGE_SIZE, config.num_key_value_heads, config.head_dim
        self.caches = [pf.Cache.zeros(shape, model.dtype, device=device) for _ in model.model.layers]
        every_position = torch.arange(TABLE_WIDTH * PAGE_SIZE, device=device)[None]
        cos, sin = (each[0].chunk(2, 1)[0] for each in model.model.rotary_emb(model.lm_head.weight, every_position))
        self.cos_sin = torch.cat([cos, sin], 1)

        # A graph reads its inputs at fixed addresses, and the first plan fixes the capacity.
        buffer = functools.partial(torch.zeros, dtype=torch.int32, device=device)
        self.tokens, self.parents = buffer(2, STEP_SIZES[-1])
        self.offsets, self.seq_lens = buffer(MAX_REQUESTS + 1), buffer(MAX_REQUESTS)
        self.table = buffer(MAX_REQUESTS, TABLE_WIDTH)
        shape = STEP_SIZES[-1], config.num_attention_heads, config.head_dim
        self.largest_q, self.plan = torch.empty(shape, dtype=model.dtype, device="meta"), None
        self.forwards = {size: functools.partial(self.forward, size) for size in STEP_SIZES}
        if device.type == "cuda":
            self.forwards = {size: captured(forward) for size, forward in self.forwards.items()}

    @torch.no_grad()
    def forward(self, size: int) -> tuple[Tensor, Tensor]:
        """The likeliest successor and the slot of the buffers' first `size` tokens. It reads nothing back."""
        batch = pf.Batch(self.offsets, self.seq_lens, self.table, tree=pf.indices.tree(self.parents, self.offsets))
        self.plan = pf.plan(self.largest_q, self.caches[0], batch, reuse=self.plan)
        slots = pf.indices.slots(batch, PAGE_SIZE, tokens=size)
        rotary = pf.Rotary(self.cos_sin, pf.indices.positions(batch, tokens=size))

        hidden = self.model.model.embed_tokens(self.tokens[:size])
        for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
            own, normed = layer.self_attn, layer.input_layernorm(hidden)
            q, k, v = (part(normed).unflatten(1, (-1, own.head_dim)) for part in (own.q_proj, own.k_proj, own.v_proj))
            pf.append(cache, k, v, slots, rotary=rotary, q=q)
            hidden = hidden + own.o_proj(pf.attention(q, cache, self.plan).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        return self.model.lm_head(self.model.model.norm(hidden)).argmax(1), slots

    def submit(self, prompt: list[int], most: int) -> Request:
        """At any time between steps."""
        if not prompt or most < 1 or len(prompt) + most + TREE_SIZE > len(self.cos_sin):
            raise ValueError(f"pass a prompt and most >= 1, for at most {len(self.cos_sin) - TREE_SIZE} tokens in all")
        self.waiting.append(request := Request(prompt, most))
        return request

    def admit(self, request: Request) -> bool:
        """Gives it all the pages that it will need, if so many are free. A page is free once no request holds it."""
        shared = max((common_pages(request, other) for other in self.running), key=len, default=[])
        free = set(range(PAGES)).difference(*(other.pages for other in self.running))
        missing = math.ceil((len(request.prompt) + request.most + TREE_SIZE) / PAGE_SIZE) - len(shared)
        if missing > len(free):
            return False
        request.pages, request.cached = shared + sorted(free)[:missing], len(shared) * PAGE_SIZE
        return True

    def schedule(self) -> None:
        """A request is admitted only if earlier prompts end by this step, so shared pages are written in time."""
        room = STEP_SIZES[-1]
        for place in range(MAX_REQUESTS):
            if place == len(self.running):
                if not (room and self.waiting and self.admit(self.waiting[0])):
                    return
                self.running.append(self.waiting.popleft())
            request = self.running[place]
            request.tree = draft(request.prompt + request.answer) if request.answer else {}
            request.new = [path[-1] for path in request.tree] or request.prompt[request.cached :][:room]
            room -= len(request.new)

    def step(self) -> None:
        """One forward pass, over the trees of those that answer and a chunk of each unfinished prompt."""
        self.schedule()
        offsets, parents = [0, *itertools.accumulate(len(request.new) for request in self.running)], []
        for request, row in zip(self.running, self.table, strict=False):  # -1 marks a root, and -2 a prompt
            parents += [request.tree.get(path[:-1], -1) for path in request.tree] or [-2] * len(request.new)
            fill(row, request.pages, -1)
        fill(self.tokens, [token for request in self.running for token in request.new], 0)
        fill(self.parents, parents, -2)
        fill(self.offsets, offsets, offsets[-1])
        fill(self.seq_lens, [request.cached + len(request.new) for request in self.running], 0)
        forward = self.forwards[min(size for size in STEP_SIZES if size >= offsets[-1])]
        likeliest, slots = torch.stack(forward()).tolist()

        moves = []  # a tree's kept nodes take its first slots, so that they lie as if decoded one by one
        for request, (start, end) in zip(self.running.copy(), itertools.pairwise(offsets), strict=True):
            own, kept = slots[start:end], self.accept(request, likeliest[start:end])
            moves += [(own[old], own[new]) for new, old in enumerate(kept) if old != new]
        if moves:
            pf.copy_slots(self.caches, *self.tokens.new_tensor(moves).T)

    def accept(self, request: Request, likeliest: list[int]) -> list[int]:
        """Follows the tree as far as the model agrees with it. Returns the places of the nodes on that path."""
        path, kept = (request.new[0],), []
        while path in request.tree:
            kept.append(request.tree[path])
            path += (likeliest[kept[-1]],)
        request.cached += len(kept or request.new)
        if request.cached >= len(request.prompt):  # the path ends in one more token, which the model chose itself
            for token in path[1:] or likeliest[-1:]:
                request.answer.append(token)
                if len(request.answer) == request.most or token == self.model.config.eos_token_id:
                    self.running.remove(request)
                    break
        return kept


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    engine = Engine(AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device))
    notes = "The ferry leaves at seven. The baker opens at six. The lamp is lit at dusk. The road is closed in winter."
    tasks = ["Repeat the notes.", "When does the baker open?", "List the notes.", "When is the lamp lit?", "Go on."]
    chats = [[{"role": "user", "content": f"Notes: {notes}\n{task}"}] for task in tasks]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True).input_ids
    requests, steps = [engine.submit(prompt, most=40) for prompt in prompts], 0
    while engine.waiting or engine.running:
        engine.step()
        steps += 1
    for task, request in zip(tasks, requests, strict=True):
        print(f"{task} {tokenizer.decode(request.answer, skip_special_tokens=True)!r}")
    print(f"{sum(len(request.answer) for request in requests)} tokens in {steps} steps on {device}")
