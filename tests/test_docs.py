"""The manual's examples run."""

import re
from pathlib import Path


def test_the_api_pages_example_matches_the_reference():
    page = (Path(__file__).parents[1] / "docs/api.md").read_text()
    dense, latent = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(dense, names)  # it asserts its own result
    assert names["out"].shape == (21, 8, 128)
    exec(latent, names)
    assert names["out"].shape == (21, 16, 512)


def test_the_index_pages_example_runs():
    page = (Path(__file__).parents[1] / "docs/indices.md").read_text()
    (example,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(example, names)
    assert names["pages"].kv_lens.tolist() == [6, 6]


def first_example(name):
    page = (Path(__file__).parents[1] / "docs" / name).read_text()
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    return names


def test_the_mla_and_long_context_pages_examples_run():
    assert first_example("mla.md")["out"].shape == (201, 16, 128)
    assert first_example("long-contexts.md")["out"].shape == (30, 8, 64)


def test_the_sparse_pages_example_matches_the_reference():
    assert first_example("sparse.md")["out"].shape == (3, 16, 512)


def test_the_indexer_pages_example_runs():
    assert first_example("indexer.md")["picks"].slots.shape == (40, 8)
