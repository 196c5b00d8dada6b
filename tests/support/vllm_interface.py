"""vLLM's attention interface without the rest of vLLM, for a machine that lacks it, such as one with no network.

Three of its files are loaded, with mocks for all that they import. They are the installed vLLM's, or else the newest
release's, which `make vllm-interface` puts in build/vllm/.
"""

import contextlib
import importlib
import importlib.util
import re
import sys
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
from support import ROOT
from support.vllm_engine import HAS_VLLM

BACKEND, UTILS, MLA = MODULES = (
    "vllm.v1.attention.backend",
    "vllm.v1.attention.backends.utils",
    "vllm.model_executor.layers.attention.mla_attention",
)

SOURCE = Path(importlib.util.find_spec("vllm").origin).parent if HAS_VLLM else ROOT / "build/vllm"
PATHS = {module: SOURCE.parent / f"{module.replace('.', '/')}.py" for module in MODULES}
needs_interface = pytest.mark.skipif(not all(map(Path.exists, PATHS.values())), reason="run `make vllm-interface`")


def stand_ins(ours=()):
    sources = "".join(path.read_text() for path in (*PATHS.values(), *ours))
    mocks = {name: MagicMock() for name in re.findall(r"(?:from|import) (vllm[\w.]*)", sources)}
    mocks["vllm.v1.kv_cache_layout"] = MagicMock()

    def define(module, **names):
        mocks[f"vllm.{module}"].configure_mock(**names)

    one_process = {"get_dcp_world_size_and_rank": lambda *_: (1, 0), "get_dcp_group": lambda: Mock(world_size=1)}
    define("distributed.parallel_state", **one_process, get_pcp_group=Mock(side_effect=AssertionError))
    mocks["vllm"] = MagicMock(envs=mocks["vllm.envs"])
    define("envs", VLLM_BATCH_INVARIANT=False)
    define("config", get_current_vllm_config_or_none=lambda: None, get_layers_from_vllm_config=lambda *_: {})
    define("v1.kv_cache_interface", AttentionSpec=object)
    define("utils.math_utils", round_up=lambda value, step: -(-value // step) * step)
    # Base classes of layers that no test makes.
    forwards = dict.fromkeys(["forward_native", "forward_cuda", "forward_hip"])
    define("model_executor.layers.attention_layer_base", AttentionLayerBase=type("Layer", (), {}))
    define("model_executor.layers.quantization.input_quant_fp8", QuantFP8=type("Quant", (), forwards))
    return mocks


@contextlib.contextmanager
def alone(*ours):
    """The last of the plugin's modules `ours`, imported anew over those three files."""
    package = importlib.import_module("pagefold.engines.vllm")
    # All that import vLLM, each after what it imports.
    names = "_pages", "_planner", "_kinds", "_rehearsal", "_shards", *ours
    plugin = {f"{package.__name__}.{name}": Path(package.__file__).with_name(f"{name}.py") for name in names}
    with pytest.MonkeyPatch.context() as patch:
        for name, mock in stand_ins(plugin.values()).items():
            patch.setitem(sys.modules, name, mock)
        for name, path in (PATHS | plugin).items():
            spec = importlib.util.spec_from_file_location(name, path)
            patch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
            spec.loader.exec_module(module)
        yield module
