"""`unpack_sglang.py WHEEL FOLDER` makes SGLang run on the CPU in this environment.

It also writes the two files that the backend's own tests need to FOLDER/sglang/.
"""

import sys
import sysconfig
import zipfile
from pathlib import Path

INTERFACE = "sglang/srt/layers/attention/base_attn_backend.py", "sglang/srt/model_executor/forward_mode.py"

site = Path(sysconfig.get_path("purelib"))
with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(site, [name for name in wheel.namelist() if not name.endswith(".so")])
    wheel.extractall(sys.argv[2], INTERFACE)
(site / "stand_ins.pth").write_text(f"{Path(__file__).resolve().parents[1] / 'support/sglang_stand_ins'}\n")
# PyPI's torchvision is built for CUDA. Beside a torch for the CPU its operators do not load, and this file needs them.
(site / "torchvision/_meta_registrations.py").write_text("")
