"""Weights are not served with a normalisation that is only guessed."""

import shlex

from tests.conftest import tputrain
from tests.models.weights.test_pretrained import outline, save_checkpoint
from tests.models.weights.test_torch_models import saved


def test_without_a_processor_each_normalization_gets_a_command(tmp_path):
    flags = {"init_from": saved(tmp_path / "weights", "ViTModel"), "export_dir": tmp_path / "out"}
    outcome = tputrain("export", export_format="keras", **flags)
    assert outcome.refusal == "unknown_normalization"
    torch, tf = (line for line in outcome.error.splitlines() if line.startswith("tputrain "))
    assert "normalization=torch" in torch and "normalization=tf" in tf
    assert not (tmp_path / "out").exists()
    assert tputrain(*shlex.split(tf)[1:]).code == 0


def test_a_checkpoint_may_be_advprops(tmp_path):
    save_checkpoint(tmp_path / "model", outline("efficientnet-b0"))
    outcome = tputrain("export", init_from=tmp_path / "model", export_dir=tmp_path / "out")
    assert outcome.refusal == "unknown_normalization"
