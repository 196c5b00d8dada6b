"""The device that a run uses: finding it, describing it, and whether data fits on it."""

import gc
import os
import platform
from pathlib import Path
from typing import Any

import torch

from pagefold._contract import settings


def choose_device(name: str | None) -> torch.device:
    """`cpu`, `cuda` or `cuda:N`, and by default the best of them. A GPU becomes the current one."""
    spelled = (name or ("cuda" if torch.cuda.is_available() else "cpu")).strip().lower()
    if spelled == "cpu":
        return torch.device("cpu")
    kind, colon, index = spelled.partition(":")
    if kind not in ("cuda", "gpu") or (colon and not index.isdecimal()):
        raise ValueError(f"--device {name}: pass cpu, cuda or cuda:N")
    if int(index or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device {name}: torch sees {torch.cuda.device_count()} GPUs here; pass --device cpu")
    device = torch.device("cuda", int(index or 0))
    torch.cuda.set_device(device)
    return device


def hardware(device: torch.device) -> dict[str, Any]:
    found = {
        "device": str(device),
        "gpu": None,
        "cpu": _system_value("/proc/cpuinfo", "model name") or platform.processor() or platform.machine(),
        "threads": torch.get_num_threads(),
    }
    return found | _gpu(device) if device.type == "cuda" else found


def _gpu(device: torch.device) -> dict[str, Any]:
    """With what Triton's tiles are chosen from."""
    gpu = torch.cuda.get_device_properties(device)
    return {
        "gpu": gpu.name,
        "arch": gpu.gcnArchName if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
        "processors": gpu.multi_processor_count,
        "shared_bytes": getattr(gpu, "shared_memory_per_block_optin", None),  # which AMD's lack
        "memory_bytes": gpu.total_memory,
        "as": settings.imitated_arch and f"sm_{settings.imitated_arch}",
    }


def hardware_name(found: dict[str, Any]) -> str:
    """Of what `hardware` gave."""
    name = found["gpu"] or f"{found['cpu']}, {found['threads']} threads"
    return f"{name}, as a proxy for {found['as']}" if found.get("as") else name


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = _system_value("/proc/meminfo", "MemAvailable")  # in KiB
    free = int(available.split()[0]) * 1024 if available else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container_limit = _system_value("/sys/fs/cgroup/memory.max", "")
    return min(free, int(container_limit)) if container_limit.isdecimal() else free


def require_memory(size: int, device: torch.device) -> None:
    """Asked beforehand, because a process that runs out of host memory is killed without a word."""
    free = free_bytes(device)
    if size > free:
        raise MemoryError(f"needs {size / 1e9:,.1f} GB on {device}, where {free / 1e9:,.1f} GB is free")


def release_memory(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def process_bytes(key: str) -> int:
    """A size that Linux reports for this process, such as `VmRSS`."""
    return int(_system_value("/proc/self/status", key).split()[0]) * 1024


def _system_value(path: str, key: str) -> str:
    """The value on the first line that starts with `key`, or nothing on a system without that file."""
    try:
        lines = Path(path).read_text().splitlines()
    except OSError:
        return ""
    return next((line.split(":", 1)[-1].strip() for line in lines if line.startswith(key)), "")
