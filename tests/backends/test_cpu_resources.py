"""How the CPU back end uses threads and memory."""

import ctypes
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.cases import indices, make_case

import pagefold as pf
from pagefold._backends.cpu.jobs import list_jobs

MIXED = [(1, 6000), (200, 900), (1, 3), (3, 1500), (0, 9)]

# The type of `torch_parallel_for`: its arguments are begin, end, grain, job and context.
JOB = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)
POOL = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3, JOB, ctypes.c_void_p)

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# One request whose pages are all the same page, so that it may be long without taking memory.
PRELUDE = """
import re, resource, torch, pagefold as pf

def status(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

def prepare(tokens, keys, heads=8):
    q, page = torch.ones(tokens, heads, 64).bfloat16(), torch.ones(1, 1024, 2, 64).bfloat16()
    table = torch.zeros(1, 1, dtype=torch.int32).expand(1, -(-keys // 1024))
    cache, out = pf.Cache(page, page), torch.zeros_like(q)
    plan = pf.plan(q, cache, pf.Batch(torch.tensor([0, tokens]), torch.tensor([keys]), table))
    return lambda: pf.attention(q, cache, plan, out=out), out
"""


def printed_by(script):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 2, 3, 16])
@pytest.mark.parametrize("requests", [MIXED, MIXED[:1], MIXED[1:2]], ids=["mixed", "decode", "prefill"])
def test_any_count_of_threads_is_right_and_repeats_its_bits(requests, threads, set_threads):
    case = make_case(requests, dtype=torch.bfloat16, sink_logits=torch.randn(8), padding=2)
    set_threads(threads)
    runs = [case.run() for _ in range(5)]
    set_threads(1)
    case.check(runs[0])
    assert all(torch.equal(out, runs[0][0]) and torch.equal(lse, runs[0][1]) for out, lse in runs)


def test_a_prefill_is_split_only_where_threads_would_wait():
    def jobs(tokens, keys):
        q, page = torch.empty(tokens, 32, 8), torch.empty(1, keys, 8, 8)
        cache = pf.Cache(page, page)
        plan = pf.plan(q, cache, pf.Batch(indices([0, tokens]), indices([keys]), indices([[0]])))
        return list_jobs(plan._schedule.rows, q, cache._pool, 16)[0]

    assert {job.first_key for job in jobs(2048, 2048)} == {0}
    after_cached_keys = jobs(256, 8192)
    assert len(after_cached_keys) >= 32
    assert min(job.rows for job in after_cached_keys) >= 256


def test_append_and_merge_give_the_same_bits_on_any_count_of_threads(set_threads):
    new, lses, slots = torch.randn(2, 1001, 4, 64), torch.randn(2, 1001, 4), torch.randperm(1001)

    def run(threads):
        set_threads(threads)
        pool = torch.zeros_like(new)
        pf.append(pf.Cache(*pool), *new, slots)
        assert torch.equal(pool[:, slots], new)
        return pf.merge(new, lses)

    assert all(map(torch.equal, run(1), run(5)))


def test_concurrent_callers_do_not_disturb_each_other():
    cases = [make_case(MIXED[index:], dims=(dim, dim), seed=index) for index, dim in enumerate((32, 64, 40, 128))]
    expected = [case.run()[0] for case in cases]
    threads = torch.get_num_threads()

    def repeat(case, out):
        torch.set_num_threads(threads)  # the count decides where keys are split
        return all(torch.equal(case.run()[0], out) for _ in range(20))

    with ThreadPoolExecutor(len(cases)) as executor:
        assert all(executor.map(repeat, cases, expected))


def test_concurrent_callers_get_their_own_errors():
    case = make_case([(1, 5)])

    def repeat(length):
        batch = pf.Batch(case.batch.query_offsets, torch.tensor([length]), case.batch.page_table)
        for _ in range(200):
            with pytest.raises(ValueError, match=rf"seq_lens\[0\] is {length}:"):
                pf.plan(case.q, case.cache, batch)

    with ThreadPoolExecutor(4) as executor:
        list(executor.map(repeat, range(-4, 0)))


def test_python_runs_while_a_kernel_does(set_threads):
    """This thread sees a result half written, which it never could if the call kept the GIL."""
    case = make_case([(1, 500)] * 64, dtype=torch.float32, probe=True)
    plan = case.plan()

    def seen_half_written(executor):
        out = torch.zeros_like(case.q)
        first, last = (memoryview(row.numpy()) for row in (out[0, 0], out[-1, -1]))
        call = executor.submit(pf.attention, case.q, case.cache, plan, out=out)
        while not first[0] and not call.done():
            pass
        unfinished = not last[0]
        call.result()
        return unfinished and last[0]

    with ThreadPoolExecutor(1, initializer=set_threads, initargs=(1,)) as executor:
        assert any(seen_half_written(executor) for _ in range(1000))


@linux_only
def test_threads_are_torchs_and_tiny_steps_wake_none():
    tiny, alone, shared, after_torch = printed_by("""
        torch.set_num_threads(1)
        (tiny, _), (large, _) = prepare(1, 128), prepare(256, 4096)
        torch.set_num_threads(3)
        idle = status("Threads")
        tiny()
        print(status("Threads") - idle)
        torch.set_num_threads(1)
        large()
        print(status("Threads") - idle)
        torch.set_num_threads(3)
        large()
        print(status("Threads") - idle)
        torch.ones(2**20).sum()
        print(status("Threads") - idle)
    """)
    assert (tiny, alone, shared, after_torch) == ("0", "0", "2", "2")


@linux_only
def test_peak_memory_does_not_grow_with_length(monkeypatch):
    # Left to move this threshold, glibc keeps freed blocks resident in about half of all processes.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))
    (growth_kib,) = printed_by("""
        torch.set_num_threads(2)
        short, long = ([prepare(1, 32 * keys)[0], prepare(64, keys)[0]] for keys in (4096, 131072))
        for call in short:
            call()
        before = status("VmHWM")
        for call in long:
            call()
        print(status("VmHWM") - before)
    """)
    assert int(growth_kib) < 512


@linux_only
def test_running_out_of_memory_raises_and_writes_nothing():
    printed = printed_by("""
        from pagefold._contract import settings
        torch.set_num_threads(1)
        small, small_out = prepare(1, 128)
        settings.forced_splits = 4096  # more than a gigabyte of partial results
        large, large_out = prepare(256, 2**20)
        small()
        resource.setrlimit(resource.RLIMIT_AS, (1024 * status("VmSize") + 2**27, resource.RLIM_INFINITY))
        try:
            large()
        except MemoryError as error:
            print("scratch" in str(error), not large_out.any())
        small_out.zero_()
        print(bool((small() == 1).all()))
    """)
    assert printed == ["True", "True", "True"]
