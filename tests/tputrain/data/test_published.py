"""More sets, drawn as their publishers lay them out. Each case is named for the set it follows.

A case gives the flags that a user would type. It fills in what must be stored, and may leave other
images and files lying about."""

import collections
import itertools
import json
from pathlib import Path

import pytest

from tests.tputrain.data.converting import make, records
from tests.tputrain.data.following import follow

KINDS = ("ash", "elm", "oak")
CASES = []


def case(draw):
    CASES.append(draw)
    return draw


class Drawn:
    def __init__(self):
        self.labels, self.splits, self.groups, self.lines = {}, {}, {}, {}

    def image(self, path, *labels, split=None, group=None):
        self.stray(path)
        self.labels[path] = sorted(map(str, labels))
        self.splits |= {path: split} if split else {}
        self.groups |= {path: group} if group else {}

    def stray(self, *paths):
        make(".", *paths)

    def row(self, path, line, header=None):
        self.lines.setdefault(path, [header] if header else []).append(line)

    def save(self):
        for path, lines in self.lines.items():
            Path(path).parent.mkdir(parents=True, exist_ok=True)
            Path(path).write_text("\n".join(lines) + "\n")


def images(count=18):
    """Each one's number, class id, class and split."""
    splits = itertools.cycle(["train"] * 6 + ["test"] * 3)
    return [(i, i % 3, KINDS[i % 3], next(splits)) for i in range(count)]


@case
def tiny_imagenet(drawn):
    for i, c, kind, split in images():
        wnid = f"n0{c}44"
        if split == "train":
            drawn.image(f"train/{wnid}/images/{wnid}_{i}.JPEG", kind, split="train")
            drawn.row(f"train/{wnid}/{wnid}_boxes.txt", f"{wnid}_{i}.JPEG\t0\t{i}\t63\t58")
        else:
            drawn.image(f"val/images/val_{i}.JPEG", kind, split="validation")
            drawn.row("val/val_annotations.txt", f"val_{i}.JPEG\t{wnid}\t0\t{i}\t44\t62")
            drawn.stray(f"test/images/test_{i}.JPEG")
    drawn.lines["wnids.txt"] = ["n0244", "n0044", "n0144"]
    drawn.lines["words.txt"] = [f"n0{c}44\t{kind}" for c, kind in enumerate(KINDS)]


@case
def tiny_imagenet_without_its_test_folder(drawn):
    for i, _, kind, split in images():
        if split == "train":
            drawn.image(f"train/{kind}/images/{i}.JPEG", kind, split="train")
        else:
            drawn.image(f"val/images/val_{i}.JPEG", kind, split="validation")
            drawn.row("val/val_annotations.txt", f"val_{i}.JPEG\t{kind}")


@case
def imagenet_on_kaggle(drawn):
    for i, c, kind, split in images():
        folder, header = "ILSVRC/Data/CLS-LOC", "ImageId,PredictionString"
        if split == "train":
            drawn.image(f"{folder}/train/n0{c}/n0{c}_{i}.JPEG", kind, split="train")
        else:
            drawn.image(f"{folder}/val/val_{i}.JPEG", kind, split="validation")
            drawn.row("LOC_val_solution.csv", f"val_{i},n0{c} 1 {i} 30 40 ", header)
            drawn.stray(f"{folder}/test/test_{i}.JPEG")
    drawn.lines["LOC_synset_mapping.txt"] = [f"n0{c} {kind}" for c, kind in enumerate(KINDS)]


@case
def cub_200(drawn):
    for i, c, kind, split in images():
        name = f"00{c + 1}.{kind}"
        drawn.image(f"images/{name}/{kind}_{i}_9.jpg", name, split=split)
        drawn.row("images.txt", f"{i + 1} {name}/{kind}_{i}_9.jpg")
        drawn.row("image_class_labels.txt", f"{i + 1} {c + 1}")
        drawn.row("train_test_split.txt", f"{i + 1} {int(split == 'train')}")
    drawn.lines["classes.txt"] = [f"{c + 1} 00{c + 1}.{kind}" for c, kind in enumerate(KINDS)]
    return ["--labels=image_class_labels.txt"]


@case
def cub_200_by_its_folders(drawn):
    cub_200(drawn)


@case
def some_classes_of_a_numbered_list(drawn):
    for i, c, kind, _ in images():
        drawn.image(f"{i}.jpg", kind)
        drawn.row("labels.csv", f"{i}.jpg,{c + 3}", "file,label")
    drawn.lines["classes.txt"] = [f"{c + 1} {x}" for c, x in enumerate(["fir", "yew", *KINDS])]
    return ["--labels=labels.csv"]


@case
def oxford_pets(drawn):
    for i, _, kind, split in images():
        drawn.image(f"images/great_{kind}_{i}.jpg", f"great_{kind}", split=split)
        drawn.stray(f"annotations/trimaps/great_{kind}_{i}.png")
        listed = "trainval" if split == "train" else "test"
        drawn.row(f"annotations/{listed}.txt", f"great_{kind}_{i} {i % 3 + 1} 1 {i % 3 + 1}")
    return ["--class_from=name"]


@case
def fgvc_aircraft(drawn):
    for i, _, kind, split in images():
        name = {"ash": "707-320", "elm": "Cessna 172", "oak": "Falcon 900 EX"}[kind]
        drawn.image(f"images/10{i:03}.jpg", name, split=split)
        drawn.row(f"images_variant_{split}.txt", f"10{i:03} {name}")
    return ["--labels=images_variant_train.txt", "--labels=images_variant_test.txt"]


@case
def places_365(drawn):
    for i, c, kind, split in images():
        if split == "train":
            drawn.image(f"data_256/{kind[0]}/{kind}/{i}.jpg", f"/{kind[0]}/{kind}", split="train")
            drawn.row("places365_train_standard.txt", f"/{kind[0]}/{kind}/{i}.jpg {c}")
        else:
            drawn.image(f"val_256/val_{i}.jpg", f"/{kind[0]}/{kind}", split="validation")
            drawn.row("places365_val.txt", f"val_{i}.jpg {c}")
    drawn.lines["categories_places365.txt"] = [f"/{x[0]}/{x} {c}" for c, x in enumerate(KINDS)]
    return ["--labels=places365_train_standard.txt"]


@case
def sun_397(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"SUN397/{kind[0]}/{kind}/sun_{i}.jpg", kind)
    drawn.image("SUN397/a/alder/sun_x.jpg", "alder")


@case
def dtd(drawn):
    for i, _, kind, split in images():
        drawn.image(f"dtd/images/{kind}/{kind}_{i}.jpg", kind, split=split)
        drawn.row(f"dtd/labels/{split}1.txt", f"{kind}/{kind}_{i}.jpg")
        drawn.row(f"dtd/labels/{'test' if i < 6 else 'train'}2.txt", f"{kind}/{kind}_{i}.jpg")
        drawn.row("dtd/labels/labels_joint_anno.txt", f"{kind}/{kind}_{i}.jpg {kind} " + "x" * i)


@case
def mit_indoor(drawn):
    for i, _, kind, split in images():
        drawn.image(f"Images/{kind}/room {i}.jpg", kind, split=split)
        drawn.row(f"{split.title()}Images.txt", f"{kind}/room {i}.jpg")


@case
def celeba(drawn):
    for i, c, _, _ in images():
        marks = [1 if i >> bit & 1 else -1 for bit in range(3)]
        has = [kind for kind, mark in zip(KINDS, marks, strict=True) if mark == 1]
        drawn.image(f"img/{i:06}.jpg", *has, split=("train", "validation", "test")[c])
        header = "image_id,ash,elm,oak"
        drawn.row("list_attr_celeba.csv", f"{i:06}.jpg,{','.join(map(str, marks))}", header)
        drawn.row("list_eval_partition.csv", f"{i:06}.jpg,{c}", "image_id,partition")
    return ["--labels=list_attr_celeba.csv"]


@case
def nih_chest_x_rays(drawn):
    for i, c, kind, split in images():
        has = [[], [kind], ["ash", kind]][c]
        drawn.image(f"images_00{i % 2}/images/{i}_0.png", *has, split=split)
        header = "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender"
        row = f"{i}_0.png,{'|'.join(has) or 'No Finding'},0,{i // 3},{30 + i},{'MF'[i % 2]}"
        drawn.row("Data_Entry_2017.csv", row, header)
        drawn.row("train_val_list.txt" if split == "train" else "test_list.txt", f"{i}_0.png")
    return ["--labels=Data_Entry_2017.csv", "--no_label=No Finding"]


@case
def chexpert(drawn):
    for i, c, _, split in images():
        split = split.replace("test", "valid")
        marks = ["1.0,,0.0", "-1.0,1.0,1.0", ",0.0,"][c]
        path = f"{split}/patient{i}/study1/view1_frontal.jpg"
        has = [["ash"], ["elm", "oak"], []][c]
        drawn.image(path, *has, split=split.replace("valid", "validation"))
        row = f"CheXpert-v1.0/{path},{'Male' if i % 2 else 'Female'},{40 + i},{marks}"
        drawn.row(f"{split}.csv", row, "Path,Sex,Age,ash,elm,oak")
    return ["--labels=train.csv", "--labels=valid.csv"]


@case
def siim_melanoma(drawn):
    header = "image_name,patient_id,sex,diagnosis,target"
    for i in range(30):
        drawn.image(f"jpeg/train/ISIC_{i}.jpg", i % 2, group=f"IP_{i // 3}")
        drawn.row("train.csv", f"ISIC_{i},IP_{i // 3},male,{KINDS[i % 3]},{i % 2}", header)
    for i in range(30, 36):
        drawn.stray(f"jpeg/test/ISIC_{i}.jpg")
        drawn.row("test.csv", f"ISIC_{i},IP_{i},male", "image_name,patient_id,sex")
        drawn.row("sample_submission.csv", f"ISIC_{i},0", "image_name,target")


@case
def state_farm(drawn):
    for i, c, _, _ in images(30):
        drawn.image(f"imgs/train/c{c}/img_{i}.jpg", f"c{c}", group=f"p{i // 6}")
        drawn.row("driver_imgs_list.csv", f"p{i // 6},c{c},img_{i}.jpg", "subject,classname,img")
    drawn.stray("imgs/test/img_90.jpg", "imgs/test/img_91.jpg")


@case
def cassava(drawn):
    for i, c, kind, _ in images():
        drawn.image(f"train_images/10{i}.jpg", kind)
        drawn.row("train.csv", f"10{i}.jpg,{c}", "image_id,label")
    drawn.stray("test_images/77.jpg")
    drawn.lines["label_num_to_disease_map.json"] = [json.dumps(dict(enumerate(KINDS)))]


@case
def gtsrb(drawn):
    for i, c, _, split in images():
        path = f"Train/{c}/{c}_{i}.png" if split == "train" else f"Test/{i}.png"
        drawn.image(path, c, split=split)
        drawn.row(f"{split.title()}.csv", f"3{i},30,{c},{path}", "Width,Height,ClassId,Path")
    for c in range(3):
        drawn.stray(f"Meta/{c}.png")
        drawn.row("Meta.csv", f"Meta/{c}.png,{c},1", "Path,ClassId,ShapeId")


@case
def intel_scenes(drawn):
    for i, _, kind, split in images():
        drawn.image(f"seg_{split}/seg_{split}/{kind}/{i}.jpg", kind, split=split)
    drawn.stray("seg_pred/seg_pred/90.jpg", "seg_pred/seg_pred/91.jpg")


@case
def breast_ultrasound(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"{kind}/{kind} ({i}).png", kind)
        drawn.stray(f"{kind}/{kind} ({i})_mask.png")
    drawn.stray("ash/ash (0)_mask_1.png")


@case
def faces_with_and_without_masks(drawn):
    for i in range(12):
        for name in ("with_mask", "without_mask"):
            drawn.image(f"{name}/{i}.jpg", name)


@case
def masks_in_a_tree_of_their_own(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"images/{kind}/{i}.jpg", kind)
        drawn.stray(f"segmentations/{kind}/{i}.png")


@case
def plant_village(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"color/{kind}/leaf {i}.JPG", kind)
        drawn.stray(f"grayscale/{kind}/leaf {i}.JPG", f"segmented/{kind}/leaf {i}_final_masked.jpg")
    return ["--exclude=grayscale", "--exclude=*_masked.*"]


@case
def splits_below_the_classes(drawn):
    for i, _, kind, split in images():
        drawn.image(f"{kind}/{split}/{i}.jpg", kind, split=split)


@case
def classes_in_the_names_of_both_splits(drawn):
    for i, _, kind, split in images():
        drawn.image(f"{split}/{kind}-{i:03}.jpg", kind, split=split)


@case
def imagenette(drawn):
    for i, _, kind, split in images():
        drawn.image(f"all/{i}.jpg", kind, split=split.replace("test", "validation"))
        row = f"all/{i}.jpg,{kind},{KINDS[i % 2]},{split == 'test'}"
        drawn.row("noisy.csv", row, "path,noisy_labels_0,noisy_labels_50,is_valid")
    return ["--labels=noisy.csv"]


@case
def folds(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"{i}.jpg", kind, split="train" if i % 5 else "validation")
        drawn.row("folds.csv", f"{i}.jpg,{kind},{i % 5}", "file,label,kfold")
    return ["--labels=folds.csv"]


@case
def plant_pathology(drawn):
    for i, c, kind, _ in images():
        has = [[kind], [kind, "scab"], ["scab"]][c]
        drawn.image(f"train_images/{i}a.jpg", *has)
        drawn.row("train.csv", f"{i}a.jpg,{' '.join(has)}", "image,labels")
    return ["--labels=train.csv"]


@case
def tags_with_blank_rows(drawn):
    for i, c, kind, _ in images():
        has = [[], [kind], ["ash", kind]][c]
        drawn.image(f"{i}.jpg", *has)
        drawn.row("tags.csv", f"{i}.jpg,{';'.join(has)}", "file,tags")
    return ["--labels=tags.csv"]


@case
def a_column_of_ids_taken_for_the_labels(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"{i}.jpg", kind)
        drawn.row("meta.csv", f"{i}.jpg,T-{i},{kind}", "file,tag,species")
    return ["--labels=meta.csv"]


@case
def rvl_cdip(drawn):
    for i, c, _, split in images():
        drawn.image(f"images/images{'ab'[i % 2]}/x{i}/{i}.tif", c, split=split)
        drawn.row(f"labels/{split}.txt", f"images{'ab'[i % 2]}/x{i}/{i}.tif {c}")


@case
def label_files_whose_names_repeat_in_each_split(drawn):
    for i, c, kind, split in images():
        number = i - 6 * (split == "test")
        drawn.image(f"{split}/{number}.jpg", kind, split=split)
        drawn.row(f"{split}_labels.csv", f"{number}.jpg,{c + 1}", "file,category_id")
    drawn.lines["categories.csv"] = ["name;id", *(f"{KINDS[c]};{c + 1}" for c in (2, 0, 1))]


@case
def a_folder_to_each_patient(drawn):
    for i, c, kind, _ in images(36):
        drawn.image(f"{kind}/patient_{c}{i % 4}/{i}.jpg", kind, group=f"{c}{i % 4}")


@case
def unsorted_images_beside_the_classes(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"{kind}/{i}.jpg", kind)
    drawn.stray("test/1.jpg", "Unlabeled/1.jpg")


@case
def the_class_ends_the_name(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"all/img_{i:03}_{kind}.jpg", kind)


@case
def boxes_between_semicolons(drawn):
    for i, _, kind, _ in images():
        drawn.image(f"{i}.jpg", *{kind, "ash"}, split="test" if i > 12 else "train")
        row = f"{i}.jpg,{kind} 1 {i} 30 40;ash 2 3 9.5 9,{i > 12}"
        drawn.row("objects.csv", row, "file,objects,holdout")
    return ["--labels=objects.csv"]


@case
def an_input_to_each_split(drawn):
    for i, _, kind, split in images():
        drawn.image(f"{split}/{kind}/{i}.jpg", kind, split=split)
    return ["--input=train", "--input=test"]


@case
def food_101_in_json(drawn):
    listed = collections.defaultdict(lambda: collections.defaultdict(list))
    for i, _, kind, split in images():
        drawn.image(f"images/{kind}/{i}.jpg", kind, split=split)
        listed[split][kind].append(f"{kind}/{i}")
    drawn.lines |= {f"meta/{split}.json": [json.dumps(x)] for split, x in listed.items()}


@case
def one_json_file_of_splits(drawn):
    listed = {"classes": KINDS, "train": [], "test": []}
    for i, _, kind, split in images():
        drawn.image(f"p{i}.jpg", kind, split=split)
        drawn.row("truth.csv", f"p{i}.jpg,{kind}")
        listed[split].append(f"p{i}.jpg")
    drawn.lines["splits.json"] = [json.dumps(listed, indent=1)]


@case
def roboflow_coco(drawn):
    for name in ("train", "test"):
        coco = {"images": [], "annotations": []}
        coco["categories"] = [{"id": c, "name": f"{kind}\xa0"} for c, kind in enumerate(KINDS)]
        for i, c, kind, split in images():
            if split == name:
                drawn.image(f"{split}/p{i}.jpg", kind, split=split)
                coco["images"].append({"id": i, "file_name": f"p{i}.jpg"})
                coco["annotations"].append({"image_id": i, "category_id": c})
        drawn.lines[f"{name}/_annotations.coco.json"] = [json.dumps(coco, indent=1)]


@pytest.mark.parametrize("draw", CASES)
def test_it_is_read_at_once_or_by_the_command_offered(tmp_path, monkeypatch, draw):
    (tmp_path / "set").mkdir()
    monkeypatch.chdir(tmp_path / "set")
    drawn = Drawn()
    flags = draw(drawn) or []
    drawn.save()
    if not any(flag.startswith("--input") for flag in flags):
        flags.append("--input=.")
    outcomes, _ = follow(*flags, "--data_dir=../data")
    told = "\n".join(outcome.err for outcome in outcomes)
    assert outcomes[-1].code == 0, told
    stored = records("../data")
    assert {file: sorted(record.classes) for file, record in stored.items()} == drawn.labels, told
    assert {file: stored[file].split for file in drawn.splits} == drawn.splits, told
    sides = collections.defaultdict(set)
    for file, group in drawn.groups.items():
        sides[group].add(stored[file].split)
    assert all(len(splits) == 1 for splits in sides.values()), told
