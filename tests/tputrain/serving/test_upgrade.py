import json

import pytest

from hparams import make_config, overrides
from tests.conftest import ROOT
from tputrain.serving import eval_preprocessing, versions
from tputrain.serving.upgrade import FORMAT_VERSION, upgrade


def first_format(family, size):
    return {"format_version": 1, "image_size": size, "preprocessing": family}


@pytest.mark.parametrize("size", [224, 320])
@pytest.mark.parametrize("family", ["default", "legacy", "finetune", "small", "timm"])
def test_a_familys_name_is_upgraded_to_what_a_new_export_would_state(family, size):
    expected = eval_preprocessing.describe(
        make_config("toy", f"eval.isize={size},data.preprocessing={family}")
    )
    if family == "timm":
        expected["crop_pct"] = None  # It was never recorded.
    assert upgrade(first_format(family, size)).items() >= expected.items()


@pytest.mark.parametrize("release", ["a28edab", "format-2", "format-3"])
def test_a_released_description_keeps_its_values(release):
    version = ROOT / "tests/released" / release / "export/1"
    stored = json.loads((version / versions.DESCRIPTION).read_text())
    current = versions.description(str(version))
    assert current.items() >= (stored | {"format_version": FORMAT_VERSION}).items()
    assert current["loss_type"] == stored.get("loss_type")
    assert current["run_id"] is None


def test_a_preprocessing_key_needs_only_its_declaration(monkeypatch):
    declared = overrides.keys_affecting
    monkeypatch.setattr(overrides, "keys_affecting", lambda what: [*declared(what), "data.flip"])
    description = eval_preprocessing.describe(make_config("toy", "data.flip=false"))
    assert description["flip"] is False
    assert eval_preprocessing.to_config_overrides(description)["data.flip"] is False
