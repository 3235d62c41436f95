"""Saves models with timm and transformers, and records what they answer. It needs both, and no part
of this project. `python tests/models/torch_reference.py` rewrites torch_reference.json, and with
the arguments `timm IMAGENET_SAMPLE_FOLDER` it rewrites timm_published.json.
"""

import csv
import json
import re
import sys
import tempfile
import zlib
from pathlib import Path

import numpy as np

STORED = Path(__file__).with_suffix(".json")
STORED_TIMM = STORED.with_name("timm_published.json")
_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_VIT |= {"image_size": 20}
_TIMM_VIT = {"embed_dim": 16, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 20}
_SIGLIP_VISION = {**_VIT, "intermediate_size": 64}
_SIGLIP_TEXT = {"hidden_size": 8, "intermediate_size": 32, "num_attention_heads": 2}
_SIGLIP_TEXT |= {"num_hidden_layers": 2, "vocab_size": 48, "max_position_embeddings": 40}
_SIGLIP = {"vision_config": _SIGLIP_VISION, "text_config": {**_SIGLIP_TEXT, "projection_size": 16}}
# The classes of the tiny zero-shot model. The last is too long for its text tower.
SIGLIP_NAMES = ("circle", "cross", "square", "triangle", "A Big  T-shirt!", "red " * 9 + "car")
_STAGES = [8, 16, 24, 32], [1, 2, 1, 1]
_CONVNEXT = dict(zip(("hidden_sizes", "depths"), _STAGES, strict=True))
# A class of transformers or a model of timm, its arguments, and the image sizes to try.
TINY = {
    "ViTForImageClassification": ({**_VIT, "intermediate_size": 64, "num_labels": 3}, (20, 34)),
    "ViTModel": ({**_VIT, "intermediate_size": 64}, (20,)),
    "SiglipModel": (_SIGLIP, (20, 28)),
    "SiglipVisionModel": (_SIGLIP_VISION, (12,)),
    "SiglipForImageClassification": ({**_SIGLIP, "num_labels": 3}, (20,)),
    "Dinov2Model": (_VIT, (20, 12)),
    "Dinov2WithRegistersForImageClassification": ({**_VIT, "num_labels": 3}, (12, 28)),
    "ConvNextForImageClassification": ({**_CONVNEXT, "num_labels": 3}, (32, 70)),
    "ResNetForImageClassification": (
        {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]},
        (33,),
    ),
    "vit_tiny_patch16_224": ({**_TIMM_VIT, "num_classes": 3, "global_pool": "avg"}, (20, 28)),
    "vit_small_patch14_reg4_dinov2": ({**_TIMM_VIT, "num_classes": 0}, (20, 8)),
    "convnext_tiny": (dict(zip(("dims", "depths"), _STAGES, strict=True), num_classes=3), (45,)),
    "mobilenetv3_small_050": ({"num_classes": 3}, (32,)),
}
FULL = {
    "ViTForImageClassification": ({"patch_size": 32, "num_labels": 10}, (224, 160)),
    "Dinov2WithRegistersModel": (
        {"hidden_size": 384, "num_attention_heads": 6, "patch_size": 14, "image_size": 518},
        (224, 154),
    ),
    "ConvNextForImageClassification": ({"num_labels": 10}, (224, 100)),
    "vit_tiny_patch16_224": ({}, (224, 160)),
    "vit_small_patch32_384": ({}, (384, 224)),
    "vit_small_patch14_dinov2": ({}, (518, 154)),
    "convnext_tiny": ({}, (224, 100)),
}
# The size is even at some strides of 2 and odd at others, so that the padding matters.
MOBILE = {
    name: ({"num_classes": 10}, (72,))
    for name in (
        "mobilenetv3_small_075",
        "mobilenetv3_large_075",
        "mobilenetv3_large_100",
        "tf_mobilenetv3_small_100",
        "efficientnet_b2",
        "efficientnet_lite0",
        "efficientnetv2_rw_t",
        "tf_efficientnet_b0",
        "tf_efficientnet_lite0",
        "tf_efficientnetv2_b0",
    )
}
PUBLISHED_TIMM = ("timm/mobilenetv3_small_100.lamb_in1k", "timm/efficientnet_b0.ra_in1k")
PUBLISHED = {
    "facebook/dinov2-small": (224, 154),
    "google/vit-base-patch16-224": (224, 160),
    "microsoft/resnet-50": (224, 160),
}


def filled(name, shape, block_gain=1.6):
    """The rule for a tensor's values. They keep every layer's part in the answer large.

    Without `block_gain`, the image would fade out in the blocks of EfficientNet and MobileNetV3.
    """
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape)
    if len(shape) > 1 and name.endswith("weight"):
        values *= (3 / np.prod(shape[1:])) ** 0.5
        if re.fullmatch(r"blocks\.\d+\.\d+\.conv\w*\.weight", name):
            values *= block_gain
    elif len(shape) == 1:
        values = values / 4 + (0 if name.endswith(("bias", "mean")) else 1)
    return np.asarray(values, np.float32)


def image(size):
    h, w, c = np.indices((size, size, 3))
    return np.sin(0.05 * h * (c + 1) + 0.3 * w + 0.01 * h * w).astype(np.float32)


def _answer(model, size):
    """The logits, or else the features that a classifier would read."""
    import torch

    pixels = torch.tensor(image(size).transpose(2, 0, 1)[None].copy())
    if hasattr(model, "pretrained_cfg"):
        return model.eval()(pixels)[0].tolist()
    is_siglip = model.config.model_type.startswith("siglip")
    options = {}
    if is_siglip or model.config.model_type == "vit":
        options = {"interpolate_pos_encoding": True}
    if hasattr(model, "text_model"):
        model = model.vision_model
    output = model.eval()(pixels, **options)
    if "logits" in output:
        return output.logits[0].tolist()
    if is_siglip:
        return torch.nn.functional.normalize(output.pooler_output)[0].tolist()
    return output.last_hidden_state[0, 0].tolist()


def write_tokenizer(folder):
    """Writes a tiny SentencePiece model, with SigLIP's special tokens. A token is a character."""
    import sentencepiece

    with open(folder / "spiece.model", "wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the quick brown fox jumps over a lazy dog <>"]),
            model_writer=file,
            model_type="char",
            **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
            minloglevel=2,
        )


def zero_shot_logits(folder, names, pixels):
    """SigLIP's logits for normalised images, with the prompt of its documentation."""
    import torch
    import transformers

    texts = [f"This is a photo of {name}." for name in names]
    model = transformers.SiglipModel.from_pretrained(folder).eval()
    tokens = transformers.SiglipTokenizer.from_pretrained(folder)(
        texts,
        padding="max_length",
        truncation=True,
        max_length=model.config.text_config.max_position_embeddings,
        return_tensors="pt",
    )
    pixels = torch.tensor(pixels.transpose(0, 3, 1, 2).copy())
    with torch.no_grad():
        return model(tokens.input_ids, pixels).logits_per_image.tolist()


def _saved(name, arguments, folder):
    """Has the library save the model, fills its file by the rule, and has the library load that."""
    import safetensors.numpy
    import timm

    if name.islower():
        arguments = {**arguments, **({"dynamic_img_size": True} if "vit" in name else {})}
        model = timm.create_model(name, **arguments)
        timm.models._hub.save_for_hf(model, folder, model_args=arguments, safe_serialization=True)
    else:
        import transformers

        kind = getattr(transformers, name)
        kind(kind.config_class(**arguments)).save_pretrained(folder)
    path = folder / "model.safetensors"
    state = safetensors.numpy.load_file(path)
    block_gain = 1.2 if "efficientnetv2" in name else 1.6  # Fused blocks fade less.
    state = {key: filled(key, x.shape, block_gain).astype(x.dtype) for key, x in state.items()}
    safetensors.numpy.save_file(state, path, {"format": "pt"})
    model = timm.create_model(f"local-dir:{folder}", True) if name.islower() else None
    return model or kind.from_pretrained(folder), {key: x.shape for key, x in state.items()}


def record(cases, root):
    records = {}
    for name, (arguments, sizes) in cases.items():
        model, shapes = _saved(name, arguments, Path(root, name))
        records[name] = {
            "config": json.loads(Path(root, name, "config.json").read_text()),
            "shapes": shapes,
            "answers": {size: _answer(model, size) for size in sizes},
        }
        if name == "SiglipModel":
            write_tokenizer(Path(root, name))
            logits = zero_shot_logits(Path(root, name), SIGLIP_NAMES, image(20)[None])
            records[name]["zero_shot"] = logits[0]
    return records


def record_published(photos):
    """For each model, its answers to `image`, and what its own pipeline makes of each photo."""
    import transformers
    from PIL import Image

    records = {}
    for name, sizes in PUBLISHED.items():
        task = "image-feature-extraction" if "dinov2" in name else "image-classification"
        pipeline = transformers.pipeline(task, name)
        outputs = [pipeline(Image.open(photo)) for photo in photos]
        records[name] = {
            "answers": {size: _answer(pipeline.model, size) for size in sizes},
            "photos": [each[0][0] if "dinov2" in name else each for each in outputs],
        }
    return records


def record_published_timm(name, folder):
    """The model's answer to `image`, and how many of the folder's photos it classifies rightly."""
    import timm
    import torch
    from PIL import Image

    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    num_right = 0
    with open(folder / "labels.csv", newline="") as file, torch.no_grad():
        for row in csv.DictReader(file):
            pixels = transform(Image.open(folder / row["file"]).convert("RGB"))
            num_right += model(pixels[None]).argmax().item() == int(row["label"])
    return {"num_right": num_right, "logits": [round(x, 5) for x in _answer(model, 224)]}


def answers_to_photos(folders, photos):
    """For each export, the probabilities by class name, from each library that should load it.

    `files` is from the library's own preprocessing, and `pixels` from the export's `pixels.npy`.
    `pixel_error` is the mean difference between those two inputs.
    """
    import timm
    import torch
    import transformers
    from PIL import Image

    torch.set_grad_enabled(False)
    records = {}
    for folder in folders:
        config = json.loads(Path(folder, "config.json").read_text())
        is_multi_label = config["problem_type"] == "multi_label_classification"
        activation = torch.sigmoid if is_multi_label else torch.nn.Softmax(-1)
        pixels = torch.tensor(np.load(Path(folder, "pixels.npy")).transpose(0, 3, 1, 2))
        model, info = transformers.AutoModelForImageClassification.from_pretrained(
            folder, output_loading_info=True
        )
        assert not any(info.values()), info
        names = list(model.config.id2label.values())
        pipeline = transformers.pipeline("image-classification", folder, top_k=len(names))
        scores = [{each["label"]: each["score"] for each in pipeline(photo)} for photo in photos]
        opened = [Image.open(photo).convert("RGB") for photo in photos]
        images = pipeline.image_processor(opened, return_tensors="pt")["pixel_values"]
        records[folder] = {
            "transformers": {
                "pixel_error": (images - pixels).abs().mean().item(),
                "class_names": names,
                "files": [[by_name[name] for name in names] for by_name in scores],
                "pixels": activation(model(pixels).logits).tolist(),
            }
        }
        if "architecture" in config:
            model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
            images = torch.stack([transform(photo) for photo in opened])
            records[folder]["timm"] = {
                "pixel_error": (images - pixels).abs().mean().item(),
                "class_names": model.pretrained_cfg["label_names"],
                "files": activation(model(images)).tolist(),
                "pixels": activation(model(pixels)).tolist(),
            }
            # This works only if the config names the classifier and the first convolution.
            timm.create_model(f"local-dir:{folder}", pretrained=True, num_classes=17, in_chans=1)
    return records


def _store(path, records):
    lines = [f'"{name}": {json.dumps(one)}' for name, one in records.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["full", folder]:
            print(json.dumps(record(FULL, folder)))
        case ["mobile", folder]:
            print(json.dumps(record(MOBILE, folder)))
        case ["timm", folder]:
            _store(
                STORED_TIMM,
                {name: record_published_timm(name, Path(folder)) for name in PUBLISHED_TIMM},
            )
        case ["zero-shot", model, pixels_file, *names]:
            print(json.dumps(zero_shot_logits(model, names, np.load(pixels_file))))
        case ["published", *photos]:
            print(json.dumps(record_published(photos)))
        case ["exports", folders, *photos]:
            print(json.dumps(answers_to_photos(json.loads(folders), photos)))
        case _:
            with tempfile.TemporaryDirectory() as scratch:
                _store(STORED, record(TINY, scratch))
