"""Parses the command line. A command is a module with `configure(parser)` and `run(arguments) -> exit status`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from pagefold._tools.cli import bench, demo, generate, info, race, show

_COMMANDS = {"generate": generate, "bench": bench, "race": race, "demo": demo, "info": info, "show": show}


def parser() -> argparse.ArgumentParser:
    whole = argparse.ArgumentParser(prog="pagefold", description="Attention over a paged KV cache.")
    commands = whole.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.configure(commands.add_parser(name, help=summary, description=summary))
    return whole


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")  # a model may write any character
    try:
        status = _COMMANDS[arguments.command].run(arguments)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # the reader, such as `head`, has enough. Python's own flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:  # bad input: the message names the remedy, and a traceback would bury it
        print(f"pagefold {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
