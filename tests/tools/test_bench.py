"""`pagefold bench` on small rows: what it checks, times, reports and refuses."""

import json
import math
import threading
from typing import NamedTuple

import pytest
import torch

import pagefold as pf
from pagefold._tools.bench import ceilings, check, memory, selection, timing, workload_file
from pagefold._tools.bench.contest import Contest, Suite
from pagefold._tools.bench.peers import sdpa
from pagefold._tools.bench.peers.interface import Call, Peer
from pagefold._tools.bench.problem import Problem
from pagefold._tools.bench.suites import SUITES
from pagefold._tools.bench.workload import Group, Heads, Work, Workload
from pagefold._tools.cli import bench as command
from pagefold._tools.cli.main import main

ROWS = """
[cpu.decode]
heads = [8, 2, 64, 64]
requests = [[3, 1, 90], [2, 4, 70]]
shared_prefix = 32

[cpu.decode-fp8]
heads = [8, 2, 64, 64]
requests = [[2, 1, 90]]
kv_dtype = "fp8_e4m3"

[cpu.images]
heads = [8, 2, 64, 64]
requests = [[1, 560, 600], [2, 1, 170]]
window = 40
layout = "head-major"
spans = [2, 80, 420]

[cpu.ragged]
kind = "ragged"
heads = [2, 2, 192, 128]
requests = [[2, 30, 30], [1, 8, 56]]

[cpu.latent]
kind = "latent"
heads = [16, 1, 576, 512]
requests = [[2, 1, 90], [1, 2, 70]]
"""
CPU = torch.device("cpu")
measure_ceilings = ceilings.measure


@pytest.fixture
def rows(tmp_path):
    path = tmp_path / "rows.toml"
    path.write_text(ROWS + ROWS.replace("[cpu.", "[gpu."))
    return path


@pytest.fixture
def bench(rows, tmp_path, capsys, monkeypatch):
    """Runs the command, with round ceilings and no cache sweep. Gives the status, the output and the JSON."""
    monkeypatch.setattr(timing, "COLD_BYTES", 4)
    monkeypatch.setattr(ceilings, "measure", lambda _, dtypes: ceilings.Ceilings(1e9, dict.fromkeys(dtypes, 1e10)))

    def run(*arguments):
        record = tmp_path / "results.json"
        defaults = ["--file", rows, "--device", "cpu", "--peers", "sdpa", "--json", record]
        status = main(["bench", *map(str, [*defaults, *arguments])])
        return status, capsys.readouterr(), json.loads(record.read_text()) if record.exists() else None

    return run


def test_a_warm_row_gives_the_mean_of_many_calls_with_no_sweep(bench, monkeypatch):
    turns = []
    monkeypatch.setattr(timing, "interleaved", None)
    monkeypatch.setattr(timing, "host_time", lambda *_: 1e-4)
    monkeypatch.setattr(timing.timeit, "timeit", lambda _, number: turns.append(number) or number * 7e-6)
    status, printed, _ = bench("decode-tiny", "--file", workload_file.BUILT_IN, "--dtype", "bf16")
    assert status == 0 and turns == [20] * 2 * timing.ROUNDS
    assert "pagefold 7.00 us, sdpa/rows 7.00 us" in printed.err


def test_every_kind_of_row_is_checked_and_timed(bench, device):
    status, output, record = bench("--device", device)
    assert status == 0, output.out
    assert (record["format_version"], record["versions"]["torch"]) == (1, torch.__version__)
    assert record["peers"]["sdpa"]["paged"] is False
    dtypes = ["bf16", "fp32"] if device == "cpu" else ["bf16"]
    names = ["decode", "decode-fp8", "images", "ragged", "latent"]
    assert [(row["name"], row["dtype"]) for row in record["rows"]] == [(n, d) for d in dtypes for n in names]
    for row in record["rows"]:
        assert row["kernel"].startswith("cpu: " if device == "cpu" else ("triton: ", "hopper: "))
        assert 0 < row["pagefold"]["error"] < 0.01 and len(row["pagefold"]["samples"]) >= 5
        assert row["plan_host_seconds"] > 0 and (row["attention_host_seconds"] is None) == (device == "cpu")
        # cuDNN has limits on shapes, so it may fail; an answer that it gives must be right.
        allowed = {"declined"} if row["name"] == "decode-fp8" else {"ok"} if device == "cpu" else {"ok", "failed"}
        statuses = {path: outcome["status"] for path, outcome in row["peers"]["sdpa"].items()}
        if (row["name"], device) == ("latent", "cuda"):
            assert statuses == {"gqa": "declined", "rows": "ok"}
        else:
            assert set(statuses.values()) <= allowed
    assert "[3/" in output.err and "[3/" not in output.out
    assert "sdpa declined on decode-fp8: takes no FP8 cache" in output.out


@pytest.mark.parametrize(
    ("format", "layout", "key_bytes"),
    [
        ("int8_per_token", 'kind = "ragged"', 68 + 36),
        ("nvfp4", 'layout = "head-major"', 36 + 18),
        ("fp8_e4m3/fp8_per_token", "", 64 + 36),
    ],
)
def test_rows_with_scales_for_each_token_are_checked_and_timed(bench, rows, monkeypatch, format, layout, key_bytes):
    monkeypatch.setattr(check, "_WHOLE_UP_TO_FLOPS", {"cpu": 0})
    rows.write_text(f'[cpu.a]\nheads = [4, 2, 64, 32]\nrequests = [[2, 1, 90]]\nkv_dtype = "{format}"\n{layout}')
    status, output, record = bench("--dtype", "bf16")
    (row,) = record["rows"]
    assert status == 0 and 0 < row["pagefold"]["error"] < 0.01 and row["bytes"] == 360 * key_bytes + 8 * 96 * 2
    assert "sdpa declined on a: is not run with scales for each token" in output.out
    cache = Problem(workload_file.load(rows)["cpu"][0], torch.bfloat16, CPU).layers[0].cache
    assert cache.nbytes == cache.k.shape[:-1].numel() * key_bytes
    assert cache.k.is_contiguous() is ("head-major" not in layout)
    assert all(0.9 < side.std() < 1.1 for side in pf.read(cache, torch.arange(180)))


def test_the_figures_follow_from_the_times(bench, monkeypatch):
    monkeypatch.setattr(timing, "interleaved", lambda *_: [[0.001, 0.002, 0.009], [0.005, 0.005, 0.005]])
    _, output, record = bench("ragged", "--dtype", "BF16")
    (row,) = record["rows"]
    pairs = 2 * 465 + sum(range(49, 57))
    assert (row["bytes"], row["flops"]) == ((116 + 68) * 2 * 320 * 2, pairs * 2 * 320 * 2)
    assert (row["bound"], row["lead_unpaged"], row["lead_paged"]) == ("read", 2.5, None)
    assert row["share_of_ceiling"] == pytest.approx(0.11776)
    cells = [cell.strip() for cell in output.out.splitlines()[4].strip("|").split("|")]
    assert cells == ["ragged", "bf16", "2.00", "0.118", "0.000864", "12% read", "5.00", "2.50x"]


def test_ceilings_are_measured_for_each_dtype(device, monkeypatch):
    monkeypatch.setattr(ceilings, "_READ_BYTES", {device: 2**20})
    monkeypatch.setattr(ceilings, "_LARGEST_GEMM", 512)
    monkeypatch.setattr(timing, "interleaved", lambda actions, *_, **__: [[0.004, 0.002] for _ in actions])
    found = measure_ceilings(torch.device(device), [torch.bfloat16])
    assert found == (2**20 / 0.002, {torch.bfloat16: 2 * 512**3 / 0.002})


@pytest.mark.parametrize("factor", [1.05, math.nan])
def test_a_wrong_answer_of_ours_fails_the_run_and_is_not_timed(bench, monkeypatch, factor):
    attention = pf.attention

    def one_head_off(*arguments, **options):
        out = attention(*arguments, **options)
        out[2, 5] *= factor
        return out

    monkeypatch.setattr(pf, "attention", one_head_off)
    status, output, record = bench("decode", "--dtype", "bf16")
    (row,) = record["rows"]
    assert (status, row["pagefold"]["status"]) == (1, "wrong") and "WRONG" in output.out
    assert row["pagefold"]["seconds"] is row["lead_unpaged"] is row["share_of_ceiling"] is None


def test_a_peer_loses_only_its_own_cell(bench, monkeypatch):
    def crash(path, problem):
        raise RuntimeError("no kernel image\nand pages of log")

    def guess(path, problem):
        print("chatter")
        return Call(lambda layer: problem.new_out().zero_())

    peer = sdpa.CPU_PEER
    others = [
        peer._replace(name="crashes", prepare=crash),
        peer._replace(name="guesses", prepare=guess),
        peer._replace(name="missing", module="no_such_library", distributions=("no-such-library",)),
        peer._replace(name="broken", module="json.no_such_module"),
    ]
    monkeypatch.setattr(command, "PEERS", [*others, peer])
    status, output, record = bench("decode", "--dtype", "bf16", "--peers", "*")
    found = {name: paths["rows"] for name, paths in record["rows"][0]["peers"].items()}
    assert status == 0 and "chatter" not in output.out
    assert {name: (outcome["status"], bool(outcome["samples"])) for name, outcome in found.items()} == {
        "crashes": ("failed", False),
        "guesses": ("wrong", False),
        "sdpa": ("ok", True),
    }
    assert "crashes failed on decode: RuntimeError: no kernel image\n" in output.out
    assert "missing is left out: no-such-library is not installed" in output.out
    assert "broken is left out: does not import" in output.out


def test_a_peer_that_rounds_more_shows_its_error_and_the_lead_names_the_fastest(bench, monkeypatch, tmp_path, capsys):
    def off_by(factor):
        def prepare(path, problem):
            return Call(lambda layer: check.Expected(problem).out * factor)

        return sdpa.CPU_PEER._replace(name=f"times{factor}", paged=True, declines=lambda *_: None, prepare=prepare)

    monkeypatch.setattr(command, "PEERS", [off_by(1), off_by(1.04)])
    monkeypatch.setattr(timing, "interleaved", lambda *_: [[0.002], [0.003], [0.001]])
    _, output, record = bench("decode-fp8", "--dtype", "bf16", "--peers", "*", "--chart", tmp_path / "leads.svg")
    assert ">times1.04, error 0.04<" in (tmp_path / "leads.svg").read_text()
    rounded = f"(error 0.04, ours {record['rows'][0]['pagefold']['error']:.2g})"
    cells = [cell.strip() for cell in output.out.splitlines()[4].strip("|").split("|")]
    assert cells[-3:] == ["3.00", f"1.00 {rounded}", "0.50x times1.04"] and rounded in output.err
    assert (main(["bench", "--load", str(tmp_path / "results.json")]), capsys.readouterr().out) == (0, output.out)


def test_a_sample_agrees_with_the_whole_reference_and_reaches_both_ends(rows, monkeypatch):
    monkeypatch.setattr(check, "_WHOLE_UP_TO_FLOPS", {"cpu": 0})
    for row in workload_file.load(rows)["cpu"]:
        problem = Problem(row, torch.float32, CPU)
        sample, whole = check.Expected(problem), check.Expected(problem, whole=True)
        torch.testing.assert_close(sample.out, whole.out[sample.tokens])
        assert {0, row.tokens - 1} <= set(sample.tokens.tolist())


def test_alibi_biases_our_answer_and_the_sample_and_leaves_out_peers_without_it(bench, rows, monkeypatch):
    monkeypatch.setattr(check, "_WHOLE_UP_TO_FLOPS", {"cpu": 0})
    rows.write_text("[cpu.biased]\nheads = [4, 2, 64, 64]\nrequests = [[2, 30, 90]]\nalibi = true")
    status, output, _ = bench("--dtype", "fp32")
    assert status == 0 and "sdpa declined on biased: is not run with ALiBi" in output.out
    problem = Problem(workload_file.load(rows)["cpu"][0], torch.float32, CPU)
    assert problem.scoring["alibi_slopes"].tolist() == [1 / 4, 1 / 16, 1 / 64, 1 / 256]
    assert check.Expected(problem).error(pf.attention(*problem.layers[0], problem.plan())) > 0.1


def test_pages_are_shuffled_and_only_the_prefix_is_shared(rows):
    problem = Problem(workload_file.load(rows)["cpu"][0], torch.bfloat16, CPU)
    table = problem.batch.page_table.tolist()
    own = [page for row, length in zip(table, problem.seq_lens, strict=True) for page in row[2 : -(-length // 16)]]
    assert all(row[:2] == table[0][:2] for row in table) and own != sorted(own)
    assert sorted(own + table[0][:2]) == list(range(len(problem.layers[0].cache.k)))


@pytest.mark.parametrize(
    ("page_size", "head_major", "strides"),
    [(16, False, (384, 24, 8, 1)), (16, True, (384, 8, 128, 1)), (None, False, (24, 8, 1)), (None, True, (8, 320, 1))],
)
def test_the_layout_orders_the_cache_in_memory(page_size, head_major, strides):
    row = Workload("", Heads(3, 3, 8, 8), (Group(1, 1, 40),), page_size, head_major=head_major)
    cache = Problem(row, torch.bfloat16, CPU).layers[0].cache
    assert cache.k.stride() == cache.v.stride() == strides


class Doubling(NamedTuple):
    name: str
    factor: int

    def contest(self, dtype, device):
        data = torch.arange(1000, dtype=dtype, device=device)
        ours = Call(lambda layer: data * self.factor)
        return Contest(Work(2 * data.nbytes, 0), ours, lambda out: float((out != 2 * data).sum()), 0, data)


@pytest.fixture
def doubling(monkeypatch):
    adding = Peer("add", "cpu", None, "torch", (), ("add",), lambda *_: None, lambda _, x: Call(lambda layer: x + x))
    suite = Suite(lambda device: [Doubling("right", 2), Doubling("wrong", 3)], [adding], [torch.int32])
    monkeypatch.setitem(SUITES, "doubling", suite)


def test_another_suite_is_checked_timed_and_reported_in_the_same_way(doubling, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(ceilings, "_READ_BYTES", {"cpu": 2**20})
    monkeypatch.setattr(timing, "interleaved", lambda actions, *_, **__: [[0.002], [0.001]][: len(actions)])
    record = str(tmp_path / "results.json")
    assert main(["bench", "--suite", "doubling", "--device", "cpu", "--json", record]) == 1
    tables = capsys.readouterr().out
    header, _, right, wrong = ([cell.strip() for cell in line.split("|")[1:-1]] for line in tables.splitlines()[2:6])
    assert (header[-2:], right[:3], right[-1]) == (["add", "lead"], ["right", "int32", "2.00"], "0.50x")
    assert wrong[2] == "WRONG"
    assert (main(["bench", "--load", record]), capsys.readouterr().out) == (0, tables)
    assert main(["bench", "--suite", "doubling", "--dtype", "bf16"]) == 2 and "runs in int32" in capsys.readouterr().err


def test_extra_memory_is_the_peak_beyond_the_output(device):
    def call():
        scratch = torch.ones(24 * 2**20, dtype=torch.uint8, device=device)
        return scratch[: 10 * 2**20].clone()

    call()
    assert memory.extra_bytes(call, torch.device(device)) / 2**20 == pytest.approx(24, abs=2)


def test_scratch_that_a_thread_keeps_counts_as_extra_memory():
    kept = threading.local()

    def call():
        if not hasattr(kept, "scratch"):
            kept.scratch = torch.ones(12 * 2**20, dtype=torch.uint8)

    call()
    assert memory.extra_bytes(call, CPU) / 2**20 == pytest.approx(12, abs=2)


def test_rows_on_which_someone_takes_memory_are_listed(bench, monkeypatch):
    sizes = iter([2**19, 0, 2**19, 608 * 2**20])
    monkeypatch.setattr(memory, "extra_bytes", lambda *_: next(sizes))
    _, output, record = bench("decode", "ragged", "--dtype", "bf16")
    assert [row["peers"]["sdpa"]["rows"]["extra_bytes"] for row in record["rows"]] == [0, 608 * 2**20]
    _, _, *listed = output.out.split("\n\n")[3].splitlines()
    assert [line.replace(" ", "") for line in listed] == ["|ragged|bf16|0.5|608.0|"]


def test_a_row_that_the_plan_refuses_costs_no_other_row(bench, monkeypatch):
    plan = pf.plan

    def refuse_fp8(q, cache, *arguments, **options):
        if cache.k.dtype == torch.float8_e4m3fn:
            raise ValueError("no back end serves this")
        return plan(q, cache, *arguments, **options)

    monkeypatch.setattr(pf, "plan", refuse_fp8)
    status, output, record = bench("decode-fp8", "ragged", "--dtype", "bf16")
    assert (status, [row["pagefold"]["status"] for row in record["rows"]]) == (2, ["declined", "ok"])
    assert "no back end serves this" in output.out


def test_rows_are_chosen_by_name_or_glob(bench):
    _, _, record = bench("RAGGED", "dec*8", "--dtype", "fp32", "--peers", "none")
    assert [(row["name"], row["peers"]) for row in record["rows"]] == [("decode-fp8", {}), ("ragged", {})]


def test_peers_are_chosen_down_to_their_paths():
    chosen = selection.choose_peers(torch.device("cuda"), ["FlashInfer/fa?", "sdpa"])
    assert [(peer.name, peer.paths) for peer in chosen] == [("flashinfer", ("fa2", "fa3")), ("sdpa", ("gqa", "rows"))]


def test_rows_that_cannot_run_say_why_and_the_others_run(bench, rows):
    huge = "[cpu.huge]\nheads = [8, 2, 64, 64]\nrequests = [[1000000000, 1000000000, 1000000000]]\n"
    rows.write_text(
        huge.replace("huge]", 'picked]\nkind = "sparse"\ntop_k = 512').replace("2, 64", "1, 64") + huge + ROWS
    )
    status, output, record = bench("picked", "huge", "decode", "--dtype", "bf16")
    assert status == 2
    assert [row["pagefold"]["status"] for row in record["rows"]] == ["declined", "declined", "ok"]
    assert "too big for memory (needs" in output.out


def test_an_interrupted_run_keeps_its_finished_rows(bench, monkeypatch):
    plan = pf.plan

    def interrupt_at_fp8(q, cache, *arguments, **options):
        if cache.k.dtype == torch.float8_e4m3fn:
            raise KeyboardInterrupt
        return plan(q, cache, *arguments, **options)

    monkeypatch.setattr(pf, "plan", interrupt_at_fp8)
    status, output, record = bench()
    assert (status, [row["name"] for row in record["rows"]]) == (130, ["decode"]) and "| decode " in output.out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["prefill"], "no row matches 'prefill': choose from decode, decode-fp8"),
        (["mine.toml"], "--file mine.toml"),
        (["--peers", "sdpa,fa3"], "no peer on cpu matches 'fa3'"),
        (["--device", "tpu"], "pass cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "pass --device cpu"),
        (["--file", "absent.toml"], "absent.toml"),
        (["--file", "empty.toml"], "has no rows for cpu"),
        (["--json", "no/such/folder.json"], "cannot be written"),
        (["--json", "."], "cannot be written"),
        (["--json", "rows.toml"], "names a workload file"),
        (["--json", "empty.toml"], "names a workload file"),
        (["--json", "linked.json"], "names a workload file"),
        (["earlier.json"], "--load earlier.json"),
        (["--chart", "rows.toml"], "ends in .svg"),
        (["--chart", "no/such/folder.svg"], "cannot be written"),
        (["--chart", "both.svg", "--json", "both.svg"], "names the file of --json"),
        (["--load", "earlier.json"], "rows.toml has no effect with --load"),
        (["--card"], "--card is for a GPU"),
        (["--as", "sm_80"], "--as sm_80 is for a GPU"),
        (["--suite", "doubling"], "leave out --suite doubling"),
    ],
)
def test_bad_arguments_fail_before_anything_runs(bench, doubling, rows, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.toml").touch()
    (tmp_path / "linked.json").hardlink_to(rows)
    before = rows.read_bytes()
    status, output, record = bench(*arguments)
    assert (status, output.out, record, rows.read_bytes()) == (2, "", None, before)
    assert message in output.err and output.err.count("\n") == 1
