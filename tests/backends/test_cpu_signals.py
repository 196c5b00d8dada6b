"""Signal handlers run during a long call, and one that raises ends it."""

import contextlib
import ctypes
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from backends.test_cpu_resources import POOL, set_threads  # noqa: F401
from support.cases import assert_same_bits, indices, make_case

import pagefold as pf
from pagefold._backends import cpu
from pagefold._backends.cpu import library

PAGE_SIZE = 4096
TABLE = indices([[0]]).expand(1, 2**30 // PAGE_SIZE)


@contextlib.contextmanager
def signals(handler):
    """Sends SIGINT to this process every 10 ms, and passes it to `handler` only from within a native call.

    Between two instructions Python handles a signal once. So one that finds the same frame at the same instruction as
    the last is handled within that instruction.
    """
    done, last = threading.Event(), None

    def send():
        while not done.wait(0.01):
            os.kill(os.getpid(), signal.SIGINT)

    def handle(number, frame):
        nonlocal last
        if frame.f_globals["__name__"].startswith(cpu.__name__) or frame.f_code.co_name in ("sized_call", "late_pool"):
            before, last = last, (frame, frame.f_lasti)
            if before == last:
                handler(number, frame)

    sender, usual = threading.Thread(target=send), signal.signal(signal.SIGINT, handle)
    sender.start()
    try:
        yield
    finally:
        done.set()
        sender.join()
        signal.signal(signal.SIGINT, usual)


def attention(tokens, keys, heads=8, padding=0, **options):
    """A call whose pages are all the same, and its `out`, which holds NaN."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(tokens + padding, heads, 64, generator=generator)
    page = torch.randn(1, PAGE_SIZE, 1, 64, generator=generator)
    cache, out = pf.Cache(page, page), torch.full_like(q, math.nan)
    plan = pf.plan(q, cache, pf.Batch(indices([0, tokens]), indices([keys]), TABLE), **options)
    return lambda: pf.attention(q, cache, plan, out=out), out


def shared_prefix():
    """The requests' own tiles wait for it."""
    page, q = torch.ones(1, PAGE_SIZE, 1, 64), torch.ones(2, 8, 64)
    cache, out = pf.Cache(page, page), torch.full_like(q, math.nan)
    plan = pf.plan(q, cache, pf.Batch(indices([0, 1, 2]), indices([2**26] * 2), TABLE.expand(2, -1)))
    return lambda: pf.attention(q, cache, plan, out=out), out


def sparse_attention():
    q, cache = torch.ones(1, 64, 512), pf.Cache.latent(torch.ones(1, 1, 512), 512)
    return lambda: pf.sparse_attention(q, pf.Selection(cache, indices([[0]]).expand(1, 2**23)), scale=1.0), None


def sparse_attention_that_counts_its_keys():
    """For long enough that it is interrupted before it can refuse so many."""
    q, cache = torch.ones(1, 1, 16), pf.Cache.latent(torch.ones(1, PAGE_SIZE, 16), 16)
    plan = pf.plan(q, cache, pf.Batch(indices([0, 1]), indices([2**30]), TABLE))
    return lambda: pf.sparse_attention(q, (cache, plan), (cache, plan), scale=1.0), None


def indexer_scores():
    q, cache = torch.ones(1, 1, 128).expand(512, 128, -1), pf.Cache.latent(torch.ones(1, PAGE_SIZE, 128), 128)
    batch = pf.Batch(indices([0, len(q)]), indices([2**16]), TABLE)
    return lambda: pf.indexer.scores(q, q[..., 0], cache, batch, width=2**16), None


def compression():
    state, batch = torch.ones(1, PAGE_SIZE, 1, 512), pf.Batch(indices([0, 1]), indices([2**26]), TABLE)
    return lambda: pf.compress(pf.Cache(state, state), batch, TABLE, 1, ratio=2**26, tokens=1), None


# Each takes many seconds, unless it is interrupted.
LONG_CALLS = {
    "many tasks": lambda: attention(10_000, 20_000, heads=16),
    "one long task": lambda: attention(8, 2**26),
    "invariant": lambda: attention(8, 2**26, invariant=True),
    "shared prefix": shared_prefix,
    "sparse": sparse_attention,
    "sparse count": sparse_attention_that_counts_its_keys,
    "indexer": indexer_scores,
    "compressor": compression,
}


def assert_interrupted(call, out):
    with signals(signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        call()
    assert out is None or out.isnan().any()


@pytest.fixture(autouse=True)
def two_threads(set_threads):  # noqa: F811
    set_threads(2)


@pytest.mark.parametrize(("name", "threads"), [*((name, 2) for name in LONG_CALLS), ("one long task", 1)])
def test_ctrl_c_ends_a_call_and_the_next_works(name, threads):
    torch.set_num_threads(threads)
    assert_interrupted(*LONG_CALLS[name]())
    make_case([(1, 3000), (100, 300)]).check()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_ctrl_c_ends_a_call_in_a_forked_process():
    """There another thread leads the team, while the caller waits."""
    long, (short, _) = attention(8, 2**26), attention(8, 2**14)
    expected = short().tolist()
    if not (child := os.fork()):
        try:
            assert_interrupted(*long)
            os._exit(short().tolist() != expected)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


def finish_beside(handler, **shape):
    """`out` and the keys of the first of ever longer calls during which `handler` ran."""
    for keys in (2**power for power in range(19, 27)):
        (call, out), unfinished = attention(keys=keys, **shape), []

        def note(*_, out=out, unfinished=unfinished):
            unfinished.append(out.isnan().any())
            handler()

        with signals(note):
            call()
        if any(unfinished):
            return out, keys
    pytest.fail("no handler ran during a call")


def test_a_handler_that_returns_changes_nothing_and_may_make_calls():
    case, results = make_case([(1, 3000), (100, 300)]), []

    def handler():
        results.append(case.run())
        assert math.ldexp(float(len(results)), -1022) / 2**20 > 0  # a subnormal, which kernels flush to 0

    out, keys = finish_beside(handler, tokens=16)
    assert_same_bits(out, attention(16, keys)[0]())
    for result in results:
        case.check(result)


def test_handlers_run_while_the_caller_waits_for_another_thread(monkeypatch, force_splits):
    @POOL
    def late_pool(begin, end, grain, job, context):
        """The other thread starts first, and leaves the caller only the padding."""
        other = threading.Thread(target=job, args=(1, 2, context))
        other.start()
        other.join(0.03)
        job(0, 1, context)
        other.join()
        return 0

    force_splits(1)
    monkeypatch.setattr(library.load(), "parallel_for", ctypes.cast(late_pool, ctypes.c_void_p).value)
    out, _ = finish_beside(lambda: None, tokens=2, padding=1)
    assert not out.isnan().any()


@pytest.mark.parametrize("caller_waits", [False, True])
def test_ctrl_c_ends_the_wait_for_a_prefix(caller_waits, monkeypatch, force_splits):
    @POOL
    def late_pool(begin, end, grain, job, context):
        """The thread that starts first takes the whole prefix."""
        other = threading.Timer(0 if caller_waits else 0.03, job, (1, 2, context))
        other.start()
        other.join(0.03 * caller_waits)
        job(0, 1, context)
        other.join()
        return 0

    force_splits(1)
    monkeypatch.setattr(library.load(), "parallel_for", ctypes.cast(late_pool, ctypes.c_void_p).value)
    assert_interrupted(*shared_prefix())


def test_another_threads_calls_go_on():
    (call, _), interrupted = attention(16, 2**18), threading.Event()
    expected = call().clone()

    def repeat():
        torch.set_num_threads(2)
        while not interrupted.is_set():
            assert_same_bits(call(), expected)

    with ThreadPoolExecutor(1) as executor:
        other = executor.submit(repeat)
        try:
            assert_interrupted(*attention(8, 2**26))
        finally:
            interrupted.set()
        other.result()
