"""Reads a SigLIP that transformers saved: its image tower, and its text tower if it has one.

It also saves an image tower with `pooling=mean`, which is transformers' SigLIP classifier.
"""

from __future__ import annotations

import functools
import logging
import re
import string
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hparams import Config, architectures
from hparams.errors import UserError
from hparams.model_config import ModelConfig
from hparams.overrides import Overrides
from models import registry, siglip, vit
from models.weights import torch_weights, transformers_weights
from models.weights.assignment import assign
from models.weights.torch_weights import ModelInfo, StateDict
from tpu_utils import hub, progress, storage

_log = logging.getLogger(__name__)

MODEL_TYPES = ("siglip", "siglip_vision_model")
PROMPT = "This is a photo of {}."  # That of SigLIP's documentation, and of transformers' pipeline.

_CLASSIFIER_CLASS = "SiglipForImageClassification"
_NAMES_PER_BATCH = 8
# The defaults of transformers' config classes for both towers.
_TOWER_DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "layer_norm_eps": 1e-6,
    "image_size": 224,
    "patch_size": 16,
}
_TEXT_KEYS = ("text_model.", "logit_scale", "logit_bias")
_TOKEN_EMBEDDINGS = "text_model.embeddings.token_embedding.weight"
_POSITION_EMBEDDINGS = "text_model.embeddings.position_embedding.weight"
# The names within a tower, and ours.
_NAMES = (
    ("embeddings.patch_embedding.", "patch_embed_proj."),
    ("embeddings.position_embedding.weight", "tokens.pos_embed"),
    ("encoder.layers.*.layer_norm*.", "blocks_*_norm*."),
    ("encoder.layers.*.self_attn.out_proj.", "blocks_*_attn.proj_"),
    ("encoder.layers.*.self_attn.in_proj_", "blocks_*_attn.qkv_"),
    ("encoder.layers.*.mlp.", "blocks_*_mlp_"),
    ("post_layernorm.", "norm."),
    ("final_layer_norm.", "norm."),
    ("head.probe", "pool_attn.query_token"),
    ("head.attention.out_proj.", "pool_attn.proj_"),
    ("head.attention.in_proj_", "pool_attn.qkv_"),
    ("head.layernorm.", "pool_norm."),
    ("head.mlp.", "pool_mlp_"),
)


def with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    """Returns config.json with a complete config for each tower."""
    vision = config.get("vision_config") if config["model_type"] == "siglip" else config
    vision = torch_weights.fill_defaults(vision or {}, _TOWER_DEFAULTS)
    text = torch_weights.fill_defaults(config.get("text_config") or {}, _TOWER_DEFAULTS)
    return {
        **config,
        "model_type": "siglip",
        "image_size": vision["image_size"],
        "vision_config": vision,
        "text_config": text,
    }


def model_info(config: dict[str, Any], folder: str) -> ModelInfo:
    return transformers_weights.describe(config, folder, architecture_overrides(config))


def architecture_overrides(config: dict[str, Any]) -> Overrides:
    """Returns the model.* keys of the image tower, or raises an error if it is not supported."""
    vision = config["vision_config"]
    if _CLASSIFIER_CLASS in (config.get("architectures") or []):
        # It does not use the attention pooling, so it need not have it.
        return {**_tower_overrides(vision | {"vision_use_head": True}), "model.pooling": "mean"}
    return _tower_overrides(vision)


def _tower_overrides(tower: dict[str, Any]) -> Overrides:
    fixed_settings = {
        "intermediate_size": vit.MLP_RATIO * tower["hidden_size"],
        "hidden_act": "gelu_pytorch_tanh",
        "num_channels": 3,
        "vision_use_head": True,
    }
    unsupported = {
        name: tower[name]
        for name, value in fixed_settings.items()
        if tower.get(name, value) != value
    }
    torch_weights.check_unmodified("siglip", unsupported)
    model_names = list(architectures.FAMILIES["siglip"].models)
    return transformers_weights.transformer_overrides(tower, model_names)


def from_state_dict(state_dict: StateDict, model: ModelConfig) -> dict[str, np.ndarray]:
    """Returns the weights of the image tower, and of a classifier if there is one."""
    tower = {}
    for key, value in state_dict.items():
        key = key.removeprefix("vision_model.")
        is_unused_head = key.startswith("head.") and model.pooling == "mean"
        if not (key.startswith(_TEXT_KEYS) or is_unused_head):
            tower[key] = value
    return _to_keras(tower)


def _to_keras(tower: StateDict) -> dict[str, np.ndarray]:
    fused = {}
    for key, value in tower.items():
        if ".q_proj." in key:  # We keep the query, key and value projections in one matrix.
            names = [key.replace("q_proj", f"{role}_proj") for role in "qkv"]
            projections = [tower[name] for name in names if name in tower]
            fused[key.replace("q_proj.", "in_proj_")] = np.concatenate(projections)
        elif key == "head.probe":
            fused[key] = value[0]  # Drops the batch axis.
        elif not re.search(r"\.[kv]_proj\.|position_ids", key):
            fused[key] = value
    return torch_weights.to_keras(torch_weights.rename(fused, _NAMES))


def to_state_dict(weights: dict[str, np.ndarray], model: ModelConfig) -> StateDict:
    """The inverse of `from_state_dict`, for `pooling=mean`."""
    state_dict = {}
    for key, value in torch_weights.rename_back(torch_weights.from_keras(weights), _NAMES).items():
        if not key.startswith("classifier."):
            key = f"vision_model.{key}"
        if ".in_proj_" in key:
            for role, projection in zip("qkv", np.split(value, 3), strict=True):
                state_dict[key.replace("in_proj_", f"{role}_proj.")] = projection
        else:
            state_dict[key] = value
    return state_dict


def architecture_configs(config: Config) -> list[dict[str, Any]]:
    vision = {**transformers_weights.transformer_settings(config), "vision_use_head": False}
    return [{"model_type": "siglip", "architectures": [_CLASSIFIER_CLASS], "vision_config": vision}]


config_files = transformers_weights.config_files


def text_tower(config: dict[str, Any], folder: str, state_dict: StateDict) -> TextTower | None:
    """Returns None if the model was saved without its text tower or without its tokenizer."""
    tokenizer_path = storage.join(folder, hub.TOKENIZER)
    if _TOKEN_EMBEDDINGS not in state_dict or not storage.exists(tokenizer_path):
        return None
    of_text = {key: value for key, value in state_dict.items() if key.startswith(_TEXT_KEYS)}
    model = torch_weights.model_config(_tower_overrides(config["text_config"]))
    return TextTower(model, of_text, tokenizer_path)


class TextTower:
    """Makes a classifier for the image tower from the names of the classes."""

    def __init__(self, model: ModelConfig, state_dict: StateDict, tokenizer_path: str) -> None:
        self._config = model
        self._state_dict = state_dict
        self._tokenizer_path = tokenizer_path
        self._embeddings: dict[str, np.ndarray] = {}  # By name, so that each is computed once.

    def classifier(self, names: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """Returns the kernel, [features, classes], and the bias that give SigLIP's logits."""
        self._embed([name for name in dict.fromkeys(names) if name not in self._embeddings])
        embeddings = np.stack([self._embeddings[name] for name in names], axis=1)
        scale = np.exp(self._state_dict["logit_scale"].astype(np.float32))
        bias = np.full(len(names), self._state_dict["logit_bias"].astype(np.float32))
        return scale * embeddings, bias

    def token_ids(self, name: str) -> tuple[int, ...]:
        """Tokenizes a class's prompt as transformers' SiglipTokenizer does, with its padding."""
        # The tokenizer drops punctuation, which would make one word of `golden_retriever`.
        text = PROMPT.format(re.sub("[_/]", " ", name)).lower()
        words = text.translate(str.maketrans("", "", string.punctuation)).split()
        ids = self._tokenizer.encode(" ".join(words))[: self._num_tokens - 1]
        return (*ids, *[self._tokenizer.eos_id()] * (self._num_tokens - len(ids)))

    def content(self) -> list[bytes]:
        """Returns all that the classifier depends on, apart from the names, for a hash."""
        arrays = [self._state_dict[key].tobytes() for key in sorted(self._state_dict)]
        return [PROMPT.encode(), storage.read_bytes(self._tokenizer_path), *arrays]

    def _embed(self, names: Sequence[str]) -> None:
        if names:
            _log.info("Embedding %s class name(s) with the text tower.", f"{len(names):,}")
        token_embeddings = self._state_dict[_TOKEN_EMBEDDINGS]
        positions = self._state_dict[_POSITION_EMBEDDINGS].astype(np.float32)
        starts = range(0, len(names), _NAMES_PER_BATCH)
        for start in progress.bar("Class names", None, "batch", iterable=starts, delay=10):
            batch = names[start : start + _NAMES_PER_BATCH]
            ids = np.array([self.token_ids(name) for name in batch])
            with tf.device("/CPU:0"):  # A GPU may multiply in TF32.
                embeddings = self._model(token_embeddings[ids].astype(np.float32) + positions)
            self._embeddings.update(zip(batch, embeddings.numpy(), strict=True))

    @property
    def _num_tokens(self) -> int:
        return len(self._state_dict[_POSITION_EMBEDDINGS])

    @functools.cached_property
    def _tokenizer(self) -> Any:
        import sentencepiece

        tokenizer = sentencepiece.SentencePieceProcessor()
        try:
            tokenizer.LoadFromSerializedProto(storage.read_bytes(self._tokenizer_path))
        except RuntimeError as error:
            raise self._bad_tokenizer() from error
        if not 0 < tokenizer.vocab_size() <= len(self._state_dict[_TOKEN_EMBEDDINGS]):
            raise self._bad_tokenizer()
        return tokenizer

    def _bad_tokenizer(self) -> UserError:
        return UserError(
            f"{self._tokenizer_path} is damaged, or is another model's tokenizer. Download it "
            f"again from the same place as {hub.WEIGHTS}.",
            code="damaged_tokenizer",
        )

    @functools.cached_property
    def _model(self) -> keras.Model:
        tower = {}
        for key, value in self._state_dict.items():
            if key.startswith("text_model.") and not key.startswith("text_model.embeddings."):
                tower[key.removeprefix("text_model.")] = value
        weights = _to_keras(tower)
        model = siglip.text_tower(self._config, self._num_tokens, len(weights.get("head/bias", ())))
        assign(registry.variables(model), weights)
        return model
