"""Check and time attention on a suite of workloads, beside whichever other libraries are installed."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from pagefold._tools.bench import (
    card,
    ceilings,
    chart,
    machine,
    model_layers,
    model_rows,
    record,
    report,
    runner,
    selection,
    workload_file,
)
from pagefold._tools.bench.contest import Task
from pagefold._tools.bench.peers import PEERS
from pagefold._tools.bench.peers.interface import Peer
from pagefold._tools.bench.results import Run
from pagefold._tools.bench.suites import SUITES
from pagefold._tools.bench.workload import CACHE_FORMATS, DTYPES, KV_DTYPE_CHOICES, dtype_name

_ATTENTION = "attention"
_DEFAULT_DTYPES = {"cpu": [torch.bfloat16, torch.float32], "cuda": [torch.bfloat16]}
_OPTIONS_OF_A_RUN = ("card", "suite", "file", "model", "tp", "kv_dtype", "device", "as", "dtype", "peers", "json")

_Case = tuple[workload_file.Row | Task, torch.dtype]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("rows", nargs="*", metavar="ROW", help="names or globs, such as 'decode-*' (default: all)")
    parser.add_argument(
        "--card", action="store_const", const=True, help="check and time this GPU, and write a file that you can send"
    )
    parser.add_argument("--suite", type=str.lower, choices=[_ATTENTION, *SUITES], help=f"default: {_ATTENTION}")
    parser.add_argument("--file", type=Path, help="a TOML file of your own rows of attention")
    parser.add_argument(
        "--model", help="time its kinds of layer: a Hugging Face name, folder, config.json or model type"
    )
    parser.add_argument("--tp", type=int, metavar="N", help="as one of N tensor-parallel ranks sees the model")
    parser.add_argument(
        "--kv-dtype", type=str.lower, help=f"of the model's cache: {KV_DTYPE_CHOICES} (default: --dtype)"
    )
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    parser.add_argument(
        "--as", type=str.lower, choices=card.OLDER_GPUS, help="run the Triton kernels that this older GPU would get"
    )
    parser.add_argument("--dtype", type=str.lower, choices=DTYPES, help="default: bf16, and on the CPU also fp32")
    parser.add_argument("--peers", help="names or globs with commas between, or none (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg", help="also draw each row's leads there")
    parser.add_argument("--load", type=Path, metavar="FILE", help="show what --json wrote earlier, and run nothing")


def run(arguments: argparse.Namespace) -> int:
    _check_destinations(arguments)
    if arguments.load:
        _show(_earlier_run(arguments), arguments.chart)
        return 0
    device = machine.choose_device(arguments.device)
    _prepare_gpu(arguments, device)
    cases, known_peers = _cases(arguments, device)
    patterns = ["*"] if arguments.peers is None else [pattern.strip() for pattern in arguments.peers.split(",")]
    wanted = selection.choose_peers(device, patterns, known_peers)

    with contextlib.redirect_stdout(sys.stderr):  # peers log there, and the tables are to be alone on it
        results = _start(device, list(dict.fromkeys(dtype for _, dtype in cases)), wanted)
    peers = [peer for peer in wanted if peer.name in results.peers]
    try:
        for number, (row, dtype) in enumerate(cases, 1):
            _say(f"[{number}/{len(cases)}] {report.printable(row.name)} {dtype_name(dtype)}:", end="")
            machine.release_memory(device)
            with contextlib.redirect_stdout(sys.stderr):
                result = runner.run_row(row, dtype, device, peers, lambda step: _say(f" {step}", end=""))
            results.rows.append(result)
            _say(f"\n    {report.summary(result)}")
            if arguments.json:  # after every row, so that even a killed run leaves what it measured
                arguments.json.write_text(record.to_json(results, peers), encoding="utf-8")
    finally:
        if results.rows:
            _show(results, arguments.chart)
            if arguments.card:
                _say(f"The results are in {arguments.json}: send that file to pagefold's maintainers.")
    statuses = {row.ours.status for row in results.rows}
    return 1 if statuses & {"wrong", "failed"} else 2 if "declined" in statuses else 0


def _prepare_gpu(arguments: argparse.Namespace, device: torch.device) -> None:
    """Carries out `--as`, and fills in the defaults of `--card`."""
    for option in ("card", "as"):
        if getattr(arguments, option) and device.type != "cuda":
            raise ValueError(f"{_given(arguments, option)} is for a GPU, and this run is on the CPU: leave it out")
    if arguments.card:
        for option in ("suite", "file", "model"):
            if getattr(arguments, option) is not None:
                raise ValueError(f"--card has rows of its own: leave out {_given(arguments, option)}")
        arguments.rows = arguments.rows or card.ROWS
        arguments.dtype = arguments.dtype or dtype_name(card.dtype_for(device))
        arguments.peers = ",".join(card.PEERS) if arguments.peers is None else arguments.peers
        arguments.json = arguments.json or card.result_path(machine.hardware(device)["gpu"])
        _check_destinations(arguments)
    if older := getattr(arguments, "as"):
        card.imitate(older, device)


def _say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def _show(results: Run, chart_path: Path | None) -> None:
    print(report.markdown(results))
    if chart_path:
        chart_path.write_text(chart.svg(results), encoding="utf-8")


def _earlier_run(arguments: argparse.Namespace) -> Run:
    for option in _OPTIONS_OF_A_RUN:
        if getattr(arguments, option) is not None:
            given = _given(arguments, option)
            raise ValueError(f"{given} has no effect with --load, which runs nothing: leave one of them out")
    results = record.load(arguments.load)
    results.rows = selection.choose_rows(results.rows, arguments.rows)
    return results


def _cases(arguments: argparse.Namespace, device: torch.device) -> tuple[list[_Case], Sequence[Peer]]:
    """What to run, and the peers of its suite."""
    for pattern in arguments.rows:
        for suffix, option in ((".toml", "--file"), (".json", "--load")):
            if pattern.lower().endswith(suffix):
                raise ValueError(f"{pattern} is taken for a row's name: pass such a file as {option} {pattern}")
    asked = [DTYPES[arguments.dtype]] if arguments.dtype else None
    rows: Sequence[workload_file.Row | Task]
    dtypes: Sequence[torch.dtype]
    for option in ("tp", "kv_dtype") if arguments.model is None else ():
        if getattr(arguments, option) is not None:
            raise ValueError(f"{_given(arguments, option)} describes a model: add --model, or leave it out")
    if arguments.model is not None:
        suite, rows, dtypes = None, _model_rows(arguments, device), [torch.bfloat16]
    elif suite := SUITES.get(arguments.suite):
        if arguments.file:
            raise ValueError(f"--file {arguments.file} holds rows of attention: leave out --suite {arguments.suite}")
        if asked and asked[0] not in suite.dtypes:
            offered = " or ".join(map(dtype_name, suite.dtypes))
            raise ValueError(f"--dtype {arguments.dtype}: --suite {arguments.suite} runs in {offered}, so leave it out")
        rows, dtypes = suite.rows(device), suite.dtypes[:1]
    else:
        rows, dtypes = _attention_rows(arguments.file or workload_file.BUILT_IN, device), _DEFAULT_DTYPES[device.type]
    chosen = selection.choose_rows(rows, arguments.rows)
    return [(row, dtype) for dtype in asked or dtypes for row in chosen], suite.peers if suite else PEERS


def _given(arguments: argparse.Namespace, option: str) -> str:
    """As it stands on the command line."""
    flag, value = "--" + option.replace("_", "-"), getattr(arguments, option)
    return flag if value is True else f"{flag} {value}"


def _model_rows(arguments: argparse.Namespace, device: torch.device) -> list[workload_file.Row]:
    name, ranks = arguments.model, 1 if arguments.tp is None else arguments.tp
    if arguments.file or arguments.suite in SUITES:
        raise ValueError(f"--model {name} makes rows of its own: leave out {'--file' if arguments.file else '--suite'}")
    if ranks < 1:
        raise ValueError(f"--tp {ranks}: pass at least 1")
    if arguments.kv_dtype not in (None, *CACHE_FORMATS):
        raise ValueError(f"--kv-dtype {arguments.kv_dtype}: pass {KV_DTYPE_CHOICES}")
    model, section = model_layers.read(name), workload_file.section_for(device)
    rows, left_out = model_rows.rows_of(model, section, ranks, CACHE_FORMATS.get(arguments.kv_dtype))
    if not rows:
        found = f"only layers of {', '.join(left_out)}" if left_out else "no attention"
        raise ValueError(f"--model {name} has {found}, for which there are no rows: write yours in a file, for --file")
    if left_out:
        _say(report.printable(f"No row stands for this model's layers of {', '.join(left_out)}."))
    return rows


def _attention_rows(path: Path, device: torch.device) -> list[workload_file.Row]:
    section = workload_file.section_for(device)
    rows = workload_file.load(path)[section]
    if not rows:
        raise ValueError(f"{path} has no rows for {device}: add a [{section}.NAME], or pass another --device")
    return rows


def _check_destinations(arguments: argparse.Namespace) -> None:
    """Fails now and not after the run, and leaves what is there as it is."""
    taken = {"a workload file": arguments.file or workload_file.BUILT_IN, "the file of --load": arguments.load}
    if arguments.model:
        model = Path(arguments.model)
        taken["the model's configuration"] = model / "config.json" if model.is_dir() else model
    if arguments.json:
        if arguments.json.resolve().suffix.lower() == ".toml":
            raise ValueError(f"--json {arguments.json} names a workload file: choose another name, such as run.json")
        _check_destination("--json", arguments.json, taken)
    if arguments.chart:
        if arguments.chart.resolve().suffix.lower() != ".svg":
            raise ValueError(f"--chart {arguments.chart}: the chart is SVG, so choose a name that ends in .svg")
        _check_destination("--chart", arguments.chart, taken | {"the file of --json": arguments.json})


def _check_destination(option: str, path: Path, taken: dict[str, Path | None]) -> None:
    existed = path.exists()
    for role, other in taken.items():
        if other and (path.resolve() == other.resolve() or (existed and other.exists() and path.samefile(other))):
            raise ValueError(f"{option} {path} names {role}: choose another name")
    try:
        path.open("a").close()
    except OSError as error:
        raise ValueError(f"{option} {path} cannot be written ({error.strerror}): choose another path") from None
    if not existed:
        path.resolve().unlink()


def _start(device: torch.device, dtypes: list[torch.dtype], wanted: list[Peer]) -> Run:
    hardware = machine.hardware(device)
    _say(f"{machine.hardware_name(hardware)}: loading peers and measuring the ceilings")
    absent = {peer.name: reason for peer in wanted if (reason := selection.why_absent(peer))}
    present = {peer.name: peer.paged for peer in wanted if peer.name not in absent}
    return Run(hardware, ceilings.measure(device, dtypes), present, absent)
