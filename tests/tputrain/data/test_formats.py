"""Parquet, WebDataset, and labels in JSON: plain, COCO's, Label Studio's and Vertex AI's."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.cloud_storage import gcs  # noqa: F401
from tests.conftest import tputrain
from tests.tputrain.data import following
from tests.tputrain.data.converting import make, picture, records
from tputrain.data.convert import archives
from tputrain.data.convert.readers import json_text

LABELS = {"a.jpg": "cat", "b.jpg": "dog", "c.jpg": "cat", "d.jpg": "dog"}
EXPECTED = {name: [label] for name, label in LABELS.items()}
ENTRIES = [{"file_name": name, "label": label} for name, label in LABELS.items()]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(*words, **flags):
    return tputrain("convert", *words, **{"input": "in", "data_dir": "data", **flags})


def labelled(content, name="labels.json", images=LABELS, **flags):
    make("in", *images)
    with open(name, "w", encoding="utf-8") as file:
        file.write(content if isinstance(content, str) else json.dumps(content))
    return convert(labels=name, **flags)


def lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def classes(outcome):
    return {name: r.classes for name, r in records(outcome.json["data_dir"]).items()}


def splits(outcome):
    return {name: r.split for name, r in records(outcome.json["data_dir"]).items()}


def offered(outcome):
    return following.run(following.offered(outcome)[0])


@pytest.mark.parametrize(
    "content",
    [
        ENTRIES,
        lines(ENTRIES),
        "\ufeff" + lines(ENTRIES).replace("\n", "\r\n\r\n"),
        LABELS,
        EXPECTED,
        {name: {"label": label, "width": 12} for name, label in LABELS.items()},
        {"version": 2, "annotations": ENTRIES},
        {"labels": list(LABELS.items())},
        {"cat": ["a", "c"], "dog": ["b", "d"]},
        {"path": list(LABELS), "class": list(LABELS.values())},
        {"classes": ["dog", "cat"], "labels": {"a": 1, "b": 0, "c": 1, "d": 0}},
    ],
    ids=range(11),
)
def test_plain_json(content):
    assert classes(labelled(content, split=100)) == EXPECTED


def test_json_with_splits_lists_and_nulls():
    content = {
        "train": {"a.jpg": ["x, y", "z"], "b.jpg": []},
        "val": {"c.jpg": ["z"], "d.jpg": None},
    }
    done = labelled(content)
    assert classes(done) == {"a.jpg": ["x, y", "z"], "b.jpg": [], "c.jpg": ["z"]}
    assert splits(done) == {"a.jpg": "train", "b.jpg": "train", "c.jpg": "validation"}


@pytest.mark.parametrize(
    "content, code, detail",
    [
        (lines(ENTRIES)[:-5], "bad_json", "line 4, column"),
        ('{"a.jpg": "cat", "b.jpg": "dog", "a.jpg": "dog"}', "bad_json", "'a.jpg'"),
        ('{"a.jpg": "\\ud800", "b.jpg": "dog"}', "bad_json", "labels.json"),
        ('{"a.jpg": ' + "9" * 5000 + "}", "bad_json", "labels.json"),
        ("[" * 33 + "]" * 33, "nested_too_deep", "32 levels"),
        ("[" * 10**6, "nested_too_deep", "32 levels"),
        ({"train": ["a.jpg", "b.jpg"], "test": ["c.jpg"]}, "no_labels", "--split_list"),
        ({"info": 1, "more": 2}, "unknown_label_format", "info, more"),
        ("", "empty_label_file", "labels.json"),
        ([entry | {"sample_weight": float("inf")} for entry in ENTRIES], "bad_weight", "'inf'"),
        ([{"file": "a.jpg", f"key{n}": 1} for n in range(400)], "too_many_columns", "401"),
    ],
    ids=range(11),
)
def test_json_that_is_refused(content, code, detail):
    outcome = labelled(content)
    assert outcome.refusal == code and detail in outcome.error


def test_a_whole_number_is_one_group_with_or_without_its_point():
    entries = [
        entry | {"group": group} for entry, group in zip(ENTRIES, (7, 7.0, 7.0, 7), strict=True)
    ]
    assert labelled(entries, split="50/50").refusal == "empty_split"


def test_the_limits_of_json(monkeypatch):
    assert json_text.values("[" * 32 + "]" * 32, "deepest")
    monkeypatch.setattr(json_text, "MAX_BYTES", 50)
    for name in ("labels.json", "labels.txt"):
        assert labelled(ENTRIES, name).refusal == "json_too_large"


@pytest.mark.parametrize("form", ["lines", "list", "parquet"])
def test_metadata_beside_the_images(tmp_path, form):
    for split, entries in (("train", ENTRIES), ("test", [{"file_name": "a.jpg", "label": "dog"}])):
        make("in", *(f"{split}/{entry['file_name']}" for entry in entries))
        if form == "parquet":
            pq.write_table(pa.Table.from_pylist(entries), f"in/{split}/metadata.parquet")
        else:
            text = lines(entries) if form == "lines" else json.dumps(entries)
            (tmp_path / f"in/{split}/metadata.jsonl").write_text(text)
    done = convert()
    assert classes(done) == {f"train/{k}": x for k, x in EXPECTED.items()} | {"test/a.jpg": ["dog"]}
    assert done.json["splits"] == {"train": 4, "test": 1}


def test_metadata_does_not_replace_class_folders(tmp_path):
    make("in", "cat/a.jpg", "dog/b.jpg")
    entries = [{"file_name": "cat/a.jpg", "label": 1}, {"file_name": "dog/b.jpg", "label": 0}]
    (tmp_path / "in/metadata.jsonl").write_text(lines(entries))
    assert classes(convert(split=100)) == {"cat/a.jpg": ["cat"], "dog/b.jpg": ["dog"]}


def coco(pairs, **more):
    return {
        "images": [{"id": 40 - n, "file_name": x, "site": n // 2} for n, x in enumerate(LABELS)],
        "categories": [
            {"id": 90, "name": "oak", "supercategory": "plant"},
            {"id": 0, "name": "dog", "supercategory": "none"},
            {"id": 17, "name": "dog", "supercategory": "animal"},
            {"id": 3, "name": "cat", "supercategory": "animal"},
        ],
        "annotations": [{"image_id": i, "category_id": c, **more} for i, c in pairs],
    }


def test_coco_with_a_class_to_an_image():
    done = labelled(coco([(40, 90), ("39", 3), (38, 17)]), split=100, group_column="site")
    assert classes(done) == {"a.jpg": ["oak"], "b.jpg": ["cat"], "c.jpg": ["dog"]}
    assert done.json["classes"] == ["cat", "dog", "oak"]
    assert "Groups: column site" in done.err


def test_coco_with_objects():
    content = coco([(40, 90), (40, 3), (40, 3), (39, 17), (38, 3)], bbox=[1, 1, 5, 5])
    found = classes(labelled(content, split=100))
    assert found == {"a.jpg": ["cat", "oak"], "b.jpg": ["dog"], "c.jpg": ["cat"], "d.jpg": []}
    flags = {"split": 100, "data_dir": "coarse", "label_column": "category.supercategory"}
    assert classes(labelled(content, **flags))["a.jpg"] == ["animal", "plant"]


@pytest.mark.parametrize(
    "pairs, code, detail",
    [
        ([(40, 4)], "bad_annotation", "category_id 4"),
        ([(1, 3)], "bad_annotation", "image_id 1"),
        ([], "no_labels", "labels.json"),
    ],
)
def test_coco_that_is_refused(pairs, code, detail):
    outcome = labelled(coco(pairs))
    assert outcome.refusal == code and detail in outcome.error


def annotation(*choices, control="animal", **more):
    result = {"from_name": control, "type": "choices", "value": {"choices": list(choices)}}
    return {"result": [result], "was_cancelled": False, **more}


def test_label_studio():
    region = {"from_name": "pose", "value": {"x": 1, "y": 1, "choices": ["sitting"]}}
    tasks = {
        "/data/upload/3/0a1b2c3d-a.jpg": [annotation("cat"), annotation("dog", was_cancelled=True)],
        "/data/local-files/?d=pets/b%20b.jpg": [
            annotation("cat"),
            annotation("dog", ground_truth=True),
        ],
        "s3://bucket/c.jpg": [annotation("cat"), annotation("dog")],
        "https://example.com/d.jpg?size=2": [{"result": [region, *annotation("dog")["result"]]}],
        "/data/upload/3/0a1b2c3e-e.jpg": [],
    }
    content = [
        {"data": {"image": image}, "annotations": made, "predictions": [annotation("fox")]}
        for image, made in tasks.items()
    ]
    done = labelled(content, images=["a.jpg", "b b.jpg", "c.jpg", "d.jpg", "e.jpg"], split=100)
    assert classes(done) == {"a.jpg": ["cat"], "b b.jpg": ["dog"], "d.jpg": ["dog"]}
    reasons = {entry["path"]: entry["reason"] for entry in done.json["skipped"]}
    assert reasons == {"c.jpg": "its annotations disagree", "e.jpg": "not annotated"}


def test_label_studio_with_two_questions():
    made = [annotation("cat", "dog"), annotation("dog"), annotation("dark", control="light")]
    content = [{"data": {"img": x}, "annotations": [a]} for x, a in zip(LABELS, made, strict=False)]
    done = offered(labelled(content, split=100))
    assert classes(done) == {"a.jpg": ["cat", "dog"], "b.jpg": ["dog"], "c.jpg": []}


def test_label_studios_short_form():
    answers = [
        ("a", "cat"),
        ("a", "cat"),
        ("b", {"choices": ["dog", "cat"]}),
        ("c", "cat"),
        ("c", "dog"),
    ]
    content = [
        {"image": f"/data/upload/1/0a1b2c3d-{name}.jpg", "id": ord(name), "choice": choice}
        | {"annotator": n, "annotation_id": n, "lead_time": n / 2}
        for n, (name, choice) in enumerate(answers)
    ]
    assert classes(labelled(content, split=100)) == {"a.jpg": ["cat"], "b.jpg": ["cat", "dog"]}


def test_vertex_ai():
    def item(name, use, **labels):
        resources = {"aiplatform.googleapis.com/ml_use": use} if use else {}
        return {"imageGcsUri": f"gs://b/x/{name}", "dataItemResourceLabels": resources, **labels}

    cat, dog = {"displayName": "cat"}, {"displayName": "dog"}
    items = [
        item("a.jpg", "training", classificationAnnotation=cat),
        item("b.jpg", "validation", classificationAnnotations=[cat, dog]),
        item("c.jpg", None),
        item("d.jpg", "test", classificationAnnotation=dog),
    ]
    done = labelled(lines(items), "export.jsonl")
    assert classes(done) == {"a.jpg": ["cat"], "b.jpg": ["cat", "dog"], "d.jpg": ["dog"]}
    assert splits(done) == {"a.jpg": "train", "b.jpg": "validation", "d.jpg": "test"}
    boxes = [item("a.jpg", None, boundingBoxAnnotations=[cat])]
    assert (
        labelled(lines(boxes), "export.jsonl", data_dir="other").refusal == "no_image_level_labels"
    )


@pytest.mark.parametrize("annotation", [{}, {"displayName": None}, {"displayName": " "}])
def test_vertex_ai_without_a_name_is_no_image_of_no_class(annotation):
    items = [{"imageGcsUri": "gs://b/a.jpg", "classificationAnnotation": annotation}]
    assert labelled(lines(items), "export.jsonl").refusal == "bad_annotation"


def parquet(path, labels, paths=None, feature=None, **more):
    """Each row's picture follows from its file's stem and its number."""
    feature = feature or {"_type": "ClassLabel", "names": ["owl", "7", "hen"]}
    images = [
        {"bytes": picture((path.stem, n)), "path": paths[n] if paths else None}
        for n in range(len(labels))
    ]
    described = {"info": {"features": {"img": {"_type": "Image"}, "kind": feature}}}
    content = pa.table({"img": images, "kind": labels, **more})
    path.parent.mkdir(parents=True, exist_ok=True)
    content = content.replace_schema_metadata({"huggingface": json.dumps(described)})
    pq.write_table(content, path, row_group_size=2)


@pytest.mark.both_stacks
def test_parquet(tmp_path):
    parquet(tmp_path / "in/data/train-0-of-1.parquet", [2, 0, 1], ["0.png", "1.png", "2.png"])
    parquet(tmp_path / "in/data/validation-0-of-1.parquet", [1], ["0.png"])
    parquet(tmp_path / "in/data/test-0-of-1.parquet", [-1, -1])
    done = convert().json
    assert done["classes"] == ["owl", "7", "hen"] and len(done["skipped"]) == 2
    rows = [("train", 0, "hen"), ("train", 1, "owl"), ("train", 2, "7"), ("validation", 0, "7")]
    assert records("data") == {
        f"data/{split}-0-of-1.parquet[{n}]": (split, [name], 1, picture((f"{split}-0-of-1", n)))
        for split, n, name in rows
    }


@pytest.mark.both_stacks
def test_withheld_labels_and_own_splits_raise_no_doubt(tmp_path):
    for split, labels in {"train": [0, 1, 2] * 2, "validation": [0, 1, 2], "test": [-1]}.items():
        described = {"labels": {"_type": "ClassLabel", "names": ["owl", "hen", "emu"]}}
        columns = {"image": [picture((split, n)) for n in range(len(labels))], "labels": labels}
        columns["patient_id"] = [f"{split}{n // 2}" for n in range(len(labels))]
        metadata = {"huggingface": json.dumps({"info": {"features": described}})}
        pq.write_table(pa.table(columns, metadata=metadata), tmp_path / f"{split}.parquet")
    done = convert(input=tmp_path)
    assert done.json["splits"] == {"train": 6, "validation": 3} and done.warnings == []
    assert [entry["reason"] for entry in done.json["skipped"]] == ["its label is not published"]


def test_one_parquet_file_with_lists_of_labels(tmp_path, gcs):  # noqa: F811
    feature = {"_type": "Sequence", "feature": {"_type": "ClassLabel", "names": ["owl", "hen"]}}
    parquet(tmp_path / "set.parquet", [[0, 1], [], [1]], list(LABELS), feature, note=list("xyz"))
    gcs.put("set.parquet", (tmp_path / "set.parquet").read_bytes())
    found = classes(convert(input=gcs.url("set.parquet"), split=100))
    assert found == {"a.jpg": ["owl", "hen"], "b.jpg": [], "c.jpg": ["hen"]}


@pytest.mark.both_stacks
def test_parquet_as_labels():
    make("in", *LABELS)
    pq.write_table(pa.Table.from_pylist(ENTRIES), "labels.parquet")
    assert classes(convert(labels="labels.parquet", split=100)) == EXPECTED
    assert convert(input="labels.parquet", data_dir="other").refusal == "no_images"


@pytest.mark.parametrize(
    "given, train",
    [
        ("in", "default/partial-train/0000"),
        ("in/default/partial-train", "default/partial-train/0000"),
        ("in", "data/train-00000-of-00002"),
    ],
)
def test_a_part_of_a_set_is_converted_only_if_asked(tmp_path, given, train):
    parquet(tmp_path / f"in/{train}.parquet", [0, 2, 0, 2])
    refused = convert(input=given, split=100)
    assert refused.refusal == "incomplete_input" and not (tmp_path / "data").exists()
    assert offered(refused).json["splits"] == {"train": 4}


def test_shards_that_the_user_chose_are_no_part_of_a_set(tmp_path):
    for number in (0, 1):
        parquet(tmp_path / f"in/train-{number}-of-2.parquet", [0, 2])
    assert convert(exclude="train-1-*", split=100).json["splits"] == {"train": 2}
    alone = convert(input="in/train-0-of-2.parquet", data_dir="alone", split=100)
    assert alone.json["splits"] == {"train": 2}


def test_parquet_of_several_sets_and_further_splits(tmp_path):
    for name in ("cropped/train-0-of-1", "full/train-0-of-1", "full/extra-0-of-1"):
        parquet(tmp_path / f"in/{name}.parquet", [0, 2])
    assert set(classes(offered(offered(convert(split=100))))) == {
        f"full/train-0-of-1.parquet[{n}]" for n in (0, 1)
    }


@pytest.mark.both_stacks
def test_parquet_that_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "set.parquet"
    parquet(path, [0, 1])
    path.write_bytes(path.read_bytes()[:-20])
    assert convert(input=path).refusal == "damaged_input"
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    assert convert(input=path).refusal == "git_lfs_pointer"
    parquet(path, [0, 1], deep=[json.loads("[" * 33 + "1" + "]" * 33)] * 2)
    assert convert(input=path).refusal == "nested_too_deep"
    monkeypatch.setattr(archives, "ALWAYS_ALLOWED_BYTES", 0)
    for columns in (
        {"image": [bytes(10**6)], "label": [0]},
        {"image": [picture(0)] * 2000, "label": [0] * 2000},  # Stored once.
        {"image": [picture(0)], "label": [[0] * 10**5]},
    ):
        pq.write_table(pa.table(columns), path, compression="zstd")
        assert convert(input=path).refusal == "archive_too_large"


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.both_stacks
def test_a_value_that_every_row_repeats_is_refused_unexpanded(monkeypatch, is_nested):
    image = pa.DictionaryArray.from_arrays([0] * 3000, [bytes(10**6)])
    image = pa.StructArray.from_arrays([image], ["bytes"]) if is_nested else image
    content = pa.table({"image": image, "label": [0] * 3000})
    pq.write_table(content, "set.parquet", compression="zstd", store_schema=False)
    monkeypatch.setattr(pq.ParquetFile, "iter_batches", None)
    assert convert(input="set.parquet").refusal == "archive_too_large"


def shard(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, text in members.items():
            content = text.encode() if text else picture((path.name, name))
            (entry := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def test_a_folder_of_webdataset_shards(tmp_path):
    shard(tmp_path / "in/x-train-000.tar", {"0.jpg": "", "0.cls": "2\n", "0.json": '{"label": 9}'})
    shard(tmp_path / "in/x-train-001.tar", {"0.png": "", "0.cls": "0", "1.cls": "1"})
    shard(tmp_path / "in/x-val-000.tar", {"0.cls": "1", "0.jpg": ""})
    shard(tmp_path / "in/x-test-000.tar", {"0.jpg": "", "1.jpg": "", "1.cls": "-1"})
    assert len(convert().json["skipped"]) == 3
    assert records("data") == {
        f"{tar}/{name}": (split, [label], 1, picture((tar, name)))
        for tar, name, split, label in (
            ("x-train-000.tar", "0.jpg", "train", "2"),
            ("x-train-001.tar", "0.png", "train", "0"),
            ("x-val-000.tar", "0.jpg", "validation", "1"),
        )
    }


def test_one_shard_with_json_and_masks(tmp_path):
    members = {}
    for name, label in LABELS.items():
        members |= {
            name: "",
            f"{name[0]}.seg.png": "",
            f"{name[0]}.json": f'{{"class": "{label}"}}',
        }
    shard(tmp_path / "0.tar", members)
    assert classes(offered(convert(input="0.tar", split=100))) == EXPECTED


def test_shards_with_text_files_take_the_flag(tmp_path):
    members = {
        x: text for k, label in LABELS.items() for x, text in ((k, ""), (k[0] + ".txt", label))
    }
    shard(tmp_path / "in/0.tar", members)
    assert classes(offered(convert(split=100))) == EXPECTED


def test_notes_in_class_folders_are_no_shard(tmp_path):
    members = {"cat/a.jpg": "", "cat/a.cls": "1", "dog/b.jpg": "", "dog/b.cls": "0"}
    shard(tmp_path / "set.tar", members)
    assert classes(convert(input="set.tar", split=100)) == {
        "cat/a.jpg": ["cat"],
        "dog/b.jpg": ["dog"],
    }
