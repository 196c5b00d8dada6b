"""Draw a batch: the keys that its tokens see, the pages that are skipped, and the work of each thread or SM."""

import argparse
import importlib.util
import shutil
from pathlib import Path

from pagefold._tools.bench import machine, selection, workload_file
from pagefold._tools.bench.workload import Group, Heads, Workload
from pagefold._tools.cli.show import terminal
from pagefold._tools.cli.show.picture import picture_of

_EXAMPLE = Workload(
    "example",
    Heads(32, 8, 128, 128),
    (Group(1, 1536, 1536), Group(1, 512, 3072), Group(8, 1, 4096), Group(24, 1, 640)),
    window=1024,
    spans=((100, 356),),
)
_MOST_TOKENS, _MOST_REQUESTS, _MOST_PROCESSORS = 2**17, 2**13, 1024


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("row", nargs="?", metavar="ROW", help="a row of `pagefold bench` or of --file (default: an example)")
    add("--file", type=Path, help="a TOML file of your own rows")
    add("--device", help="cpu, cuda or cuda:N (default: a GPU if there is one)")
    add(
        "--planner",
        type=str.lower,
        choices=("cpu", "triton"),
        help="whose work is drawn (default: the device's). On a CPU, triton is interpreted, and plans for an H100",
    )
    add("--processors", type=int, metavar="N", help="plan for this many threads or SMs")
    add("--png", type=Path, metavar="FILE.png", help="also draw it there; needs matplotlib")


def run(arguments: argparse.Namespace) -> int:
    if arguments.png and arguments.png.resolve().suffix.lower() != ".png":
        raise ValueError(f"--png {arguments.png}: choose a name that ends in .png")
    if arguments.png and importlib.util.find_spec("matplotlib") is None:
        raise ValueError(f"--png {arguments.png} needs matplotlib: pip install matplotlib, or pagefold's extra [plot]")
    if arguments.processors is not None and not 1 <= arguments.processors <= _MOST_PROCESSORS:
        raise ValueError(f"--processors {arguments.processors}: pass 1 to {_MOST_PROCESSORS}")
    device = machine.choose_device(arguments.device)
    planner = arguments.planner or ("cpu" if device.type == "cpu" else "triton")
    picture = picture_of(_workload(arguments.row, arguments.file, planner), device, planner, arguments.processors)
    print(terminal.draw(picture, shutil.get_terminal_size((100, 24)).columns))
    if arguments.png:
        from pagefold._tools.cli.show import png

        arguments.png.write_bytes(png.draw(picture))
    return 0


def _workload(pattern: str | None, path: Path | None, planner: str) -> Workload:
    if pattern is None and path is None:
        return _EXAMPLE
    if pattern is not None and pattern.lower().endswith(".toml"):
        raise ValueError(f"{pattern} is taken for a row's name: pass such a file as --file {pattern}")
    sections = workload_file.load(path or workload_file.BUILT_IN)
    own, other = (sections[name] for name in (("cpu", "gpu") if planner == "cpu" else ("gpu", "cpu")))
    named = {row.name: row for row in (*other, *own)}  # where both sections have a name, the planner's counts
    if not named:
        raise ValueError(f"{path} has no rows: add a [cpu.NAME] or a [gpu.NAME]")
    rows = selection.choose_rows([*named.values()], [] if pattern is None else [pattern])
    if len(rows) > 1:
        raise ValueError(
            f"there are {len(rows)} rows to choose from: name one of {', '.join(row.name for row in rows)}"
        )
    (row,) = rows
    if not isinstance(row, Workload):
        raise ValueError(f"{row.name} is a sparse row, whose keys no plan chooses: name a row of another kind")
    if row.tokens > _MOST_TOKENS or sum(group.requests for group in row.groups) > _MOST_REQUESTS:
        raise ValueError(
            f"{row.name} is too large to draw: keep to {_MOST_TOKENS} new tokens and {_MOST_REQUESTS} requests"
        )
    return row
