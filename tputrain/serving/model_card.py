"""The README.md of a safetensors export, in the form of the Hugging Face Hub's model cards."""

from __future__ import annotations

import json
import re
import textwrap
from typing import Any

import yaml

from hparams import Config, catalog, overrides
from hparams.keys import Affects
from models.weights import saving
from tpu_utils import hub, storage
from tputrain.serving.serving_model import ServingModel
from training import losses
from training.evaluation import leakage
from training.evaluation.summary import summary
from training.run.folder import Run, run_at

_FOLDER_IN_HUB_CACHE = re.compile(r"/models--(?P<owner>\w[\w.-]*?)--(?P<name>\w[\w.-]*)/snapshots/")
_TIMM_EXAMPLE = """\
import timm
from PIL import Image

model = timm.create_model("local-dir:FOLDER", pretrained=True).eval()
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
logits = model(transform(Image.open("photo.jpg").convert("RGB"))[None])[0]
print(dict(zip(model.pretrained_cfg["label_names"], logits.{activation}.tolist())))"""
_TRANSFORMERS_EXAMPLE = """\
from transformers import pipeline

print(pipeline("image-classification", "FOLDER")("photo.jpg"))"""


def write(folder: str, served: ServingModel, run: Run | None, step: int | None) -> None:
    """Writes the card. `run` and `step` are None for an export of published weights."""
    config = served.config
    temperature = served.postprocessing.temperature
    library = saving.library_for(config)
    base_weights = _base_weights(config)
    licence = _licence(base_weights)
    metadata = {"library_name": library, "pipeline_tag": "image-classification"}
    if base_weights and hub.is_hub(base_weights):
        metadata["base_model"] = hub.parse(base_weights).repo

    example = _TRANSFORMERS_EXAMPLE
    if library == "timm":
        activation = "sigmoid()" if losses.uses_sigmoid(config) else "softmax(-1)"
        example = _TIMM_EXAMPLE.format(activation=activation)
    paragraphs = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {config.model.model_name} image classifier",
        f"Exported by tputrain, for {library}. It takes RGB images, and resizes them to "
        f"{config.eval_shape.width} pixels. Its classes are, in order:",
        _verbatim(json.dumps(config.data.class_names, ensure_ascii=False)),
        "## Use",
        f"```python\n{example}\n```",
        "## Scores",
    ]

    scores = _scores(config, run, step) if run and step is not None else None
    if scores is None:
        paragraphs.append("It was not scored with these settings. `tputrain eval` scores it.")
    else:
        paragraphs.append(_verbatim(summary(scores)))
    if temperature and temperature != 1:
        paragraphs.append(
            "The classifier was then calibrated: its weights are divided by a temperature of "
            f"{temperature:.3g}."
        )

    paragraphs.append("## Base weights")
    if base_weights is None:
        paragraphs.append("None. It was trained from random weights.")
    else:
        name = base_weights if hub.is_hub(base_weights) else hub.base_name(base_weights)
        paragraphs.append(_verbatim(name))
        if licence:
            paragraphs.append(f"Their licence is {licence}, as their publisher gives it.")
        else:
            paragraphs.append(
                "tputrain does not know their licence. Check it before you share this."
            )
    text = "\n\n".join(paragraphs) + "\n"
    storage.write_bytes(storage.join(folder, "README.md"), text.encode())


def _verbatim(users_text: str) -> str:
    """Makes a code block, in which Markdown and HTML have no effect."""
    return textwrap.indent(users_text, "    ")


def _base_weights(config: Config) -> str | None:
    """Returns the weights that the model started from, through any runs that started from runs."""
    location = config.train.ft_init_ckpt
    visited = set()
    while location and location not in visited:
        visited.add(location)
        run_and_checkpoint = run_at(location)
        if run_and_checkpoint is None:
            break
        earlier_run, _ = run_and_checkpoint
        location = earlier_run.read().config.train.ft_init_ckpt
    in_cache = _FOLDER_IN_HUB_CACHE.search(location or "")
    return f"{hub.PREFIX}{in_cache['owner']}/{in_cache['name']}" if in_cache else location


def _licence(location: str | None) -> str | None:
    for weights in catalog.WEIGHTS:
        if location and weights.location == location.partition("@")[0].rstrip("/"):
            return weights.licence
    return None


def _scores(config: Config, run: Run, step: int) -> dict[str, Any] | None:
    """Returns the run's scores of this step, if they are for the weights and settings exported."""
    trained = run.read().config
    keys = [*overrides.keys_affecting(Affects.EXPORT), "eval.tta"]
    if any(overrides.get(config, key) != overrides.get(trained, key) for key in keys):
        return None
    rows = run.read_metrics()["evaluations"]
    if not rows:
        return None
    # Earlier rows may be from before the run's data or settings changed. The archive's are newer.
    for scores in (run.archive.best(), *rows):
        if not scores or scores["step"] != step or scores["basis"] != rows[-1]["basis"]:
            continue
        if scores["weights"] == config.scored_weights:
            chose_model = leakage.best_if_selected(run, step) is not None
            # Only the newest row keeps its scores for each class.
            return {"per_class": [], **scores, "chose_model": chose_model}
    return None
