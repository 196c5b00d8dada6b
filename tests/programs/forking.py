"""Forks in each way once torch's threads have run, and prints what the children computed. See test_cpu_fork.py."""

import hashlib
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import torch

TOKENS, KEYS, THREADS = 256, 1024, 3

torch.set_num_threads(THREADS)
q, new, pool = torch.randn(TOKENS, 8, 64), torch.randn(2, KEYS, 2, 64), torch.empty(2, KEYS, 1, 2, 64)
offsets, lengths, slots = torch.tensor([0, TOKENS]), torch.tensor([KEYS]), torch.randperm(KEYS)
torch.ones(2**20).sum()


def digest():
    """Of calls that are each large enough for several threads. No operator of torch's here is."""
    import pagefold as pf

    cache, batch = pf.Cache(*pool), pf.Batch(offsets, lengths, slots[None])
    pf.append(cache, *new, slots)
    out, lse = pf.attention(q, cache, pf.plan(q, cache, batch), return_lse=True)
    merged, _ = pf.merge([out, q], [lse, lse])
    seen, _ = pf.indices.window_slots(batch, pf.Mask(), 1, tokens=TOKENS, width=KEYS)
    return hashlib.sha1(merged.numpy().tobytes() + seen.numpy().tobytes()).hexdigest()


def in_child(name, work=digest, end=os._exit):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, f"{name}: the child hung or failed"
        return
    signal.alarm(120)
    print(name, work(), flush=True)
    end(0)


def with_a_grandchild():
    digest()
    in_child("grandchild")
    return digest()


def from_two_threads():
    with ThreadPoolExecutor(1) as executor:
        other, own = executor.submit(digest), digest()
    return own if own == other.result() else "differs"


def threads_started(count):
    torch.set_num_threads(count)
    before = set(os.listdir("/proc/self/task"))
    digest()
    digest()
    return len(set(os.listdir("/proc/self/task")) - before)


def while_another_thread_calls():
    done = threading.Event()

    def repeat():
        while not done.is_set():
            digest()

    with ThreadPoolExecutor(1) as executor:
        calls = executor.submit(repeat)
        try:
            for attempt in range(3):
                in_child(f"during-a-call-{attempt}")
        finally:
            done.set()
        calls.result()


in_child("before-import")
import pagefold  # noqa: E402, F401

in_child("before-first-call")
print("parent", digest(), flush=True)
in_child("after-a-call", end=sys.exit)
in_child("with-a-grandchild", with_a_grandchild)
for _ in range(15):  # their first calls race to set torch up
    in_child("from-two-threads", from_two_threads)
while_another_thread_calls()
if sys.platform == "linux":
    in_child("started", lambda: ",".join(str(threads_started(count)) for count in (1, 2, 4)))
print("parent-again", digest())
