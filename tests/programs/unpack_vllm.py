"""`unpack_vllm.py WHEEL FOLDER` writes the files that the plugin touches to FOLDER/vllm/."""

import sys
import tomllib
import zipfile
from pathlib import Path

files = tomllib.loads((Path(__file__).parents[2] / "src/_pagefold_vllm/interface.toml").read_text())
wanted = {f"vllm/{file}" for file in ("_version.py", *files)}
with zipfile.ZipFile(sys.argv[1]) as wheel:
    wheel.extractall(sys.argv[2], wanted.intersection(wheel.namelist()))
