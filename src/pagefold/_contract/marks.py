"""Annotations of a record's fields, from which `_torch/operator.py` derives a torch operator's schema."""

from typing import Annotated, TypeVar

_Field = TypeVar("_Field")

Size = Annotated[int, "size"]  # a compiled graph may leave it open. It specialises on a plain int
Written = Annotated[_Field, "written"]  # the call writes this tensor, or those of this record
