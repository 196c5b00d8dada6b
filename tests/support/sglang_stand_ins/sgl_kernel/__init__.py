"""Stands for SGLang's compiled kernels, which have no wheel for the CPU.

Any name can be imported from any module of this package. A call raises, unless `_drafts.py` has that name.
"""

import importlib.machinery
import sys

import torch
from sgl_kernel import _drafts, _gemma4


def __getattr__(name):
    if name.startswith("__") or name == "scalar_type":  # SGLang has its own substitute for the last
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel's {name} has no stand-in")

    return getattr(_drafts, name, missing)


class _Submodules:
    def find_spec(self, name, *_):
        if name.startswith(f"{__name__}.") and not name.endswith(".scalar_type"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return None

    def exec_module(self, module):
        module.__getattr__ = __getattr__


sys.meta_path.append(_Submodules())
vars(torch.ops.sgl_kernel).update(_gemma4.OPERATORS)
