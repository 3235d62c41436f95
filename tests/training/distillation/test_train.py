"""`train --teacher` and `--unlabelled_dir`. The teacher is the toy model, trained on `shapes`."""

# ruff: noqa: F811
import csv
import shutil

import numpy as np
import pytest
from PIL import Image
from scipy import special

from tests import shards
from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import finish, tputrain
from tests.runs import BUSY_BUT_QUICK, assert_same, checkpoint, snapshot, train
from tests.training.engines.test_workers import start_workers
from tputrain import cli
from tputrain.api.results import TrainedRun
from tputrain.commands import train as train_command
from tputrain.data.convert import tfrecord
from tputrain.data.shapes import CLASSES, draw_folder
from tputrain.jobs import staging
from tputrain.serving import footprint
from training.distillation.teacher import Teacher

QUICK = "data.augname=None,train.epochs=1"


@pytest.fixture
def pool(tmp_path):
    """32 images of noise, so that none is a near-duplicate. Class folders let `eval` read them."""
    for number in range(32):
        path = tmp_path / "pool" / CLASSES[number // 8] / f"{number % 8:04}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(shards.picture(1000 + number, size=(24, 24), format="PNG"))
    return tmp_path / "pool"


@pytest.fixture
def teacher(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "teacher")


@pytest.fixture
def unmeasured(monkeypatch):
    """Spares converting both models, which takes longer than training these."""
    monkeypatch.setattr(footprint, "measure", lambda config: footprint.Footprint(1, None))


@pytest.fixture
def passes(monkeypatch):
    """The number of images in each pass in which a teacher has computed soft labels."""
    sizes = []
    soft_labels = Teacher.soft_labels

    def counted(self, source, *arguments):
        sizes.append(source.train.num_examples)
        return soft_labels(self, source, *arguments)

    monkeypatch.setattr(Teacher, "soft_labels", counted)
    return sizes


def files_in(folder, pattern):
    """The names of the images in shards, in the order of the shards and their records."""
    records = []
    for path in sorted(folder.glob(pattern)):
        records += tfrecord.read(path.read_bytes())
    return [record["image/filename"].decode() for record in records]


@pytest.mark.slow
def test_a_student_learns_classes_of_which_it_has_one_label_each(trained, shapes, tmp_path):
    draw_folder(str(tmp_path / "few/train"), per_class=1, side=24, seed=3)
    shutil.copytree(shapes / "images/validation", tmp_path / "few/validation")
    draw_folder(str(tmp_path / "pool"), per_class=40, side=24, seed=5)

    result = tputrain(
        "train",
        data_dir=tmp_path / "few",
        unlabelled_dir=tmp_path / "pool",
        teacher=trained,
        model_dir=tmp_path / "run",
        model_name="toy",
        hparam_str="train.batch_size=16,train.epochs=40,train.lr_base=1,data.augname=None",
    ).json

    distilled = result["distillation"]
    of_teacher = tputrain("eval", model_dir=trained).json
    assert distilled["teacher"]["eval"]["acc_top1"] == of_teacher["acc_top1"]
    assert distilled["student"]["eval"] == result["eval"]
    assert result["eval"]["acc_top1"] > of_teacher["acc_top1"] - 0.15 > 0.6
    assert result["step"] == result["model_step"] == 40 * (4 + distilled["num_unlabelled"]) // 16
    assert "chose_model" not in result["eval"]
    assert distilled["num_unlabelled"] + distilled["num_held_out"] == 160
    weights = [x for name, x in checkpoint(tmp_path / "run").items() if name.count("/") == 1]
    text = train_command.describe(TrainedRun.from_json(result))
    for model in (distilled["teacher"], distilled["student"]):
        assert model["num_bytes"] == sum(weight.nbytes for weight in weights)
        assert model["latency_ms"] > 0
        assert (
            f"{model['eval']['acc_top1']:.2%}" in text and f"{model['latency_ms']:.1f} ms" in text
        )


@pytest.mark.slow
def test_soft_labels_are_the_teachers_own_answers_matched_by_name(
    engine, trained, shapes, pool, tmp_path, unmeasured
):
    names = [CLASSES[index].upper() for index in (2, 0, 3, 1)]
    (tmp_path / "names.txt").write_text("\n".join(names))
    for folder in shutil.copytree(shapes / "images", tmp_path / "images").glob("*/*"):
        folder.rename(folder.with_name(folder.name.upper()))
    converting = {"input": tmp_path / "images", "class_names": tmp_path / "names.txt"}
    assert tputrain("convert", **converting, data_dir=tmp_path / "data").json["classes"] == names
    assert tputrain("convert", input=pool, labels="none", data_dir=tmp_path / "shards").json

    # The student's images have another size and normalisation than the teacher's.
    result = train(
        tmp_path,
        tmp_path / "run",
        f"{QUICK},eval.isize=16,model.normalization=tf",
        teacher=trained,
        unlabelled_dir=tmp_path / "shards",
        engine=engine,
    ).json

    expected = tputrain("eval", model_dir=trained).json
    scores = result["distillation"]["teacher"]["eval"]
    assert scores["acc_top1"] == pytest.approx(expected["acc_top1"])
    assert scores["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    recalls = {row["class_name"].upper(): row["recall"] for row in expected["per_class"]}
    assert [row["recall"] for row in scores["per_class"]] == [recalls[name] for name in names]

    assert tputrain("eval", model_dir=trained, data_dir=pool, csv=tmp_path / "answers.csv").json
    with open(tmp_path / "answers.csv", encoding="utf-8-sig", newline="") as file:
        answers = {row["file"]: row for row in csv.DictReader(file)}
    stored = np.load(tmp_path / "run/distillation/soft_labels.npz")
    files = files_in(tmp_path / "shards", "unlabelled-*")
    for file, classes, logits in zip(
        files, stored["classes"][160:], stored["logits"][160:], strict=True
    ):
        assert names[classes[0]] == answers[file]["answer"].upper()
        probability = special.softmax(logits.astype(float))[0]
        assert probability == pytest.approx(float(answers[file]["probability"]), abs=0.005)


@pytest.mark.slow
def test_a_run_resumes_exactly_without_its_teacher_or_its_images(
    engine, teacher, shapes, pool, tmp_path, passes, unmeasured
):
    settings = f"{BUSY_BUT_QUICK},train.grad_accum_steps=2,train.class_weights=balanced"
    given = {"teacher": teacher, "unlabelled_dir": pool, "engine": engine}
    assert train(shapes, tmp_path / "whole", settings, **given).json["step"] == 24
    assert train(shapes, tmp_path / "run", f"{settings},train.max_steps=7", **given).json

    shutil.rmtree(teacher)
    shutil.rmtree(pool)
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    result = train(shapes, moved, settings, teacher=teacher, engine=engine).json

    assert_same(checkpoint(moved), checkpoint(tmp_path / "whole"), tolerance=0)
    assert passes == [192, 192]
    assert result["distillation"]["teacher"]["eval"]["num_examples"] == 103


@pytest.mark.slow
def test_a_run_is_reused_only_for_the_same_teacher_and_images(
    teacher, shapes, pool, tmp_path, passes, unmeasured
):
    run = tmp_path / "run"

    def distil(settings="", **flags):
        given = {"teacher": teacher, "unlabelled_dir": pool, "engine": "strategy"} | flags
        return train(shapes, run, f"{QUICK},{settings}", **given)

    assert distil("train.max_steps=3").json
    other = tmp_path / "other"
    assert train(shapes, other, QUICK, engine="strategy").json
    before = snapshot(run)
    assert distil(teacher=other).refusal == "other_teacher"
    assert distil("train.teacher=None,data.unlabelled_dir=None").refusal == "conflicts_with_run"
    assert train(shapes, other, "train.epochs=3", teacher=teacher).refusal == "conflicts_with_run"

    # An unfinished run takes new images, but only its own teacher can label them.
    (pool / "cross/0000.png").unlink()
    moved = teacher.rename(tmp_path / "moved")
    assert distil().refusal == "teacher_gone"
    assert snapshot(run) == before
    resumed = distil(teacher=moved)
    assert resumed.json["distillation"]["num_unlabelled"] == 31
    assert "training_images_changed" in resumed.warnings

    (pool / "cross/0001.png").rename(pool / "renamed.png")
    assert distil(teacher=moved).json["already_done"]
    assert distil("train.teacher_temperature=7", teacher=moved).refusal == "finished_run"
    (pool / "renamed.png").unlink()
    assert distil(teacher=moved).refusal == "finished_run"
    assert passes == [192, 191]
    assert len(list((run / "distillation/shards").iterdir())) == 1


@pytest.mark.slow
def test_evaluation_images_and_their_near_duplicates_stay_out(trained, pool, tmp_path, unmeasured):
    photos = tmp_path / "photos"
    for seed, split in enumerate(["train", "validation", "test"], start=20):
        draw_folder(str(photos / split), per_class=4, side=96, seed=seed)
    shutil.copy(photos / "train/cross/0000.png", pool / "labelled.png")
    for split in ("validation", "test"):
        shutil.copy(photos / split / "cross/0000.png", pool / f"{split}-copy.png")
        with Image.open(photos / split / "circle/0001.png") as image:
            image.resize((80, 80)).save(pool / f"{split}-resized.jpg", quality=80)
    run = tmp_path / "run"

    outcome = tputrain(
        "train",
        data_dir=photos,
        unlabelled_dir=pool,
        teacher=trained,
        model_dir=run,
        model_name="toy",
        image_size=24,
        hparam_str=QUICK,
    )

    assert "unlabelled_evaluation_images" in outcome.warnings
    distilled = outcome.json["distillation"]
    assert (distilled["num_unlabelled"], distilled["num_held_out"]) == (32, 4)
    files = files_in(run, "distillation/shards/*/unlabelled-*")
    uses = np.load(run / "distillation/selection.npz")["uses"]
    left_out = {file for file, use in zip(files, uses, strict=True) if use}
    assert left_out == {path.name for path in pool.glob("*.*")}
    assert tputrain("eval", model_dir=run, split="test").json["num_seen"] == 0


@pytest.mark.slow
def test_the_teachers_images_and_the_unlabelled_ones_count_as_seen(
    teacher, shapes, pool, tmp_path, unmeasured
):
    draw_folder(str(tmp_path / "images/train"), per_class=4, side=24, seed=30)
    draw_folder(str(tmp_path / "images/validation"), per_class=2, side=24, seed=31)
    shutil.copy(shapes / "images/train/cross/0007.png", tmp_path / "images/validation/cross")
    assert tputrain("convert", input=tmp_path / "images", data_dir=tmp_path / "data").json
    run = tmp_path / "run"

    outcome = train(tmp_path, run, QUICK, teacher=teacher, unlabelled_dir=pool)
    shutil.rmtree(teacher)

    assert outcome.warnings.count("evaluated_on_training_images") == 1
    for role in ("teacher", "student"):
        assert outcome.json["distillation"][role]["eval"]["num_seen"] == 1
    assert tputrain("eval", model_dir=run, data_dir=pool).json["num_seen"] == 32
    assert tputrain("eval", model_dir=run, data_dir=shapes / "images/train").json["num_seen"] == 160


@pytest.mark.slow
def test_a_student_of_the_same_folder_keeps_its_teachers_split(tmp_path, unmeasured):
    photos = tmp_path / "photos"
    draw_folder(str(photos), per_class=5, side=24, seed=40)
    given = {"data_dir": photos, "model_name": "toy", "hparam_str": QUICK}
    assert tputrain("train", model_dir=tmp_path / "teacher", **given).json
    draw_folder(str(photos), per_class=30, side=24, seed=40)

    result = tputrain(
        "train", model_dir=tmp_path / "run", teacher=tmp_path / "teacher", **given
    ).json

    assert (result["eval"]["num_examples"], result["eval"]["num_seen"]) == (24, 0)
    assert result["distillation"]["num_unlabelled"] == 0


@pytest.mark.slow
def test_multi_label_records_of_another_program(trained, pool, tmp_path, unmeasured):
    labels = [[0], [1, 2], [], [3, 0]] * 8
    shards.write(tmp_path / "data/train-0", shards.rows(labels), "GZIP")
    shards.write(tmp_path / "data/validation-0", shards.rows(labels[:8], seed=100), "GZIP")
    (pool / "copy.jpg").write_bytes(shards.picture(100))
    (tmp_path / "names.txt").write_text("\n".join(CLASSES))
    given = {"class_names": tmp_path / "names.txt"}
    settings = f"{QUICK},data.mixup_alpha=0.2"
    assert train(tmp_path, tmp_path / "teacher", settings, **given).json
    given["unlabelled_dir"] = pool

    refused = train(tmp_path, tmp_path / "run", settings, teacher=trained, **given)
    result = train(tmp_path, tmp_path / "run", settings, teacher=tmp_path / "teacher", **given).json

    assert refused.refusal == "teacher_does_not_fit"
    distilled = result["distillation"]
    assert (distilled["num_unlabelled"], distilled["num_held_out"]) == (32, 1)
    assert distilled["teacher"]["eval"]["mean_ap"] and result["eval"]["mean_ap"]
    assert np.load(tmp_path / "run/distillation/soft_labels.npz")["is_sigmoid"]


def test_a_mistake_is_refused_before_anything_is_written(trained, shapes, pool, tmp_path):
    run = tmp_path / "run"
    shards.converted(tmp_path / "data", [*CLASSES[:3], "star"], train=[[0, 1, 2, 3] * 4])
    (tmp_path / "empty").mkdir()
    mistakes = [
        ("unlabelled_needs_teacher", {"unlabelled_dir": pool}),
        ("no_teacher", {"teacher": pool}),
        ("conflicting_flags", {"teacher": trained, "init_from": trained, "dataset_cfg": "probe"}),
        ("teacher_classes_differ", {"teacher": trained, "data_dir": tmp_path / "data"}),
        ("no_unlabelled_images", {"teacher": trained, "unlabelled_dir": tmp_path / "missing"}),
        ("no_unlabelled_images", {"teacher": trained, "unlabelled_dir": shapes / "data"}),
        ("no_unlabelled_images", {"teacher": trained, "unlabelled_dir": shapes / "images"}),
        ("no_images", {"teacher": trained, "unlabelled_dir": tmp_path / "empty"}),
    ]
    for code, flags in mistakes:
        assert train(shapes, run, **flags).refusal == code, flags
        assert not run.exists(), flags


@pytest.mark.slow
def test_preflight_counts_the_unlabelled_images_and_the_teachers_pass(
    trained, shapes, pool, tmp_path
):
    shutil.copy(shapes / "images/validation/cross/0000.png", pool)
    given = {"data_dir": shapes / "data", "teacher": trained, "model_name": "toy"}
    given |= {"tpu_type": "v3-8", "batch_size": 64, "epochs": 10, "hparam_str": "data.augname=None"}
    refused = tputrain("preflight", unlabelled_dir=pool, **given)
    assert refused.refusal == "needs_shards"
    offered = refused.error.strip().splitlines()[-1].split()[1:]
    assert cli.parse(offered).request.labels in ("none", ["none"], ("none",))
    assert tputrain("convert", input=pool, labels="none", data_dir=tmp_path / "shards").json

    result = tputrain("preflight", unlabelled_dir=tmp_path / "shards", **given).json

    details = {row["name"]: row["detail"] for row in result["checks"]}
    assert result["ok"]
    assert "30 steps" in details["plan"] and "192 images" in details["plan"]
    assert "the teacher" in details["lowering"]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["strategy", pytest.param("jax", marks=pytest.mark.jax)])
def test_two_workers_store_the_soft_labels_that_one_does(
    engine, trained, shapes, pool, tmp_path, unmeasured
):
    assert tputrain("convert", input=pool, labels="none", data_dir=tmp_path / "shards").json
    given = {"teacher": trained, "unlabelled_dir": tmp_path / "shards"}
    assert train(shapes, tmp_path / "alone", QUICK, engine=engine, **given).json

    workers = start_workers(shapes, tmp_path, engine, hparams=QUICK, **given)
    chief, other = (finish(worker).json for worker in workers)

    assert chief["step"] == other["step"] == 12
    ours, expected = (
        np.load(tmp_path / x / "distillation/soft_labels.npz") for x in ("run", "alone")
    )
    np.testing.assert_allclose(ours["logits"], expected["logits"], atol=0.01)
    assert (ours["classes"][:, 0] == expected["classes"][:, 0]).all()


@pytest.mark.slow
def test_a_job_stages_the_teacher_and_the_unlabelled_shards(
    gcs, trained, shapes, pool, tmp_path, unmeasured
):
    assert tputrain("convert", input=pool, labels="none", data_dir=tmp_path / "shards").json
    local = {"teacher": str(trained), "unlabelled_dir": str(tmp_path / "shards")}
    staged, uploads = staging.plan(local, gcs.url("job"))
    for upload in uploads:
        staging.send(upload)
    assert all(url.startswith(gcs.url("job")) for url in staged.values())
    given = {"engine": "strategy"}
    assert train(shapes, tmp_path / "run", f"{QUICK},train.max_steps=3", **local, **given).json

    # The copies are the same teacher and the same images, so the run takes them.
    resumed = train(shapes, tmp_path / "run", QUICK, **staged, **given)

    assert resumed.json["distillation"]["num_unlabelled"] == 32
    assert "training_images_changed" not in resumed.warnings
