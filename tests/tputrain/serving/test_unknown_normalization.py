"""Weights are not served with a normalisation that is only guessed."""

import shlex

from tests.conftest import tputrain
from tests.models.test_pretrained import outline, save_checkpoint
from tests.models.test_torch_models import saved


def test_without_a_processor_each_reading_gets_a_command(tmp_path):
    flags = {"init_from": saved(tmp_path / "weights", "ViTModel"), "export_dir": tmp_path / "out"}
    error = tputrain("export", **flags).error
    torch, tf = (line for line in error.splitlines() if line.startswith("tputrain "))
    assert "normalization=torch" in torch and "normalization=tf" in tf
    assert not (tmp_path / "out").exists()
    assert tputrain(*shlex.split(tf)[1:]).code == 0


def test_a_checkpoint_may_be_advprops(tmp_path):
    save_checkpoint(tmp_path / "model", outline("efficientnet-b0"))
    outcome = tputrain("export", init_from=tmp_path / "model", export_dir=tmp_path / "out")
    assert "does not record how its input was normalised" in outcome.error
