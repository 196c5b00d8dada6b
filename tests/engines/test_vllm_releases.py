"""The plugin's record of vLLM's interface, against a real release's source, and against changed copies of that."""

import re
import runpy
import shutil

import pytest
from support import ROOT
from support.vllm_interface import SOURCE, needs_interface

from _pagefold_vllm import interface, releases

KNOWN = interface.recorded()
BACKEND, MLA = "v1/attention/backend.py", "model_executor/layers/attention/mla_attention.py"


def test_the_makefile_takes_the_oldest_and_the_newest_release():
    pins = re.findall(r"= vllm(?:-cpu)?==(\d+)\.(\d+)", (ROOT / "Makefile").read_text())
    assert [tuple(map(int, pin)) for pin in pins] == [releases.OLDEST, releases.NEWEST]


@needs_interface
def test_a_release_differs_from_the_record_as_the_table_says():
    release = runpy.run_path(SOURCE / "_version.py")["version_tuple"][:2]
    later = {change for change, since in releases.SINCE.items() if since > release}
    unserved = releases.RECENT_FILES if release < releases.RECENT_MODELS_SINCE else ()
    known = {file: names for file, names in KNOWN.items() if not file.startswith(unserved)}
    assert set(interface.changes(interface.read(SOURCE, known), known)) == later


@pytest.mark.parametrize("version", ["0.32.0+cpu", "0.33.1", "0.35.0rc2", "0.36.0"])
def test_a_known_release_is_served_unread(tmp_path, version):
    releases.refuse_unserved(version, tmp_path)
    with pytest.raises(RuntimeError, match=f"{BACKEND} lost AttentionBackend;"):
        releases.refuse_unserved("0.36.1rc1.dev5", tmp_path)


def test_a_change_to_the_recent_models_stops_only_them(tmp_path, monkeypatch):
    file = "models/step5/nvidia/sparse_attention.py"
    monkeypatch.setattr(interface, "recorded", lambda: {file: KNOWN[file]})
    releases.refuse_unserved("0.37.0", tmp_path)
    assert f"{file} lost Step5DSAAttentionBackend" in releases.declines_recent_models("0.37.0", tmp_path)
    assert "needs 0.36" in releases.declines_recent_models("0.35.1", tmp_path)
    assert releases.declines_recent_models("0.36.0", tmp_path) is None


@needs_interface
class TestALaterRelease:
    @pytest.fixture
    def judge(self, tmp_path, monkeypatch):
        """Of the source at hand as 0.37, with an edit to one file."""

        def edited(file, old, new):
            known = interface.read(SOURCE, {file: KNOWN[file]})
            monkeypatch.setattr(interface, "recorded", lambda: known)
            (tmp_path / file).parent.mkdir(parents=True)
            text = shutil.copy(SOURCE / file, tmp_path / file).read_text()
            assert old in text
            (tmp_path / file).write_text(text.replace(old, new))
            releases.refuse_unserved("0.37.0", tmp_path)

        return edited

    def test_it_is_served_if_only_other_things_changed(self, judge):
        judge(BACKEND, "def supports_kv_connector(cls)", "def has_connector(cls, strictly=False)")

    @pytest.mark.parametrize(
        ("file", "old", "new", "said"),
        [
            (BACKEND, "    max_seq_len: int\n", "    max_seq_len: int\n    mask: int\n", "Metadata gained mask"),
            (BACKEND, "fast_build: bool = False,", "", "AttentionMetadataBuilder.build lost fast_build"),
            (BACKEND, "def supports_sink(", "def has_sink(", f"{BACKEND} lost AttentionBackend.supports_sink"),
            (BACKEND, "    def is_ssm(", "    @abstractmethod\n    def is_ssm(", "AttentionBackend gained is_ssm"),
            (BACKEND, "key: torch.Tensor,\n        value:", "value: torch.Tensor,\n        key:", "another order"),
            (MLA, "self.head_size = ", "self.width = ", f"{MLA} lost MLAAttention.head_size"),
        ],
        ids=["a field", "a parameter", "a method", "an abstract method", "an order", "an attribute"],
    )
    def test_it_is_refused_with_what_changed(self, judge, file, old, new, said):
        with pytest.raises(RuntimeError, match=rf"vLLM is 0\.37\.0, .* has changed \(.*{said}.*\): install one"):
            judge(file, old, new)
