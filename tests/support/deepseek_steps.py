"""Random DeepSeek steps, and their index rows by brute force: sets of visible keys, in plain Python."""

import itertools
import random
from dataclasses import dataclass, field
from typing import NamedTuple

STALE = -7  # refused wherever it is needed


@dataclass
class Request:
    query_len: int
    seq_len: int
    table: list
    entry_table: list = field(default_factory=list)
    replay: int = 0
    spans: list = field(default_factory=list)

    @property
    def cached(self):
        return self.seq_len - self.query_len


class Token(NamedTuple):
    number: int | None  # of its request; None past the last
    position: int
    valid: bool


@dataclass
class Step:
    requests: list
    window: int
    page_size: int
    image: int = 0
    ratio: int = 2
    topk: int = 2
    entry_page_size: int = 2
    threshold: int = 1
    spare_tokens: int = 0
    padding: frozenset = frozenset()

    def __post_init__(self):
        owned = [(number, p) for number, r in enumerate(self.requests) for p in range(r.cached, r.seq_len)]
        self.tokens = [Token(*place, index not in self.padding) for index, place in enumerate(owned)]
        self.tokens += [Token(None, 0, False)] * self.spare_tokens
        self.offsets = [0, *itertools.accumulate(r.query_len for r in self.requests)]
        self.decodes = len(list(itertools.takewhile(lambda r: r.query_len <= self.threshold, self.requests)))
        self.decode_tokens = self.offsets[self.decodes] if self.decodes < len(self.requests) else len(self.tokens)

    def column(self, name):
        values = [getattr(request, name) for request in self.requests]
        return [padded(row, max(map(len, values)), STALE) for row in values] if name.endswith("table") else values

    def reach(self, token):
        if token.number is None or token.number < self.decodes or not self.image:
            return 0, 0
        holding = [span for span in self.requests[token.number].spans if span[0] <= token.position <= span[1]]
        if not holding:
            return 0, 0
        return min(token.position - holding[-1][0], self.image - 1), min(holding[-1][1] - token.position, self.image)

    def keys(self, token, causal=True):
        if token.number is None:
            return []
        request, (left, right) = self.requests[token.number], self.reach(token)
        if not causal:
            return [key for key in range(request.seq_len) if request.cached - key <= self.window]
        behind = {key: token.position - key for key in range(request.replay, request.seq_len)}
        return [key for key, distance in behind.items() if 0 <= distance < self.window or -right <= distance <= left]

    def slot(self, token, key):
        return self.requests[token.number].table[key // self.page_size] * self.page_size + key % self.page_size

    def entry_slot(self, token, entry):
        size = self.entry_page_size
        return -1 if entry < 0 else self.requests[token.number].entry_table[entry // size] * size + entry % size

    def window_slots(self, token, causal=True):
        return [self.slot(token, key) for key in self.keys(token, causal)] if token.valid else []

    def own_slots(self):
        return [self.slot(token, token.position) if token.valid else -1 for token in self.tokens]

    def entries_seen(self, token):
        return 0 if token.number is None or not self.ratio else (token.position + 1) // self.ratio

    def taken(self, token):
        return min(self.entries_seen(token), self.topk)

    def gather_lens(self):
        return [r.query_len + len(range(r.replay, r.cached)[::-1][: self.window - 1]) for r in self.requests]


def padded(row, width, filler=-1):
    assert len(row) <= width
    return [*row, *[filler] * (width - len(row))]


# Window, page size, image tokens, ratio, top-k, entries' page size. A GPU compiles kernels for each.
MODELS = [(4, 4, 0, 2, 4, 2), (2, 3, 5, 4, 3, 5), (8, 1, 4, 1, 8, 1), (3, 16, 0, 0, 0, 4)]


def random_step(seed, images=True, replay=True):
    rng = random.Random(seed)
    window, page_size, image, ratio, topk, entry_page_size = MODELS[seed % len(MODELS)]
    image, threshold, requests = image * images, rng.choice([1, 3]), []
    query_lens = [rng.randint(0, threshold) for _ in range(rng.randint(0, 2))]
    query_lens += [rng.choice([0, 1, 4, rng.randint(4, 9)]) for _ in range(rng.randint(1, 3))]
    for query_len in query_lens:
        cached = rng.choice([0, 1, rng.randint(0, 40)])
        seq_len = cached + query_len
        table, entry_table = (rng.sample(range(999), -(-seq_len // size)) for size in (page_size, entry_page_size))
        spans = [(0, cached - 1)] * (cached > 0) + [(seq_len, seq_len + 2)]  # of other steps
        for _ in range(rng.randint(0, 3) if query_len else 0):
            start = rng.randrange(cached, seq_len)
            spans.append((start, rng.randrange(start, min(start + window + image, seq_len))))
        first_key = rng.choice([0, max(cached - rng.randint(0, window), 0)]) * replay
        requests.append(Request(query_len, seq_len, table, entry_table, first_key, rng.choice([[], spans, spans])))
    padding = frozenset(index for index in range(sum(query_lens)) if rng.random() < 0.15)
    spare = rng.choice([0, 0, 2])
    return Step(requests, window, page_size, image, ratio, topk, entry_page_size, threshold, spare, padding)


def random_picks(step, seed, width):
    """For each token, entries that it sees, with a few -1 among them; then values that must not be used."""
    rng, rows = random.Random(seed), []
    for token in step.tokens:
        entries = rng.sample(range(step.entries_seen(token)), min(step.taken(token), width))
        rows.append([-1 if rng.random() < 0.1 else entry for entry in entries])
    return rows
