"""Check and time attention on a suite of workloads, beside whichever other libraries are installed."""

import argparse
import contextlib
import sys
from pathlib import Path

import torch

from pagefold._bench import ceilings, machine, record, report, runner, selection, workload_file
from pagefold._bench.peers.interface import Peer
from pagefold._bench.results import Run
from pagefold._bench.workload import DTYPES, dtype_name

_DEFAULT_DTYPES = {"cpu": [torch.bfloat16, torch.float32], "cuda": [torch.bfloat16]}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="ROW", help="names or globs, such as 'decode-*' (default: all)")
    parser.add_argument("--file", type=Path, default=workload_file.BUILT_IN, help="a TOML file of your own rows")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help="default: bf16, and on the CPU also fp32")
    parser.add_argument("--peers", default="*", help="names or globs with commas between, or none (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")


def run(arguments: argparse.Namespace) -> int:
    device = machine.choose_device(arguments.device)
    rows = _rows(arguments.file, arguments.rows, device)
    wanted = selection.choose_peers(device, [pattern.strip() for pattern in arguments.peers.split(",")])
    dtypes = [DTYPES[arguments.dtype]] if arguments.dtype else _DEFAULT_DTYPES[device.type]
    if arguments.json:
        _check_destination(arguments.json, arguments.file)

    with contextlib.redirect_stdout(sys.stderr):  # peers log there, and the tables are to be alone on it
        results = _start(device, dtypes, wanted)
    cases = [(row, dtype) for dtype in dtypes for row in rows]
    try:
        for number, (row, dtype) in enumerate(cases, 1):
            _say(f"[{number}/{len(cases)}] {row.name} {dtype_name(dtype)}:", end="")
            machine.release_memory(device)
            with contextlib.redirect_stdout(sys.stderr):
                result = runner.run_row(row, dtype, device, results.peers, lambda step: _say(f" {step}", end=""))
            results.rows.append(result)
            _say(f"\n    {report.summary(result)}")
            if arguments.json:  # after every row, so that even a killed run leaves what it measured
                arguments.json.write_text(record.to_json(results), encoding="utf-8")
    finally:
        if results.rows:
            print(report.markdown(results))
    statuses = {row.ours.status for row in results.rows}
    return 1 if statuses & {"wrong", "failed"} else 2 if "declined" in statuses else 0


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _rows(path: Path, patterns: list[str], device: torch.device) -> list[workload_file.Row]:
    for pattern in patterns:
        if pattern.lower().endswith(".toml"):
            raise ValueError(f"{pattern} is taken for a row's name: pass a workload file as --file {pattern}")
    section = "cpu" if device.type == "cpu" else "gpu"
    rows = workload_file.load(path)[section]
    if not rows:
        raise ValueError(f"{path} has no rows for {device}: add a [{section}.NAME], or pass another --device")
    return selection.choose_rows(rows, patterns)


def _check_destination(path: Path, workloads: Path) -> None:
    """Fails now and not after the run, and leaves what is there as it is."""
    existed = path.exists()
    if path.resolve().suffix.lower() == ".toml" or (existed and path.samefile(workloads)):
        raise ValueError(f"--json {path} names a workload file: choose another name, such as results.json")
    try:
        path.open("a").close()
    except OSError as error:
        raise ValueError(f"--json {path} cannot be written ({error.strerror}): choose another path") from None
    if not existed:
        path.resolve().unlink()


def _start(device: torch.device, dtypes: list[torch.dtype], wanted: list[Peer]) -> Run:
    _say(f"{machine.hardware_name(device)}: loading peers and measuring the ceilings")
    absent = {peer.name: reason for peer in wanted if (reason := selection.why_absent(peer))}
    return Run(device, ceilings.measure(device, dtypes), [peer for peer in wanted if peer.name not in absent], absent)
