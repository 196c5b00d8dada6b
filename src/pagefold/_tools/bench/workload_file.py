"""Reading a suite from TOML, which is UTF-8. Letter case, line endings and a byte-order mark make no difference."""

import difflib
import itertools
import json
import tomllib
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from pagefold._contract.formats import PACKINGS
from pagefold._contract.limits import MAX_KEY_DIM, MAX_LENGTH, MAX_VALUE_DIM
from pagefold._tools.bench.sparse import RATIO, SparseWorkload
from pagefold._tools.bench.workload import (
    CACHE_FORMATS,
    FIRST_SPAN,
    KV_DTYPE_CHOICES,
    PAGE_SIZE,
    Group,
    Heads,
    Level,
    Workload,
)

BUILT_IN = Path(__file__).with_name("suite.toml")

_SECTIONS = ("cpu", "gpu")
_COMMON_KEYS = ("kind", "heads", "requests", "page_size", "window", "kv_dtype")
_PAGE_KEYS = ("shared_prefix", "nested_prefixes", "consecutive_pages")
_KEYS = (*_COMMON_KEYS, "spans", *_PAGE_KEYS, "layout", "alibi", "fp8_arithmetic", "warm")
_SPARSE_KEYS = (*_COMMON_KEYS, "top_k", "ratio")
_KINDS = ("paged", "ragged", "latent", "sparse")
_LAYOUTS = ("token-major", "head-major", "vllm", "vllm-head-major")

Row = Workload | SparseWorkload


def section_for(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "gpu"


def load(path: Path) -> dict[str, list[Row]]:
    """The rows of the sections `cpu` and `gpu`, in the file's order."""
    try:
        return _suite(tomllib.loads(path.read_text(encoding="utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")))
    except UnicodeDecodeError as error:
        byte, line = error.object[error.start], len(error.object[: error.start + 1].splitlines())
        raise ValueError(f"{path} is not UTF-8 (byte {byte:#x} in line {line}): save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"{path} is not valid TOML: {error}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _suite(document: dict[str, Any]) -> dict[str, list[Row]]:
    tables: dict[str, list[tuple[str, Any]]] = {section: [] for section in _SECTIONS}
    for section, rows in document.items():
        if section.lower() not in _SECTIONS or not isinstance(rows, dict):
            raise ValueError(f"{section!r} is not a section of rows: start each row with [cpu.NAME] or [gpu.NAME]")
        tables[section.lower()] += rows.items()
    return {
        section: [_row(section, name, table) for name, table in _lower_case(f"[{section}]", rows).items()]
        for section, rows in tables.items()
    }


def _lower_case(place: str, entries: Collection[tuple[str, Any]]) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for key, value in entries:
        if key.lower() in lowered:
            raise ValueError(f"{place} has {key.lower()} twice, in different letter case: keep one")
        lowered[key.lower()] = value
    return lowered


class _Fields:
    """A row's values. Every complaint names the row, the key, its value and the remedy."""

    def __init__(self, place: str, table: dict[str, Any]) -> None:
        self.place, self.values = place, _lower_case(place, table.items())

    def error(self, key: str, remedy: str) -> ValueError:
        value = json.dumps(self.values.get(key), default=str, ensure_ascii=False)
        found = f"{key} = {value}" if key in self.values else f"no {key}"
        return ValueError(f"{self.place} has {found}: {remedy}")

    def word(self, key: str, options: Collection[str], choices: str | None = None) -> str | None:
        if key not in self.values:
            return None
        word = str(self.values[key]).strip().lower()
        if word not in options:
            raise self.error(key, f"write {choices or ' or '.join(map(json.dumps, options))}, or leave it out")
        return word

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.values.get(key, False), bool):
            raise self.error(key, "write true or false, without quotes")
        return value

    def count(self, key: str, minimum: int = 1) -> int | None:
        value = self.values.get(key)
        if value is not None and not _is_count(value, minimum):
            raise self.error(key, f"write a whole number from {minimum} to {MAX_LENGTH}, or leave it out")
        return value

    def counts(self, key: str, value: Any, length: int, form: str) -> list[int]:
        if not isinstance(value, list) or len(value) != length or not all(map(_is_count, value)):
            raise self.error(key, f"write {key} = {form}, in whole numbers from 1 to {MAX_LENGTH}")
        return value


def _is_count(value: Any, minimum: int = 1) -> bool:
    return type(value) is int and minimum <= value <= MAX_LENGTH


def _row(section: str, name: str, table: Any) -> Row:
    if not isinstance(table, dict):
        raise ValueError(f"{section}.{name} is not a row: put a line [{section}.NAME] above each row's keys")
    fields = _Fields(f"[{section}.{name}]", table)
    kind = fields.word("kind", _KINDS)
    if kind == "sparse":
        return _sparse_row(name, fields)
    _refuse_unknown_keys(fields, _KEYS)
    groups = _groups(fields)
    if kind == "ragged":
        for key in ("page_size", *_PAGE_KEYS):
            if key in fields.values:
                raise fields.error(key, "a ragged cache has no pages, so leave it out")
    if section == "gpu" and fields.flag("warm"):
        raise fields.error("warm", "a GPU's rows are timed from cold caches, so leave it out")
    page_size = fields.count("page_size") or PAGE_SIZE
    kv_dtype = fields.word("kv_dtype", CACHE_FORMATS, KV_DTYPE_CHOICES)
    layout = fields.word("layout", _LAYOUTS) or ""
    row = Workload(
        name,
        _heads(fields, kind == "latent"),
        groups,
        page_size=None if kind == "ragged" else page_size,
        window=fields.count("window"),
        spans=_spans(fields, groups),
        kv_dtype=None if kv_dtype is None else CACHE_FORMATS[kv_dtype],
        shared_prefix=_shared_prefix(fields, groups, page_size),
        nested_prefixes=_nested_prefixes(fields, groups, page_size),
        consecutive_pages=fields.count("consecutive_pages") or 1,
        head_major=layout.endswith("head-major"),
        vllm_pages=layout.startswith("vllm"),
        latent=kind == "latent",
        alibi=fields.flag("alibi"),
        fp8_arithmetic=fields.flag("fp8_arithmetic"),
        warm=fields.flag("warm"),
    )
    if remedy := row.why_no_cache():
        raise fields.error("kv_dtype", remedy)
    if row.vllm_pages and (reason := row.why_not_vllms()):
        raise fields.error("layout", f"it {reason}; change the row, or leave it out")
    return row


def _sparse_row(name: str, fields: _Fields) -> SparseWorkload:
    _refuse_unknown_keys(fields, _SPARSE_KEYS)
    heads, top_k, format = _heads(fields, True), fields.count("top_k"), fields.word("kv_dtype", PACKINGS)
    if top_k is None:
        raise fields.error("top_k", "write how many entries each token chooses")
    if format and heads[2:] != (widths := (PACKINGS[format].key_dim, PACKINGS[format].value_dim)):
        raise fields.error("heads", f"write the widths of {format}, {widths[0]} and {widths[1]}")
    page_size, ratio = fields.count("page_size") or PAGE_SIZE, fields.count("ratio") or RATIO
    return SparseWorkload(name, heads, _groups(fields), page_size, fields.count("window"), top_k, ratio, format)


def _refuse_unknown_keys(fields: _Fields, known: tuple[str, ...]) -> None:
    for key, value in fields.values.items():
        if key in known:
            continue
        if isinstance(value, dict):
            raise fields.error(key, 'put a name that has a dot in quotes, as in [cpu."llama-3.1"]')
        close = difflib.get_close_matches(key, known, n=1)
        hint = f" (did you mean {close[0]}?)" if close else ""
        raise fields.error(key, f"that key is unknown{hint}; use {', '.join(known)}")


def _heads(fields: _Fields, latent: bool) -> Heads:
    form = "[query heads, KV heads, key width, value width]"
    heads = Heads(*fields.counts("heads", fields.values.get("heads"), 4, form))
    if heads.query % heads.kv:
        raise fields.error("heads", f"make the {heads.query} query heads a multiple of the {heads.kv} KV heads")
    if heads.key_dim > MAX_KEY_DIM or heads.value_dim > MAX_VALUE_DIM:
        raise fields.error("heads", f"keep keys to {MAX_KEY_DIM} elements and values to {MAX_VALUE_DIM}")
    if latent and (heads.kv > 1 or heads.value_dim > heads.key_dim):
        raise fields.error("heads", "write 1 KV head and values no wider than keys: a latent is its own value")
    return heads


def _groups(fields: _Fields) -> tuple[Group, ...]:
    listed = fields.values.get("requests")
    entries = listed if isinstance(listed, list) and listed else [None]
    groups = [Group(*fields.counts("requests", entry, 3, "[[count, query_len, seq_len], ...]")) for entry in entries]
    for group in groups:
        if group.query_len > group.seq_len:
            raise fields.error("requests", f"seq_len counts the new tokens too, so make it at least {group.query_len}")
    return tuple(groups)


def _spans(fields: _Fields, groups: tuple[Group, ...]) -> tuple[tuple[int, int], ...]:
    if "spans" not in fields.values:
        return ()
    count, length, distance = fields.counts("spans", fields.values["spans"], 3, "[count, length, distance]")
    if count > 1 and distance < length:
        raise fields.error("spans", f"the spans overlap, so make the distance between starts at least {length}")
    starts = range(FIRST_SPAN, FIRST_SPAN + count * distance, distance)
    if starts[-1] + length > max(group.seq_len for group in groups):
        raise fields.error("spans", f"the last ends at {starts[-1] + length}, past every request: use fewer or shorter")
    return tuple((start, start + length) for start in starts)


def _shared_prefix(fields: _Fields, groups: tuple[Group, ...], page_size: int) -> int:
    shared = fields.count("shared_prefix", minimum=0) or 0
    cached = min(group.seq_len - group.query_len for group in groups)
    if shared % page_size or shared > cached:
        remedy = (
            f"write a multiple of the page size, {page_size}, within the {cached} keys that each request has cached"
        )
        raise fields.error("shared_prefix", remedy)
    return shared


def _nested_prefixes(fields: _Fields, groups: tuple[Group, ...], page_size: int) -> tuple[Level, ...]:
    key, listed = "nested_prefixes", fields.values.get("nested_prefixes", [])
    entries = listed if isinstance(listed, list) else [None]
    levels = [Level(*fields.counts(key, entry, 2, "[[branches, keys], ...]")) for entry in entries]
    requests, cached = sum(group.requests for group in groups), min(group.seq_len - group.query_len for group in groups)
    for above, level in itertools.pairwise([Level(1, 0), *levels]):
        if level.branches % above.branches or level.branches > requests:
            raise fields.error(key, f"make each level's branches a multiple of those before, and at most {requests}")
        if level.keys % page_size:
            raise fields.error(key, f"make each level's keys a multiple of the page size, {page_size}")
    if sum(level.keys for level in levels) + _shared_prefix(fields, groups, page_size) > cached:
        raise fields.error(key, f"keep all shared keys within the {cached} that each request has cached")
    return tuple(levels)
