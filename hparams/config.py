"""Every setting of a run, frozen and typed. docs/configuration.md is generated from them."""

from __future__ import annotations

from dataclasses import dataclass

from hparams.keys import (
    ARCHITECTURE,
    CLASSES,
    EVALUATION,
    FRACTION,
    LEARNING,
    NOT_NEGATIVE,
    NOTHING,
    OPTIMIZER,
    POSITIVE,
    PREPROCESSING,
    PROBE,
    SIZE,
    TRAINING,
    Affects,
    key,
)
from hparams.model_config import ModelConfig

BASE_BATCH_SIZE = 256  # The batch that `train.lr_base` is given for.
PROBE_STEP = 1  # A probe takes the place of a run's first update.
MAX_BATCH_PIXELS = 2**31 // 3  # Of one core. The images travel as one tensor.
MAX_KEPT_SCORES = 2**25  # Images times classes, for exact average precisions: 128 MiB.


@dataclass(frozen=True)
class TrainConfig:
    epochs: float = key(350.0, "Length of the schedule.", affects=TRAINING, within=POSITIVE)
    min_steps: int = key(
        0, "Lengthens the schedule to at least this.", affects=TRAINING, within=NOT_NEGATIVE
    )
    max_steps: int | None = key(
        None, "Stop early; the schedule is unchanged.", affects=NOTHING, within=POSITIVE
    )
    batch_size: int = key(
        4096, "Global batch size, over all cores.", affects=OPTIMIZER | PROBE, within=POSITIVE
    )
    grad_accum_steps: int = key(1, "Micro-batches per update.", affects=TRAINING, within=POSITIVE)
    isize: float | None = key(
        None, "Image size; 16 or less is a ratio to `eval.isize`.", affects=TRAINING, within=SIZE
    )
    split: str | None = key(None, "The split to train on; unset means `train`.", affects=LEARNING)
    seed: int = key(
        0,
        "Fixes weights, order, augmentation and dropout.",
        affects=LEARNING,
        within="[0, 2147483647]",
    )
    optimizer: str = key(
        "rmsprop",
        "The update rule.",
        affects=OPTIMIZER,
        choices=("rmsprop", "momentum", "nesterov", "sgd", "adam", "adamw", "lars", "muon"),
    )
    lr_base: float = key(
        0.016, "Peak learning rate for a batch of 256.", affects=TRAINING, within=NOT_NEGATIVE
    )
    lr_min: float = key(
        0.0, "Least learning rate, for a batch of 256.", affects=TRAINING, within=NOT_NEGATIVE
    )
    lr_head_scale: float = key(
        1.0, "Scales the classifier's learning rate.", affects=TRAINING, within=POSITIVE
    )
    layer_decay: float = key(
        1.0,
        "Each block's learning rate is this times that of the block above.",
        affects=TRAINING,
        within="(0, 1]",
    )
    lr_sched: str = key(
        "exponential",
        "`step` divides by 10 at 1/3, 2/3 and 8/9 of the run; `polynomial` is quadratic.",
        affects=TRAINING,
        choices=("exponential", "cosine", "linear", "constant", "step", "polynomial"),
    )
    lr_warmup_epoch: float = key(
        5.0, "Epochs of linear warm-up.", affects=TRAINING, within=NOT_NEGATIVE
    )
    lr_decay_after_warmup: bool = key(
        False,
        "Start the decay where warm-up ends. Otherwise it counts from step 0, as upstream's.",
        affects=TRAINING,
    )
    lr_decay_epoch: float = key(
        2.4, "Epochs between exponential decays.", affects=TRAINING, within=POSITIVE
    )
    lr_decay_factor: float = key(
        0.97, "Factor of each exponential decay.", affects=TRAINING, within="(0, 1]"
    )
    weight_decay: float = key(
        1e-5,
        "An L2 loss term; `adamw`, `lars` and `muon` apply it directly.",
        affects=TRAINING,
        within=NOT_NEGATIVE,
    )
    weight_decay_inc: float = key(
        0.0, "Decay grows to (1 + this) times.", affects=TRAINING, within="[-1, inf)"
    )
    weight_decay_exclude: str = key(
        ".*(bias|gamma|beta).*", "Regex of variables without decay.", affects=TRAINING
    )
    label_smoothing: float = key(
        0.1, "Share of the target spread evenly.", affects=TRAINING, within=FRACTION
    )
    loss_type: str | None = key(
        None,
        "Unset means `softmax`. `custom` is a sigmoid loss summed over classes, unsmoothed.",
        affects=LEARNING | EVALUATION,
        choices=("softmax", "sigmoid", "custom"),
    )
    class_weights: str | None = key(
        None,
        "`balanced` weights each class by its inverse frequency.",
        affects=LEARNING,
        choices=("balanced",),
    )
    gclip: float = key(0.0, "Gradient norm limit; 0 is off.", affects=TRAINING, within=NOT_NEGATIVE)
    ema_decay: float = key(
        0.9999, "Decay of the weights' EMA; 0 is off.", affects=TRAINING, within=FRACTION
    )
    ema_warmup: bool = key(
        True, "The decay starts low, so that the EMA soon forgets its start.", affects=TRAINING
    )
    varsexp: str | None = key(
        None, "Regex of the variables to train; unset means all.", affects=OPTIMIZER
    )
    stages: int = key(
        0, "Stages of progressive training; 0 is off.", affects=TRAINING, within="[0, 1000]"
    )
    sched: bool | None = key(None, "Ramp RandAugment and mixing over the stages.", affects=TRAINING)
    ft_init_ckpt: str | None = key(
        None, "Weights to start from; the same as `--init_from`.", affects=NOTHING
    )
    ft_init_ema: bool = key(True, "Start from their EMA, where there is one.", affects=LEARNING)
    probe: str | None = key(
        None,
        "Step 1 fits the classifier to the frozen backbone's features. `first` goes on to tune "
        "the model, and `only` ends there.",
        affects=OPTIMIZER | PROBE,
        choices=("first", "only"),
    )
    probe_mb: int = key(
        2048,
        "The probe's memory, in MiB. Past it, a sample of the images is used.",
        affects=PROBE,
        within=POSITIVE,
    )


@dataclass(frozen=True)
class EvalConfig:
    batch_size: int = key(
        8, "Rounded up to a multiple of the cores.", affects=NOTHING, within=POSITIVE
    )
    isize: int = key(
        224,
        "Image size for evaluation and serving.",
        affects=PROBE | EVALUATION | Affects.EXPORT,
        within=SIZE,
    )
    split: str | None = key(
        None, "The split to score; unset means validation, else test.", affects=NOTHING
    )
    tta: bool = key(
        False,
        "Test-time augmentation, for `eval` and `export`: average the logits of each image and of "
        "its mirror image.",
        affects=EVALUATION,
    )
    every_steps: int | None = key(
        None,
        "Steps between evaluations in `train`; 0 is never. Unset means whole epochs, "
        "at most 10 times a run.",
        affects=NOTHING,
        within=NOT_NEGATIVE,
    )
    cost_share: float = key(
        0.0,
        "With `every_steps` unset, a short run is evaluated more often, up to 10 times, while that "
        "adds under this share to its arithmetic.",
        affects=NOTHING,
        within="[0, 1]",
    )
    best_metric: str | None = key(
        None,
        "Chooses the best checkpoint. Unset means top-1, or for multi-label data `mean_ap`, or "
        "`global_ap` where that is null.",
        affects=EVALUATION,
        choices=("acc_top1", "acc_top5", "balanced_accuracy", "loss", "global_ap", "mean_ap"),
    )


@dataclass(frozen=True)
class SplitConfig:
    num_images: int | None = key(
        None,
        "A training split's size, trusted in place of a scan.",
        affects=NOTHING,
        within=POSITIVE,
    )
    files: str | None = key(
        None, "Pattern of the split's files, under the data folder.", affects=NOTHING
    )
    slice: str | None = key(None, "Which of those files, sorted, as `START:STOP`.", affects=NOTHING)
    tfds_split: str | None = key(None, "A TFDS split, such as `train[:70%]`.", affects=NOTHING)


@dataclass(frozen=True)
class Splits:
    train: SplitConfig = SplitConfig()
    eval: SplitConfig = SplitConfig()
    minival: SplitConfig = SplitConfig()
    trainval: SplitConfig = SplitConfig()


@dataclass(frozen=True)
class DataConfig:
    ds_name: str = key(
        "auto",
        "A data set's name, `tfds:NAME`, `null` (synthetic), or `auto` (the folder's).",
        affects=NOTHING,
    )
    data_dir: str | None = key(
        None, "Where the data is; the same as `--data_dir`.", affects=NOTHING
    )
    num_classes: int | None = key(
        None, "Unset means what the data says.", affects=LEARNING, within=CLASSES
    )
    class_names: tuple[str, ...] | None = key(
        None, "Unset means what the data says.", affects=ARCHITECTURE
    )
    multiclass: bool | None = key(
        None, "Multi-label data; unset follows the data.", affects=LEARNING
    )
    image_key: str | None = key(
        None, "Record feature with the image; unset is detected.", affects=NOTHING
    )
    label_key: str | None = key(
        None, "Record feature with the labels; unset is detected.", affects=NOTHING
    )
    label_offset: int | None = key(
        None, "The first class's stored label; unset is detected.", affects=NOTHING
    )
    guess_labels: bool = key(
        False,
        "Guess where labels can be read in two ways: ImageNet's key counts from 1, and numbered "
        "classes take any names by position.",
        affects=NOTHING,
    )
    image_shape: tuple[int, ...] | None = key(
        None, "Height, width and channels of raw pixels.", affects=NOTHING
    )
    pixel_range: tuple[float, ...] | None = key(
        None,
        "`LOW|HIGH`: black and white in images of over 8 bits; unset follows the data.",
        affects=LEARNING | EVALUATION,
    )
    encoding: str | None = key(
        None, "Of class names in others' records; `--encoding` sets it.", affects=NOTHING
    )
    skip_damaged: bool = key(
        False, "Use what is readable of damaged shards, and say the cost.", affects=NOTHING
    )
    tfds_name: str | None = key(None, "The TFDS data set to read.", affects=NOTHING)
    try_gcs: bool = key(False, "Read a TFDS set from TFDS's public bucket.", affects=NOTHING)
    augname: str | None = key(
        "randaug",
        "`randaug`, `autoaug`, `ra_aa` or unset. The prefixes `effnetv1_` and `ft` choose "
        "upstream's other preprocessing families; `ft` and `ft_..._cutout` add cutout.",
        affects=LEARNING,
    )
    preprocessing: str | None = key(
        None,
        "The preprocessing family; unset follows `data.augname`. `small` shifts and flips.",
        affects=PREPROCESSING,
        choices=("default", "legacy", "finetune", "timm", "transformers", "small"),
    )
    crop_pct: float = key(
        0.875,
        "`timm` and `transformers` families: share of the short side kept.",
        affects=PREPROCESSING,
        within="(0, 1]",
    )
    crop_mode: str = key(
        "center",
        "`timm` and `transformers` families: `squash` resizes to a square before the crop, and so "
        "keeps `data.crop_pct` of each side.",
        affects=PREPROCESSING,
        choices=("center", "squash"),
    )
    interpolation: str = key(
        "bicubic",
        "`timm` and `transformers` families: the antialiased filter of evaluation.",
        affects=PREPROCESSING,
        choices=("bicubic", "bilinear"),
    )
    antialias: bool = key(
        False,
        "Antialias every resize, whatever the family. `auto` and `probe` turn it on.",
        affects=PREPROCESSING,
    )
    min_crop_area: float | None = key(
        None,
        "Smallest random crop, as a share of the area; unset is the family's.",
        affects=TRAINING,
        within="(0, 1]",
    )
    whole_image: bool | None = key(
        None,
        "Resize the whole image and never crop it, in training, evaluation and the export. Unset "
        "means no, unless a probe scores clearly better so.",
        affects=PREPROCESSING,
    )
    flip: bool = key(
        True, "Mirror half of the training images. Turn off for text and digits.", affects=TRAINING
    )
    flip_order: str = key(
        "random",
        "`alternating` mirrors each image in every other epoch.",
        affects=TRAINING,
        choices=("random", "alternating"),
    )
    ra_num_layers: int = key(
        2, "RandAugment operations per image.", affects=TRAINING, within="[0, 100]"
    )
    ram: float = key(15.0, "RandAugment magnitude.", affects=TRAINING, within=NOT_NEGATIVE)
    erase_prob: float = key(
        0.0, "Chance of random erasing in a training image.", affects=TRAINING, within="[0, 1]"
    )
    mixup_alpha: float = key(
        0.0, "Mixup's Beta parameter; 0 is off.", affects=TRAINING, within=NOT_NEGATIVE
    )
    cutmix_alpha: float = key(
        0.0, "CutMix's Beta parameter; 0 is off.", affects=TRAINING, within=NOT_NEGATIVE
    )
    ibase: int | None = key(
        128, "Where progressive sizes start; unset is half.", affects=TRAINING, within=POSITIVE
    )
    even_shares: bool = key(
        True,
        "Split a file between hosts, where whole files would give one over 10% more images.",
        affects=TRAINING,
    )
    shuffle_mb: int = key(
        512, "A host's budget for its shuffle buffer, in MiB.", affects=TRAINING, within=POSITIVE
    )
    cache: bool = key(
        True, "Keep training data in memory, and stream what does not fit.", affects=TRAINING
    )
    cache_images: bool = key(
        True, "That cache holds decoded images. If false, only records.", affects=TRAINING
    )
    cache_mb: int = key(
        1024, "A host's budget for that cache, in MiB.", affects=TRAINING, within=NOT_NEGATIVE
    )
    cache_records_mb: int | None = key(
        None,
        "Records that fit half of this, and of `data.cache_mb`, are held too, and shuffled whole.",
        affects=TRAINING,
        within=NOT_NEGATIVE,
    )
    splits: Splits = Splits()

    @property
    def has_uncounted_split(self) -> bool:
        splits = self.splits
        return any(each.num_images for each in (splits.train, splits.minival, splits.trainval))

    @property
    def named_family(self) -> str | None:
        """The preprocessing family that the prefix of `augname` asks for, if any."""
        name = self.augname or ""
        if name.startswith("effnetv1_"):
            return "legacy"
        return "finetune" if name.startswith("ft") else None


@dataclass(frozen=True)
class RuntimeConfig:
    iterations_per_loop: int = key(1000, "Steps per device call.", affects=NOTHING, within=POSITIVE)
    save_checkpoints_steps: int | None = key(
        None,
        "Unset means each device call, at least 100 steps apart.",
        affects=NOTHING,
        within=POSITIVE,
    )
    keep_checkpoint_max: int = key(
        5, "Recent checkpoints to keep; 0 is all.", affects=NOTHING, within=NOT_NEGATIVE
    )
    keep_checkpoint_every_n_hours: float = key(
        5.0, "Keep older checkpoints this far apart.", affects=NOTHING, within=POSITIVE
    )
    log_step_count_steps: int = key(
        64, "Steps between recorded summaries.", affects=NOTHING, within=POSITIVE
    )
    skip_host_call: bool = key(
        False, "Write no training summaries for TensorBoard.", affects=NOTHING
    )
    transpose_input: bool = key(
        True, "The double transpose. It changes no result.", affects=NOTHING
    )
    mixed_precision: bool | None = key(
        None, "bfloat16 activations; unset means on TPUs only.", affects=LEARNING
    )
    stall_minutes: float = key(
        60.0,
        "End a run that makes no progress for this long; 0 is never.",
        affects=NOTHING,
        within=NOT_NEGATIVE,
    )
    histogram_steps: int = key(
        0,
        "Steps between histograms of weights and outputs; 0 is never.",
        affects=NOTHING,
        within=NOT_NEGATIVE,
    )
    profile_steps: tuple[int, ...] | None = key(
        None, "Profile from step A to step B: `A|B`.", affects=NOTHING
    )


@dataclass(frozen=True)
class Config:
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    eval: EvalConfig = EvalConfig()
    data: DataConfig = DataConfig()
    runtime: RuntimeConfig = RuntimeConfig()

    @property
    def train_size(self) -> int:
        """Training image size in pixels; the last stage's, if there are stages."""
        size = self.train.isize or self.eval.isize
        if self.train.isize and size <= 16:
            return int(self.eval.isize * size) // 16 * 16
        return int(size)

    @property
    def preprocessing(self) -> str:
        """The crop and resize family in effect."""
        return self.data.preprocessing or self.data.named_family or "default"

    @property
    def scored_weights(self) -> str:
        """Which of a checkpoint's weights are evaluated and exported."""
        return "ema" if self.train.ema_decay else "raw"

    def steps_per_epoch(self, num_images: int) -> float:
        return num_images / self.train.batch_size

    def total_steps(self, num_images: int) -> int:
        """Length of the schedule, which `train.max_steps` may cut short."""
        if self.train.probe == "only":
            return PROBE_STEP
        steps = int(self.train.epochs * num_images / self.train.batch_size)
        return max(self.train.min_steps, steps)

    def last_step(self, num_images: int) -> int:
        total = self.total_steps(num_images)
        return min(total, self.train.max_steps or total)
