"""`preflight` with no compiler, and `job submit`'s use of it."""

# ruff: noqa: F811
import functools
import importlib.util
import json
import sys

import pytest

from input_pipeline.sources import synthetic
from tests import shards
from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import HAS_ESTIMATOR, tputrain
from tests.models.weights.test_torch_models import saved
from tests.tputrain.jobs.jobs import (
    flags,  # noqa: F401
    job,  # noqa: F401
)
from tests.tputrain.jobs.tpu_api import cloud  # noqa: F401
from tputrain.api.results import CheckOutcome
from tputrain.checks import layout
from tputrain.checks.compiler import environment
from tputrain.checks.compiler.client import Compiled
from tputrain.checks.lowering import Step, Steps
from tputrain.checks.table import format_table

PLAIN = "data.augname=None,data.mixup_alpha=0,data.cutmix_alpha=0,train.epochs=100"
MODEL = """
import keras, tensorflow as tf

class Odd(keras.layers.Layer):
    def call(self, x):
        return {}

    def compute_output_shape(self, shape):
        return shape

def build_model(num_classes, image_size):
    layers = [Odd(), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(num_classes)]
    return keras.Sequential([keras.Input((image_size, image_size, 3)), *layers])
"""


@pytest.fixture(autouse=True)
def no_compiler(monkeypatch):
    monkeypatch.delenv(environment.VARIABLE, raising=False)
    monkeypatch.setattr(layout, "_MEASURED_SECONDS", 0.05)


@pytest.fixture
def data(tmp_path):
    shards.converted(tmp_path / "data", train=[[0, 1, 2, 1]] * 4, validation=[[0, 1, 2]])
    return tmp_path / "data"


class Report:
    """The result of `tputrain preflight`. `settings` are overrides that follow `hparam_str`."""

    def __init__(self, data, settings="", hparam_str=PLAIN, **given):
        given = {"tpu_type": "v5e-4", "model_name": "toy", **given}
        overrides = [text for text in (hparam_str, settings) if text]
        outcome = tputrain("preflight", data_dir=data, hparam_str=overrides, **given)
        self.code = outcome.code
        self.json = json.loads(outcome.out)
        assert "checks" in self.json, outcome.err
        assert self.code == (0 if self.json["ok"] else 2)
        for row in self.json["checks"]:
            assert bool(row.get("code")) == (row["status"] in ("failed", "warning")), row

    def rows(self, name, status):
        """The rows with this name and status. There must be one."""
        rows = [
            row for row in self.json["checks"] if (row["name"], row["status"]) == (name, status)
        ]
        assert rows, self.json["checks"]
        return rows

    def text(self, name, status):
        return " ".join(f"{row['detail']} {row['fix']}" for row in self.rows(name, status))

    def codes(self, name, status):
        return [row["code"] for row in self.rows(name, status)]


def user_model(folder, expression):
    (folder / "net.py").write_text(MODEL.format(expression))
    return folder / "net.py"


@pytest.mark.both_stacks
def test_a_sound_run_passes_writes_nothing_and_skips_the_compiler(data, tmp_path):
    settings = "train.batch_size=48,train.isize=32,train.stages=2,data.ibase=20,eval.isize=32"
    report = Report(data, settings, tpu_type="v4-8", model_dir=tmp_path / "run", target_rate=5000)
    assert report.code == 0 and not (tmp_path / "run").exists()
    assert "1 host(s) and 4 core(s)" in report.text("TPU", "passed")
    assert "tpu-vm-tf-2.15.1-se, with the estimator" in report.text("TPU", "passed")
    assert "33 steps" in report.text("plan", "passed")  # 100 epochs of 16 images, 48 to a step.
    assert "26 px to step 16, 32 px" in report.text("plan", "passed")
    assert report.codes("batch", "warning") == ["padded_batch"]
    assert "train.batch_size=64" in report.text("batch", "warning")
    assert "4 training file(s), with 16 images" in report.text("files", "passed")
    assert "5,000 images/s" in report.text("input", "passed")
    assert "on 8 real images" in report.text("CPU step", "passed")
    assert report.rows("TPU graph", "passed" if HAS_ESTIMATOR else "skipped")
    assert "--install_compiler" in report.text("compiler", "skipped")
    assert (report.json["hbm_bytes"], report.json["hbm_limit_bytes"]) == (None, 32 * 2**30)
    assert len(report.rows("memory", "passed")) == 2
    assert 0 < report.json["estimated_eval_hbm_bytes"] < report.json["estimated_hbm_bytes"] < 2**22
    # Two strided 3x3 convolutions on 32 px. Going back, the first needs no gradient of its input.
    first, second, classifier = 9 * 16 * 16 * 3 * 8, 9 * 8 * 8 * 8 * 16, 16 * 3
    assert report.json["flops"] == 12 * 2 * (2 * first + 3 * second + 3 * classifier)
    assert "for 33 step(s)" in report.text("estimate", "passed")
    assert report.codes("estimate", "warning") == ["start_up_dominates"]
    estimate = report.json["estimate"]
    assert estimate["dollars"] == pytest.approx([4 * 3.22 * hours for hours in estimate["hours"]])
    assert (estimate["advice"], estimate["price_date"]) == ("cpu", "2026-10")


def test_a_pod_needs_buckets_and_an_image_for_each_host(data, tmp_path):
    report = Report(data, "train.batch_size=128", tpu_type="v5e-128", model_dir=tmp_path / "run")
    for flag in ("data_dir", "model_dir"):
        assert f"--{flag}=gs://BUCKET" in report.text("paths", "failed")
    assert report.codes("files", "failed") == ["fewer_images_than_hosts"]
    assert report.rows("CPU step", "skipped")


@pytest.mark.parametrize("settings", ["train.batch_size=128", "train.batch_size=30"])
def test_a_pod_cannot_see_the_default_tfds_folder(tmp_path, monkeypatch, settings):
    """Whether or not there is a plan: 30 images do not divide among the cores."""
    folder = shards.prepared(tmp_path, "pets", 2, train=[0, 1] * 4)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    report = Report("", f"data.ds_name=tfds:pets,{settings}", tpu_type="v5e-128")
    assert str(folder) in report.text("paths", "failed")


def test_job_submit_does_not_stage_synthetic_data_for_a_pod(cloud, gcs, flags, monkeypatch):
    monkeypatch.setattr(synthetic, "_COUNTS", {"train": 8, "validation": 4})
    given = {"data_dir": "null", "model_name": "toy", "tpu_type": "v5e-128", "preflight": True}
    given["hparam_str"] = f"{PLAIN},data.num_classes=7"
    outcome = job("submit", **flags | given)
    assert outcome.refusal == "preflight_failed"
    message = " ".join(outcome.error.split())
    assert "synthetic-7" in message and "data.ds_name=null" in message
    assert not cloud.created


def test_every_fault_of_the_data_is_listed(tmp_path):
    offsets = shards.converted(tmp_path, train=[[0, 1], [0, 7], [1, 0]], validation=[[0, 1]])
    shards.cut(tmp_path / "train-00002-of-00003", offsets["train-00002-of-00003"][1])
    report = Report(tmp_path)
    failures = report.text("data", "failed")
    assert "train-00001-of-00003" in failures and "train-00002-of-00003" in failures
    assert set(report.codes("data", "warning")) == {"empty_class"}
    for name in ("plan", "batch", "files", "input", "CPU step", "lowering", "JAX program"):
        assert report.rows(name, "skipped")
    assert report.text("compiler", "skipped") and report.text("estimate", "skipped")
    assert report.json["estimate"] is None


@pytest.mark.parametrize(
    ("tpu_type", "engine", "status"),
    [
        ("v6e-4", "strategy", "warning"),
        ("v6e-4", "auto", "passed"),
        ("v5e-4", "strategy", "passed"),
    ],
)
def test_tensorflow_on_v6e_gets_a_warning(tmp_path, tpu_type, engine, status):
    found = tputrain("preflight", tpu_type=tpu_type, engine=engine, data_dir=tmp_path)
    assert json.loads(found.out)["checks"][0]["status"] == status


def test_a_tfds_set_is_not_downloaded(tmp_path):
    assert "cifar10" in Report(tmp_path, dataset_cfg="cifar10ft").text("data", "failed")
    assert not list(tmp_path.iterdir())


def test_a_batch_that_does_not_divide(data):
    assert "multiple of 4" in Report(data, "train.batch_size=30").text("plan", "failed")


def test_a_step_that_is_not_finite(data, tmp_path):
    report = Report(data, model_name=user_model(tmp_path, "tf.math.log(x - 9)"))
    assert report.codes("CPU step", "failed") == ["not_finite"]
    assert report.rows("compiler", "skipped")


@pytest.mark.slow
def test_weights_that_depend_on_the_image_size(data, tmp_path):
    (tmp_path / "flat.py").write_text(
        MODEL.format("x").replace("GlobalAveragePooling2D", "Flatten")
    )
    given = {"model_name": tmp_path / "flat.py", "hparam_str": "train.isize=20,eval.isize=24"}
    refusal = tputrain("train", data_dir=data, model_dir=tmp_path / "run", **given)
    assert "classifier/kernel" in refusal.error
    assert Report(data, **given).codes("CPU step", "failed") == [refusal.error_code]


@pytest.mark.slow
def test_a_run_that_has_begun(data, tmp_path):
    folder, settings = tmp_path / "run", "train.batch_size=16,eval.every_steps=0"
    given = {"model_dir": folder, "model_name": user_model(tmp_path, "x")}
    overrides = [PLAIN, settings, "train.max_steps=1"]
    trained = tputrain("train", data_dir=data, hparam_str=overrides, engine="strategy", **given)
    assert trained.json["step"] == 1
    (tmp_path / "moved").mkdir()
    given["model_name"] = user_model(tmp_path / "moved", "x")
    report = Report("", "train.max_steps=50", **given)
    assert "Step 2," in report.text("CPU step", "passed")
    assert "for 49 step(s)" in report.text("estimate", "passed")
    assert "batch_size=16" in Report("", "train.batch_size=32", **given).text("plan", "failed")
    assert "--data_dir=gs://" in Report("", **given, tpu_type="v5e-16").text("paths", "failed")


@pytest.mark.slow
@pytest.mark.parametrize("tpu_type", ["v4-8", "v5e-4"])
def test_a_probe_has_a_program_and_a_cost_of_its_own(data, tmp_path, tpu_type):
    weights = saved(tmp_path / "weights", "ViTModel", {"size": 20})
    given = {"init_from": weights, "model_name": "", "hparam_str": "", "tpu_type": tpu_type}
    alone, tuned = (Report(data, **given, dataset_cfg=name) for name in ("probe", "auto"))
    assert (alone.code, tuned.code) == (0, 0)
    assert "the probe and evaluation to XLA" in alone.text("lowering", "passed")
    assert "the probe, training and evaluation" in tuned.text("lowering", "passed")
    assert 0 < alone.json["estimate"]["total_flops"] < tuned.json["estimate"]["total_flops"]
    assert alone.json["estimate"]["probe_fit_hours"][0] > 0


@pytest.mark.slow
def test_a_probe_that_will_be_fitted_again_is_priced(data, tmp_path):
    given = {"model_dir": tmp_path / "run", "dataset_cfg": "probe", "hparam_str": ""}
    given |= {"init_from": saved(tmp_path / "weights", "ViTModel", {"size": 20}), "model_name": ""}
    assert tputrain("train", data_dir=data, **given).code == 0
    shards.converted(tmp_path / "more", train=[[0, 1, 2, 1]] * 5, validation=[[0, 1, 2]])
    assert Report(tmp_path / "more", **given).json["estimate"]["probe_fit_hours"]


def test_a_pod_that_cannot_give_full_float32(data):
    report = Report(data, "runtime.mixed_precision=false", tpu_type="v4-16", engine="strategy")
    assert report.rows("plan", "failed")[0]["code"] == "float32_not_exact"


def test_an_export_folder_of_another_format(data, tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/saved_model.pb").touch()
    report = Report(data, "train.batch_size=30", export_dir=tmp_path, export_format="tflite")
    assert "saved_model" in report.text("paths", "failed")


@pytest.mark.slow
def test_what_does_not_fit_gets_a_suggestion(data, monkeypatch):
    def compiled(step, *_):
        """A core that holds 20 images, of 1 GiB each."""
        images = step.batch_size // step.accum_steps
        return Compiled(images <= 20, images << 30, 20 << 30)

    monkeypatch.setenv(environment.VARIABLE, sys.executable)
    monkeypatch.setattr(Step, "compiled", compiled)
    traced = functools.cache(lambda steps, trace=Steps.train_at: trace(steps, 64, 1))
    monkeypatch.setattr(
        Steps, "train_at", lambda steps, n, k: traced(steps)._replace(batch_size=n, accum_steps=k)
    )
    report = Report(data, "train.batch_size=256,eval.batch_size=256", find_batch_size=True)
    assert report.codes("compiler", "failed") == ["train_step_too_large", "eval_step_too_large"]
    said = report.text("compiler", "failed")
    assert "64.00 GiB of a core's 20.00 GiB" in said and "eval.batch_size=64 should fit" in said
    assert "train.grad_accum_steps=4 keeps the recipe (compiled: 16.00 GiB)" in said
    assert "train.batch_size=64" in said
    assert (report.json["suggested_grad_accum_steps"], report.json["largest_batch_size"]) == (4, 64)
    assert (report.json["hbm_bytes"], report.json["estimated_hbm_bytes"]) == (64 << 30, None)


@pytest.mark.slow
@pytest.mark.both_stacks
def test_job_submit_stops_at_an_op_that_tpus_lack(cloud, gcs, flags, data, tmp_path):
    blurred = "x + tf.cast(tf.strings.length(tf.as_string(tf.cast(x, 'int32'))), x.dtype)"
    given = {"data_dir": data, "model_name": user_model(tmp_path, blurred), "hparam_str": PLAIN}
    outcome = job("submit", **flags | given | {"tpu_type": "v5e-16", "preflight": True})
    assert outcome.refusal == "preflight_failed"
    message = outcome.error
    failed = [line for line in message.splitlines() if "FAILED" in line]
    assert len(failed) == 1 and "AsString" in failed[0]  # Local data is staged.
    assert "--nopreflight" in message and not gcs.objects and not cloud.created


def test_job_submit_runs_preflight_unless_told_not_to(cloud, flags, data):
    cloud.has_capacity = False
    del flags["preflight"]
    given = {"data_dir": data, "model_name": "toy", "hparam_str": PLAIN, "tpu_type": "v5e-1"}
    outcome = job("submit", **flags | given, watch=False, chip_price=0.5, max_hours=0.04)
    assert outcome.json["tpus"]
    checks = outcome.json["checks"]
    assert "exceeds_max_hours" in [row.get("code") for row in checks]
    skipped = [row["name"] for row in checks if row["status"] == "skipped"]
    has_jax = importlib.util.find_spec("jax") is not None
    assert skipped == (["compiler"] if has_jax else ["JAX program", "compiler"])
    estimate = outcome.json["estimate"]
    assert estimate["dollars"] == pytest.approx([hours / 2 for hours in estimate["hours"]])
    assert estimate["price_date"] is None


@pytest.mark.parametrize(
    ("given", "code"),
    [
        ({"tpu_type": ""}, "missing_flag"),
        ({"tpu_type": "v5e-7"}, "unknown_tpu_type"),
        ({"engine": "estimator"}, "engine_runtime_mismatch"),
        ({"find_batch_size": True}, "no_compiler"),
        ({"num_images": 0}, "bad_flag_value"),
        ({"num_images": 10**30}, "bad_flag_value"),
        ({"chip_price": -1}, "bad_flag_value"),
        ({"chip_price": "nan"}, "bad_flag_value"),
    ],
)
def test_mistakes_in_the_flags(given, code):
    assert tputrain("preflight", **{"tpu_type": "v5e-8", **given}).refusal == code


def test_the_table_does_not_split_a_path():
    path = "/a/" + "very-long/" * 12
    checks = [
        CheckOutcome(name="TPU", status="passed", detail="Fine.", fix=""),
        CheckOutcome(name="paths", status="failed", detail=f"No {path}", fix="Make it."),
        CheckOutcome(name="data", status="skipped", detail="Later.", fix=""),
    ]
    assert format_table(checks).splitlines() == [
        "TPU    passed   Fine.",
        "paths  FAILED   No",
        f"                {path}",
        "                Fix: Make it.",
        "data   skipped  Later.",
        "",
        "1 check(s) failed, and 1 did not run: data.",
    ]
