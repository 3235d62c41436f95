"""Label files as spreadsheets, MATLAB, NumPy and labelling tools write them."""

import csv
import datetime
import json
import shutil
from pathlib import Path
from urllib.parse import quote

import numpy as np
import openpyxl
import pytest
import scipy.io

from tests.conftest import tputrain
from tests.tputrain.data.converting import crossing, labels_of, make, records, splits_of
from tests.tputrain.data.following import each_reading, follow

KINDS = ["gull", "sea eagle", "tern"]
IDS = [0, 2, 1, 1, 0, 2, 2, 1, 0, 0, 1, 2]
LABELS = {f"IMG_{at:02}.jpg": KINDS[class_id] for at, class_id in enumerate(IDS)}
LIGHT = {name: ["day", "night"][at % 2] for at, name in enumerate(LABELS)}
TAGS = {name: sorted({kind, "gull"}) for name, kind in LABELS.items()}
JOINED_TAGS = {name: "|".join(tags) for name, tags in TAGS.items()}
SPLITS = {name: "train" if at < 9 else "test" for at, name in enumerate(LABELS)}
IN = ["--input=in", "--data_dir=d"]


@pytest.fixture(autouse=True)
def images(here):
    make("in", *LABELS)


def read(path, *flags):
    """The labels, which must be read at once."""
    assert tputrain("convert", *IN, *flags, labels=path).json
    return labels_of(records("d"))


def readings(path, code="ambiguous_label_column"):
    return list(map(labels_of, each_reading(code, *IN, f"--labels={path}")))


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def write_json(path, content):
    is_lines = path.endswith(".ndjson")
    Path(path).write_text("\n".join(map(json.dumps, content)) if is_lines else json.dumps(content))
    return path


def workbook(path="t.xlsx", **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_with_notes_a_title_and_a_margin():
    rows = [[None, "Survey of 2024"], [], [None, "Photo", "Date", "Class", "Remarks"]]
    day = datetime.date(2024, 5, 1)
    rows += [[None, name, day, kind, 'a "long"\nremark'] for name, kind in LABELS.items()]
    rows += [[], [None, "Total", None, "=COUNTA(D4:D15)"]]
    assert read(workbook(Readme=[["Made by the field team"]], Photos=rows, Empty=[])) == LABELS


def test_a_workbook_with_a_sheet_for_each_split():
    sheets = {
        split.title(): [["file", "label"], *(x for x in LABELS.items() if SPLITS[x[0]] == split)]
        for split in ("train", "test")
    }
    assert read(workbook(**sheets)) == LABELS and splits_of(records("d")) == SPLITS
    other = workbook(Ann=sheets["Train"], Bob=sheets["Test"])
    assert tputrain("convert", "--dry_run", input="in", labels=other).refusal == "several_sheets"


def test_a_workbook_of_numbers_and_ticks():
    shutil.rmtree("in")
    make("in", *(f"{at:04}.jpg" for at in range(12)))
    rows = [[at, *(kind == KINDS[x] for kind in KINDS)] for at, x in enumerate(IDS)]
    found = read(workbook(Sheet1=[["image_id", *KINDS], *rows]))
    assert found == {f"{at:04}.jpg": KINDS[x] for at, x in enumerate(IDS)}


def test_a_workbook_in_an_archive_is_offered():
    workbook("in/Ground truth.xlsx", Sheet1=[["Image name", "Diagnosis"], *LABELS.items()])
    follow(f"--input={shutil.make_archive('set', 'zip', '.', 'in')}", "--data_dir=d")
    assert labels_of(records("d")) == {f"in/{name}": kind for name, kind in LABELS.items()}


@pytest.mark.parametrize("name", ["t.xls", "t.xlsx", "t.mat", "t.npy", "t.xml"])
@pytest.mark.parametrize("content", [b"", b"\xd0\xcf\x11\xe0\0\0" * 40], ids=["empty", "other"])
def test_a_file_that_is_not_what_its_name_says(name, content):
    Path(name).write_bytes(content)
    outcome = tputrain("convert", *IN, labels=name)
    assert outcome.refusal in ("damaged_input", "bad_annotation", "not_plain_text")


NAMES = list(LABELS.values())
FILES = list(LABELS)


def structs(**fields):
    array = np.zeros(12, [(name, object) for name in fields])
    for name, values in fields.items():
        array[name] = values
    return array


@pytest.mark.parametrize(
    "variables",
    [
        {"gt": np.array(IDS, float)[:, None], "version": 2},
        {"targets": np.eye(3)[IDS].T},
        {"species": np.array(NAMES, object)},
        {"species": np.array(NAMES)},  # A character matrix, whose rows are padded with spaces.
        {"annotations": structs(bbox_x1=range(12), fname=FILES, **{"class": NAMES})[::-1]},
        {"file_list": np.array(FILES[::-1], object), "labels": np.array(IDS[::-1])},
        {"file_list": np.array(FILES[:1:-1] + FILES[:2]), "labels": np.array(IDS[:1:-1] + IDS[:2])},
        {"data": {"filename": np.array(FILES[::-1], object), "label": np.array(IDS[::-1])}},
        {"gt": np.array(list(LABELS.items())[::-1], object)},
    ],
    ids=["ids", "one-hot", "cells", "chars", "structs", "lists", "char lists", "struct", "pairs"],
)
def test_matlab(variables):
    scipy.io.savemat("t.mat", variables)
    Path("names.json").write_text(json.dumps(KINDS))
    assert read("t.mat", "--class_names=names.json") == LABELS


@pytest.mark.parametrize("first_id", [0, 1])
def test_matlab_with_its_own_class_names(first_id):
    names = np.array(KINDS, object)
    scipy.io.savemat("t.mat", {"labels": np.array(IDS) + first_id, "class_names": names})
    assert read("t.mat") == LABELS


def test_matlab_s_ids_may_count_its_names_from_0_or_1():
    names = [*KINDS, "wren"]
    scipy.io.savemat("t.mat", {"labels": np.array(IDS) + 1, "classes": np.array(names, object)})
    from_1, from_0 = readings("t.mat", "ambiguous_first_id")
    assert from_1 == LABELS
    assert from_0 == {file: names[class_id + 1] for file, class_id in zip(FILES, IDS, strict=True)}


def test_matlab_with_several_variables():
    scipy.io.savemat("t.mat", {"species": IDS, "light": [0, 1] * 6})
    species, light = readings("t.mat")
    assert list(map(species.get, FILES)) == list(map(str, IDS))
    assert list(map(light.get, FILES)) == ["0", "1"] * 6


@pytest.mark.parametrize(
    "array",
    [
        np.array(IDS, np.uint8),
        np.array(IDS, np.float32)[None],
        np.eye(3, dtype=bool)[IDS],
        np.array(NAMES),
        np.array(NAMES, "S"),
        np.array(list(LABELS.items())[::-1]),
        np.array(list(zip(FILES, IDS, strict=True))[::-1], [("file", "U20"), ("label", int)]),
    ],
    ids=["ids", "row", "one-hot", "names", "bytes", "pairs", "records"],
)
def test_numpy(array):
    np.save("t.npy", array)
    Path("names.json").write_text(json.dumps(KINDS))
    assert read("t.npy", "--class_names=names.json") == LABELS


@pytest.mark.parametrize(
    "array, code",
    [
        (np.array(IDS[:-1]), "no_matching_images"),
        (np.array([]), "no_matching_images"),
        (np.array(3), "no_matching_images"),
        (np.linspace(0, 1, 12), "bad_array_labels"),
        (np.zeros((12, 4, 4)), "bad_array_labels"),
        (np.array(NAMES, object), "damaged_input"),
        (np.array(FILES), "missing_column"),
    ],
    ids=["short", "empty", "scalar", "scores", "masks", "pickled", "files"],
)
def test_arrays_that_are_no_labels(array, code):
    np.save("t.npy", array)
    assert tputrain("convert", *IN, "--split=100", labels="t.npy").refusal == code


def cvat(inside, path="annotations.xml", subsets=None):
    """`inside` gives the elements of each image, from its name."""
    elements = [
        f'<image id="{at}" name="{name}" subset="{subsets[name] if subsets else "default"}" '
        f'task_id="7" width="12" height="10">{inside(name)}</image>'
        for at, name in enumerate(LABELS)
    ]
    Path(path).write_text(
        '<?xml version="1.0" encoding="utf-8"?>\n<annotations><version>1.1</version><meta><job>'
        "<labels><label><name>unused</name><type>tag</type></label></labels></job></meta>\n"
        + "\n".join(elements)
        + "</annotations>"
    )
    return path


def tag(label, **attributes):
    inside = "".join(f'<attribute name="{k}">{x}</attribute>' for k, x in attributes.items())
    return f'<tag label="{label}" source="manual">{inside}</tag>'


BOX = '<box label="boat" occluded="0" xtl="1.0" ytl="1.0" xbr="5.0" ybr="5.0" z_order="0"/>'


def test_cvat_with_subsets_boxes_and_attributes():
    subsets = {name: split.title() for name, split in SPLITS.items()}
    assert read(cvat(lambda x: BOX + tag(LABELS[x], blurred="false"), subsets=subsets)) == LABELS
    assert splits_of(records("d")) == SPLITS


def test_cvat_with_several_tags():
    assert read(cvat(lambda name: "".join(map(tag, TAGS[name])))) == JOINED_TAGS


def test_cvat_with_the_classes_in_an_attribute():
    path = cvat(lambda name: tag("bird", species=LABELS[name], light=LIGHT[name]))
    assert readings(path) == [LABELS, LIGHT]


def test_cvat_s_archive_with_an_image_that_has_no_tag():
    Path("set").mkdir()
    Path("in").rename("set/images")
    cvat(lambda name: "" if name == FILES[0] else tag(LABELS[name]), "set/annotations.xml")
    follow(f"--input={shutil.make_archive('task', 'zip', 'set')}", "--data_dir=d")
    assert labels_of(records("d")) == {f"images/{name}": LABELS[name] for name in FILES[1:]}


def test_cvat_with_only_boxes_is_refused():
    assert tputrain("convert", *IN, labels=cvat(lambda _: BOX)).refusal == "no_image_level_labels"


def via(form, attributes, num_regions=0):
    """VIA 2's exports and its project file. `attributes` gives those of each image."""
    shape = {"name": "rect", "x": 1, "y": 2, "width": 3, "height": 4}
    region = {"shape_attributes": shape, "region_attributes": {"part": "wing"}}
    if form == "csv":
        rows = [["filename", "file_size", "file_attributes", "region_count", "region_id"]]
        rows[0] += ["region_shape_attributes", "region_attributes"]
        cells = list(map(json.dumps, region.values())) if num_regions else ["{}", "{}"]
        for at, name in enumerate(LABELS):
            start = [name, 700 + at, json.dumps(attributes(name)), num_regions]
            rows += [[*start, number, *cells] for number in range(num_regions or 1)]
        return write_csv("via_export.csv", rows)
    content = {
        f"{name}{700 + at}": {
            "filename": name,
            "size": 700 + at,
            "regions": [region] * num_regions,
            "file_attributes": attributes(name),
        }
        for at, name in enumerate(LABELS)
    }
    if form == "project":
        content = {"_via_settings": {"ui": {}}, "_via_img_metadata": content, "_via_attributes": {}}
    return write_json("via.json", content)


VIA_FORMS = pytest.mark.parametrize(
    "form", ["csv", "json", pytest.param("project", marks=pytest.mark.slow)]
)


@VIA_FORMS
@pytest.mark.parametrize("num_regions", [0, pytest.param(1, marks=pytest.mark.slow), 2])
def test_via_with_two_questions(form, num_regions):
    path = via(form, lambda name: {"species": LABELS[name], "light": LIGHT[name]}, num_regions)
    assert readings(path)[:2] == [LABELS, LIGHT]
    assert read(path, "--label_column=file_attributes.species") == LABELS


@VIA_FORMS
def test_via_with_ticked_boxes(form):
    path = via(form, lambda name: {"birds": dict.fromkeys(TAGS[name], True)})
    assert readings(path)[0] == JOINED_TAGS
    assert read(path, "--label_column=file_attributes.birds") == JOINED_TAGS


def option(name):
    return {
        "feature_id": f"cl{name}",
        "name": name,
        "value": name.replace(" ", "_"),
        "classifications": [],
    }


def radio(question, answer):
    return {
        "feature_id": "clq",
        "name": question,
        "value": question,
        "radio_answer": option(answer),
    }


def labelbox(*answers):
    """Its export of version 2. Each of `answers` gives an annotator's, from the image's name."""
    rows = []
    for at, name in enumerate(LABELS):
        labels = [
            {
                "label_kind": "Default",
                "version": "1.0.0",
                "id": f"cll{at}",
                "label_details": {"created_by": f"{'ab'[at % 2]}@example.com", "reviews": []},
                "annotations": {"objects": [], "classifications": given(name), "relationships": []},
            }
            for given in answers
        ]
        data_row = {"id": f"clr{at}", "external_id": name, "row_data": f"https://example.com/{at}"}
        data_row["details"] = {"dataset_id": "cld", "dataset_name": "birds"}
        media = {"height": 10, "width": 12, "mime_type": "image/jpeg"}
        project = {"name": "Birds", "labels": labels}
        project["project_details"] = {"batch_id": f"clb{at // 6}", "workflow_status": "DONE"}
        rows.append({"data_row": data_row, "media_attributes": media, "projects": {"clp": project}})
    return write_json("export.ndjson", rows)


def test_labelbox_with_two_questions():
    path = labelbox(lambda name: [radio("species", LABELS[name]), radio("light", LIGHT[name])])
    assert readings(path)[:2] == [LABELS, LIGHT]


def test_labelbox_with_a_checklist():
    path = labelbox(lambda x: [{"name": "birds", "checklist_answers": list(map(option, TAGS[x]))}])
    assert readings(path)[0] == JOINED_TAGS


def test_labelbox_s_annotators_who_disagree_do_not_make_two_labels():
    second = LABELS | {FILES[0]: "tern"}
    path = labelbox(
        lambda x: [radio("species", LABELS[x])], lambda x: [radio("species", second[x])]
    )
    assert readings(path)[0] == {name: LABELS[name] for name in FILES[1:]}


@pytest.mark.parametrize("form", ["json", "csv"])
def test_labelbox_s_older_export(form):
    rows = []
    for at, name in enumerate(LABELS):
        answers = {"species": LABELS[name], "light": LIGHT[name]}
        listed = [
            {"featureId": f"ck{at}", "title": k, "value": k, "answer": {"title": x, "value": x[:3]}}
            for k, x in answers.items()
        ]
        label = {"objects": [], "classifications": listed}
        row = {"ID": f"ck{at}", "Labeled Data": f"https://example.com/{at}"}
        row["Label"] = label if form == "json" else json.dumps(label)
        rows.append(row | {"Created By": "a@example.com", "External ID": name, "Skipped": False})
    if form == "json":
        path = write_json("export.json", rows)
    else:
        path = write_csv("export.csv", [rows[0], *(row.values() for row in rows)])
    outcome = tputrain("convert", *IN, labels=path)
    assert outcome.refusal in ("ambiguous_label_column", "nested_label")
    assert readings(path, outcome.refusal)[:2] == [LABELS, LIGHT]


def test_labelbox_s_first_image_was_skipped():
    rows = [[name, json.dumps({"species": kind})] for name, kind in LABELS.items()]
    rows[0][1] = "Skip"
    path = write_csv("export.csv", [["External ID", "Label"], *rows])
    labelled = {name: LABELS[name] for name in FILES[1:]}
    assert read(path, "--label_column=Label.species") == labelled


@pytest.mark.parametrize("blank", ["", ","], ids=["left out", "blank"])
@pytest.mark.parametrize("first_has_one", [False, True])
def test_vertex_ai_with_ml_use_on_some_rows(blank, first_has_one):
    uses = ["TEST", None, "training", "VALIDATION", None, "UNASSIGNED"] * 2
    if not first_has_one:
        uses = uses[1:] + uses[:1]
    rows = [
        f"{f'{use},' if use else blank}gs://bucket/birds/{name},{kind}"
        for use, (name, kind) in zip(uses, LABELS.items(), strict=True)
    ]
    Path("t.csv").write_text("\n".join([*rows, "gs://bucket/birds/unlabelled.jpg"]))
    assert read("t.csv") == LABELS
    meant = {"TEST": "test", "VALIDATION": "validation"}
    assert splits_of(records("d")) == {
        x: meant.get(use, "train") for x, use in zip(FILES, uses, strict=True)
    }


def test_vertex_ai_drops_no_row_for_the_form_of_its_address():
    rows = [f"gs://bucket/birds/{name},{kind}" for name, kind in LABELS.items()]
    rows[1] = rows[1].replace("gs://", "GS://")
    Path("t.csv").write_text("\n".join(rows))
    assert read("t.csv") == LABELS
    rows[1] = f"a remark,TEST,{rows[1]}"
    Path("t.csv").write_text("\n".join(rows))
    assert tputrain("convert", *IN, labels="t.csv").refusal == "bad_annotation"


UPLOADS = {
    "IMG 0 (1).jpg": "IMG_0_1.jpg",
    "IMG 0.jpg": "IMG_0.jpg",
    "Möwe, jung.JPG": "Möwe_jung.JPG",
    "a+b & c's.jpg": "ab__cs.jpg",
    "0a1b2c3d-plain.jpg": "0a1b2c3d-plain.jpg",
    "50% [x].jpg": "50_x.jpg",
}


@pytest.mark.parametrize("form", ["json", "csv"])
@pytest.mark.parametrize(
    "start", ["/data/upload/12/", "/storage-data/uploaded/?filepath=upload/12/", "upload/12/"]
)
def test_label_studio_s_renamed_uploads(form, start):
    shutil.rmtree("in")
    expected = {f"trip/{name}": KINDS[at % 3] for at, name in enumerate(UPLOADS)}
    make("in", *expected)
    tasks = [
        (at, f"{start}{at}f3e9a1c-{quote(name) if start[0] == '/' else name}", KINDS[at % 3])
        for at, name in enumerate(UPLOADS.values())
    ]
    if form == "csv":
        header = [
            "annotation_id",
            "annotator",
            "choice",
            "created_at",
            "id",
            "image",
            "lead_time",
            "updated_at",
        ]
        rows = [
            [x, 1 + x % 2, kind, "2025-01-01", x, url, 1.5, "2025-01-01"] for x, url, kind in tasks
        ]
        path = write_csv("project.csv", [header, *rows])
    else:
        content = []
        for number, url, kind in tasks:
            result = {"from_name": "choice", "type": "choices", "value": {"choices": [kind]}}
            task = {"id": number, "file_upload": url.rpartition("/")[2], "data": {"image": url}}
            content.append(task | {"annotations": [{"result": [result]}]})
        path = write_json("project.json", content)
    assert read(path, "--split=100") == expected


def test_label_studio_s_csv_with_several_choices_and_annotators():
    header = ["annotation_id", "annotator", "birds", "id", "image", "lead_time"]
    rows = []
    for at, (name, tags) in enumerate(TAGS.items()):
        cell = tags[0] if len(tags) == 1 else json.dumps({"choices": tags})
        rows.append([at, 1, cell, at, f"/data/upload/1/0a1b2c3d-{name}", 2.5])
        rows.append([20 + at, 2, "tern" if at < 4 else cell, at, rows[-1][4], 3.5])
    assert read(write_csv("project.csv", [header, *rows])) == {x: JOINED_TAGS[x] for x in FILES[4:]}


@pytest.mark.parametrize(
    "header, yes, no",
    [
        ("Confidence", "1.0", "0.0"),
        ("present", "TRUE", "FALSE"),
        ("is_present", "yes", "no"),
        ("value", "1", "-1"),
        ("answer", "yes", "no"),
    ],
)
def test_rows_that_mark_absence(header, yes, no):
    rows = [[x, kind, yes if kind == LABELS[x] else no] for x in FILES for kind in KINDS]
    path = write_csv("t.csv", [["image", "label", header], *rows])
    present, every_row = readings(path, "unused_presence_column")
    assert present == LABELS and set(every_row.values()) == {"|".join(KINDS)}


@pytest.mark.parametrize(
    "header",
    [["file", "category", "species"], ["file", "label", "class"], ["file", "tag", "label"], None],
)
def test_split_names_where_labels_are_expected(header):
    rows = [[name, f"{SPLITS[name]}ing", kind] for name, kind in LABELS.items()]
    assert read(write_csv("t.csv", [header, *rows] if header else rows)) == LABELS
    assert splits_of(records("d")) == SPLITS


@pytest.mark.parametrize("header", [["file", "label"], ["file", "kind"], None])
def test_a_file_of_only_split_names_is_refused(header):
    rows = list(SPLITS.items())
    path = write_csv("t.csv", [header, *rows] if header else rows)
    assert readings(path) == [SPLITS]


@pytest.mark.parametrize("cell", ["{}", "{}.0", "{}.png"])
def test_ids_without_their_zeros(cell):
    shutil.rmtree("in")
    numbers = [0, 1, 2, 7, 10, 20, 70, 100, 101, 700, 1000, 7000]
    expected = {f"scans/{x:05}.png": kind for x, kind in zip(numbers, NAMES, strict=True)}
    make("in", *expected)
    rows = [[at, cell.format(x), NAMES[at], f"p{at // 2}"] for at, x in enumerate(numbers)]
    assert read(write_csv("t.csv", [["", "scan", "label", "patient"], *rows[::-1]])) == expected
    assert not crossing(records("d"), lambda name: numbers.index(int(name[6:11])) // 2)


def test_an_id_that_fits_two_files_is_refused():
    make("in", "007.jpg", "07.jpg", "08.jpg")
    path = write_csv("t.csv", [["id", "label"], [7, "a"], [8, "b"]])
    assert tputrain("convert", *IN, labels=path).refusal == "ambiguous_file_name"
