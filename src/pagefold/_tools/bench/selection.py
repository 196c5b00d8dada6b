"""Which rows and peers a run includes."""

import fnmatch
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Sequence
from typing import Protocol, TypeVar

import torch

from pagefold._tools.bench.peers import PEERS
from pagefold._tools.bench.peers.interface import Peer
from pagefold._tools.bench.results import one_line


class _Named(Protocol):
    @property
    def name(self) -> str: ...


_Row = TypeVar("_Row", bound=_Named)


def _matches(pattern: str, *names: str) -> bool:
    return any(name == pattern.lower() or fnmatch.fnmatchcase(name, pattern.lower()) for name in names)


def choose_rows(rows: Sequence[_Row], patterns: Sequence[str]) -> list[_Row]:
    """Those that match any of the names or globs, or all if there are none."""
    for pattern in patterns:
        if not _matches(pattern, *(row.name for row in rows)):
            raise ValueError(f"no row matches {pattern!r}: choose from {', '.join(row.name for row in rows)}")
    return [row for row in rows if not patterns or any(_matches(pattern, row.name) for pattern in patterns)]


def choose_peers(device: torch.device, patterns: Sequence[str], known: Sequence[Peer] = PEERS) -> list[Peer]:
    """The device's peers, each with the paths for which a pattern matches `peer` or `peer/path`."""
    peers = [peer for peer in known if peer.device_type == device.type]

    def paths(peer: Peer, wanted: Sequence[str]) -> tuple[str, ...]:
        return tuple(path for path in peer.paths if any(_matches(w, peer.name, f"{peer.name}/{path}") for w in wanted))

    for pattern in patterns:
        if pattern.lower() not in ("none", "*") and not any(paths(peer, [pattern]) for peer in peers):
            names = ", ".join(f"{peer.name}[/{'|'.join(peer.paths)}]" for peer in peers)
            raise ValueError(f"no peer on {device} matches {pattern!r}: choose from {names}, or none")
    return [peer._replace(paths=chosen) for peer in peers if (chosen := paths(peer, patterns))]


def why_absent(peer: Peer) -> str | None:
    """Imports the peer's library."""
    if importlib.util.find_spec(peer.module.partition(".")[0]) is None:
        return f"{peer.distributions[0]} is not installed"
    try:
        importlib.import_module(peer.module)
    except Exception as error:  # a wheel built for another torch or driver can raise anything
        return f"does not import: {one_line(error)}"
    return None


def version(*distributions: str) -> str | None:
    """That of the first one installed."""
    for distribution in distributions:
        try:
            return importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            continue
    return None
