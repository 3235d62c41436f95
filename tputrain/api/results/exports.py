"""What exporting gives."""

from tputrain.api.results.base import Result
from tputrain.api.results.runs import FittedOn


class Fitted(FittedOn):
    """What was fitted. Each figure is of images that took no part in its fit."""

    temperature: float | None = None
    ece_before: float | None = None
    ece_cross_validated: float | None = None
    thresholds: list[float] | None = None
    macro_f1_before: float | None = None
    macro_f1_cross_validated: float | None = None
    unknown_rate: float | None = None
    max_distance: float | None = None
    unknown_rate_cross_validated: float | None = None


class Variant(Result):
    """A model's file before quantising, or after."""

    num_bytes: int
    latency_ms: float  # For one image that is already decoded and resized.
    acc_top1: float | None = None
    global_ap: float | None = None
    mean_ap: float | None = None


class Quantization(Result):
    type: str
    float32: Variant
    quantized: Variant
    split: str | None = None
    num_examples: int | None = None
    agreement: float | None = None  # The share of images that get the same class from both.
    cosine_similarity: float | None = None  # Of a backbone's embeddings, on average.


class Exported(Result):
    export_path: str
    export_format: str
    step: int | None = None
    weights: str | None = None
    init_from: str | None = None
    embedding_size: int | None = None  # Of a backbone, whose export gives no classes.
    fitted: Fitted | None = None
    quantization: Quantization | None = None
    tta: bool | None = None  # True with test-time augmentation.
