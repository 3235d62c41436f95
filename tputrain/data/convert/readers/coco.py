"""COCO's JSON, which iNaturalist, camera-trap sets and many labelling tools write too."""

from __future__ import annotations

import collections
from typing import Any

from hparams.errors import UserError
from tputrain.api.base import as_list
from tputrain.data.convert.labels import sheet
from tputrain.data.convert.labels.sheet import Sheet
from tputrain.data.convert.readers.sources import LabelFile

_CATEGORY = "category"  # The column of names. `category.KEY` is that of the categories' other keys.

Entry = dict[str, Any]


def from_json(source: LabelFile, content: Any) -> Sheet | None:
    """An image's labels are the categories of its annotations."""
    match content:
        case {"images": [{"id": _}, *_]} if content.keys() & {"annotations", "categories"}:
            pass
        case _:
            return None
    path, annotations = source.path, content.get("annotations")
    if not annotations or not isinstance(annotations, list) or not content.get("categories"):
        raise UserError(
            f"{path} is COCO's JSON without annotations or categories, as for a test set or "
            "captions. Give the file that has the labels.",
            code="no_labels",
        )
    images, categories = _by_id(content, "images", path), _by_id(content, "categories", path)
    found = collections.defaultdict(list)
    for number, annotation in enumerate(annotations, 1):
        for key, known in (("image_id", images), ("category_id", categories)):
            value = annotation.get(key) if isinstance(annotation, dict) else None
            if _key(value) not in known:
                fault = f"no {key}" if value is None else f"the unknown {key} {value!r}"
                raise UserError(
                    f"{path}: annotation {number} has {fault}. Correct it.", code="bad_annotation"
                )
        found[_key(annotation["image_id"])].append(_key(annotation["category_id"]))

    # Where objects are marked, an image without any shows none. Else nobody has labelled it.
    has_objects = any(x.get("bbox") or "segmentation" in x for x in annotations)
    chosen = as_list(source.request.label_column) or [_CATEGORY]
    ids, names = _classes(categories, {key for keys in found.values() for key in keys})
    fields = {x: x.partition(".")[2] for x in chosen if x.startswith(f"{_CATEGORY}.")}

    def record(key: str, image: Entry) -> Entry:
        own, is_labelled = dict.fromkeys(found.get(key, ())), has_objects or key in found
        labels: Entry = {_CATEGORY: [ids[x] for x in own]}
        labels |= {title: [categories[x].get(name) for x in own] for title, name in fields.items()}
        file = {"file_name": image.get("file_name") or image.get("coco_url")}
        return image | file | (labels if is_labelled else dict.fromkeys(labels))

    return sheet.of_records(
        path,
        (record(key, image) for key, image in images.items()),
        "image",
        label_headers=[_CATEGORY],
        class_names={_CATEGORY: names},
        notes=["Labels: the kinds of object in each image, without boxes"] if has_objects else [],
    )


def _key(value: Any) -> str:
    """Some files write an id as 7 in one place, and as "7" or 7.0 in another."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _by_id(content: Entry, name: str, path: str) -> dict[str, Entry]:
    found: dict[str, Entry] = {}
    for number, entry in enumerate(content[name] if isinstance(content[name], list) else [0], 1):
        if not isinstance(entry, dict) or entry.get("id") is None:
            raise UserError(
                f"{path}: entry {number} of its {name} has no id. Correct it.",
                code="bad_annotation",
            )
        if found.setdefault(_key(entry["id"]), entry) != entry:
            raise UserError(
                f"{path}: two of its {name} have the id {entry['id']}. Correct it.",
                code="bad_annotation",
            )
    return found


def _classes(categories: dict[str, Entry], used: set[str]) -> tuple[dict[str, int], list[str]]:
    """Each category's class id, and the names. COCO's own ids have gaps."""
    names = {key: str(categories[key].get("name") or key) for key in categories}
    taken = {names[key] for key in used}
    # Roboflow adds a category above the others, which may have the name of one of them.
    keys = [key for key in categories if key in used or names[key] not in taken]
    keys.sort(key=lambda key: (len(key), key))
    return {key: at for at, key in enumerate(keys)}, [names[key] for key in keys]
