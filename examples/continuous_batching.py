"""A continuous-batching engine in miniature: one attention call serves chunks of prompts and decodes together."""

import itertools
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

import pagefold as pf

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM, MAX_LENGTH = 256, 2, 4, 2, 32, 128
PAGES, PAGE_SIZE, MAX_REQUESTS, MAX_TOKENS = 16, 16, 4, 32  # the last two bound a step
WIDTH, TABLE_WIDTH = HEADS * DIM, MAX_LENGTH // PAGE_SIZE


@dataclass
class Request:
    arrival: int  # the step at which it comes in
    tokens: list[int]  # the prompt, then what is generated
    final_length: int
    cached: int = 0  # the tokens whose keys are in the cache
    pages: list[int] = field(default_factory=list)


class Model(nn.Module):
    """A random transformer, with nothing in it but attention."""

    def __init__(self) -> None:
        super().__init__()
        self.token, self.position = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(MAX_LENGTH, WIDTH)
        self.layers = nn.ModuleList(nn.Linear(WIDTH, (HEADS + 2 * KV_HEADS) * DIM) for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(
        self, tokens: Tensor, positions: Tensor, slots: Tensor, caches: list[pf.Cache], plan: pf.Plan
    ) -> Tensor:
        hidden = self.token(tokens) + self.position(positions)
        for layer, cache in zip(self.layers, caches, strict=True):
            q, k, v = layer(hidden).unflatten(1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=1)
            pf.append(cache, k, v, slots)
            hidden = hidden + pf.attention(q, cache, plan).flatten(1)
        return self.head(hidden)


@torch.inference_mode()
def serve(model: Model, requests: list[Request], device: str) -> None:
    def indices(values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    pool = torch.empty(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM, device=device)
    caches = [pf.Cache(k, v) for k, v in pool]
    # The first plan fixes the capacity, so it is made for the largest step. Of q it reads only the shape and dtype.
    largest_q = torch.empty(MAX_TOKENS, HEADS, DIM, device="meta")
    idle = pf.Batch(
        indices([0] * (MAX_REQUESTS + 1)), indices([0] * MAX_REQUESTS), indices([[0] * TABLE_WIDTH] * MAX_REQUESTS)
    )
    plan = pf.plan(largest_q, caches[0], idle)

    free, waiting, running = list(range(PAGES)), sorted(requests, key=lambda request: request.arrival), []
    for step in itertools.count():
        # A request is admitted with all the pages that it will need, so none is ever evicted.
        while waiting and waiting[0].arrival <= step and len(running) < MAX_REQUESTS:
            needed = -(-waiting[0].final_length // PAGE_SIZE)
            if needed > len(free):
                break
            waiting[0].pages = [free.pop() for _ in range(needed)]
            running.append(waiting.pop(0))
        if not running and not waiting:
            return
        if not running:
            continue

        # Decodes go first, and prompts share what is left of the step's tokens.
        running.sort(key=lambda request: len(request.tokens) - request.cached)
        offsets, new = [0], []
        for request in running:
            chunk = request.tokens[request.cached :][: MAX_TOKENS - len(new)]
            new += chunk
            request.cached += len(chunk)
            offsets.append(len(new))
        table = [request.pages + [-1] * (TABLE_WIDTH - len(request.pages)) for request in running]
        batch = pf.Batch(indices(offsets), indices([request.cached for request in running]), indices(table))
        plan = pf.plan(largest_q, caches[0], batch, reuse=plan)
        positions = pf.indices.positions(batch, tokens=len(new))
        slots = pf.indices.slots(batch, PAGE_SIZE, tokens=len(new))
        likeliest = model(indices(new), positions, slots, caches, plan).argmax(-1).tolist()
        print(f"step {step:2}: {len(free):2} pages free, new tokens {[b - a for a, b in itertools.pairwise(offsets)]}")

        for request, end in zip(running, offsets[1:], strict=True):
            if request.cached == len(request.tokens):
                request.tokens.append(likeliest[end - 1])
            if len(request.tokens) == request.final_length:
                free += request.pages
        running = [request for request in running if len(request.tokens) < request.final_length]


if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    workload = [(0, 5, 12), (0, 70, 6), (2, 33, 9), (3, 1, 4), (4, 100, 8), (9, 16, 5)]  # arrival, prompt, answer
    requests = [Request(at, torch.randint(VOCABULARY, (size,)).tolist(), size + more) for at, size, more in workload]
    model = Model().to(device)
    serve(model, requests, device)
    for request, (_, size, _) in zip(requests, workload, strict=True):
        print(f"a prompt of {size:3} tokens gave {request.tokens[size:]}")
