"""The timm architectures that tputrain can build, and the config keys that build each."""

from __future__ import annotations

from hparams import architectures
from hparams.overrides import Overrides

# timm's own EfficientNets and MobileNetV3s have PyTorch's defaults. Those whose names start with
# tf_ were trained in TensorFlow, and have its defaults.
_PYTORCH_LAYERS = {"model.padding": "symmetric", "model.bn_epsilon": 1e-5}
_TENSORFLOW_LAYERS = {"model.padding": "same", "model.bn_epsilon": 1e-3}
_MOBILENET_V3_WIDTHS = {"small": (0.5, 0.75, 1.0), "large": (0.75, 1.0)}
_VIT_PATCH_SIZES = {"tiny": (16,), "small": (16, 32), "base": (16, 32), "large": (16, 32)}


def supported() -> dict[str, Overrides]:
    """Returns the model.* keys for each architecture, by timm's name for it."""
    models: dict[str, Overrides] = {}
    for family in ("resnet", "densenet", "convnext"):
        for name in architectures.FAMILIES[family].models:
            models[name] = {"model.model_name": name}
    models |= _efficientnets() | _mobilenets() | _transformers()
    return {name.replace("-", "_"): overrides for name, overrides in models.items()}


def _efficientnets() -> dict[str, Overrides]:
    models: dict[str, Overrides] = {}
    for name in architectures.FAMILIES["efficientnet"].models:
        overrides: Overrides = {"model.model_name": name}
        if name.startswith("efficientnet-"):  # V1 was published with the guard, and V2 without.
            overrides = {**overrides, "model.rounding_guard": True}
        models[f"tf-{name}"] = overrides
        if not name.startswith("efficientnetv2-b"):  # timm has only the tf_ version of these.
            models[name] = {**overrides, **_PYTORCH_LAYERS}

    models["efficientnetv2-rw-t"] = {
        **models["efficientnetv2-s"],
        "model.width_coefficient": 0.8,
        "model.depth_coefficient": 0.9,
        "model.rounding_guard": True,
    }
    # Lite0 is B0 with ReLU6, and without squeeze-and-excitation.
    b0_stages = architectures.defaults("efficientnet-b0")["model.blocks_args"]
    lite = {
        "model.blocks_args": tuple(stage.removesuffix("_se0.25") for stage in b0_stages),
        "model.act_fn": "relu6",
    }
    models["efficientnet-lite0"] = {**models["efficientnet-b0"], **lite}
    models["tf-efficientnet-lite0"] = {**models["tf-efficientnet-b0"], **lite}
    return models


def _mobilenets() -> dict[str, Overrides]:
    models: dict[str, Overrides] = {}
    for size, widths in _MOBILENET_V3_WIDTHS.items():
        for width in widths:
            name = f"mobilenetv3-{size}-{round(100 * width):03}"
            overrides = {
                "model.model_name": f"mobilenetv3-{size}",
                "model.width_coefficient": width,
            }
            models[name] = overrides
            if width > 0.5:  # timm has no tf_ version of the narrowest.
                models[f"tf-{name}"] = {**overrides, **_TENSORFLOW_LAYERS}
    return models


def _transformers() -> dict[str, Overrides]:
    names = {}
    for size, patch_sizes in _VIT_PATCH_SIZES.items():
        for patch_size in patch_sizes:
            name = f"vit-{size}-patch{patch_size}"
            names[f"{name}-224"] = name
            names[f"{name}-384"] = name
    names["vit-large-patch14-224"] = "vit-large-patch14"
    for size in architectures.DINOV2_SIZES:
        names[f"vit-{size}-patch14-dinov2"] = f"dinov2-{size}"
        names[f"vit-{size}-patch14-reg4-dinov2"] = f"dinov2-{size}-reg"
    return {timm_name: {"model.model_name": name} for timm_name, name in names.items()}
