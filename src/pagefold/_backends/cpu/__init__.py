"""The CPU back end: a thin binding of the native core in csrc/, which checks index values before it writes."""

from pagefold._backends.cpu import library
from pagefold._contract import settings


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU can run, newest first."""
    return library.load().supported_isas


def chosen_isa(core: library.Library) -> int:
    if settings.raw_value(b"PAGEFOLD_CPU_ISA") is None:
        return core.best_isa
    name = settings.choice("PAGEFOLD_CPU_ISA", core.isas) or core.isas[core.best_isa]
    if name not in core.supported_isas:
        raise ValueError(
            f"PAGEFOLD_CPU_ISA={name}, which this CPU lacks: set it to one of {', '.join(core.supported_isas)}, "
            "or unset it"
        )
    return core.isas.index(name)
