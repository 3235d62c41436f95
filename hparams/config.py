"""Every setting of a run, as frozen dataclasses. `make docs` puts their help in the manual."""

from __future__ import annotations

from dataclasses import dataclass

from hparams.image_shape import ImageShape, ImageSize
from hparams.keys import (
    ARCHITECTURE,
    EVALUATION,
    FRACTION,
    LEARNING,
    NOT_NEGATIVE,
    NOTHING,
    NUM_CLASSES_RANGE,
    OPTIMIZER,
    POSITIVE,
    PREPROCESSING,
    PROBE,
    SIZE_RANGE,
    TRAINING,
    Affects,
    key,
)
from hparams.model_config import ModelConfig

BASE_BATCH_SIZE = 256  # The batch size that `train.lr_base` refers to.
PROBE_STEP = 1  # A probe is saved as step 1, in place of the first gradient step.
MAX_BATCH_PIXELS = 2**31 // 3  # A core's batch is one tensor, which holds at most 2**31 values.
MAX_KEPT_SCORES = 2**25  # Limit on images x classes for exact average precision: 128 MiB.
MAX_SIZE_RATIO = 16  # A `train.isize` up to this is a ratio to `eval.isize`, not pixels.


@dataclass(frozen=True)
class TrainConfig:
    epochs: float = key(350.0, "Number of epochs to train for.", affects=TRAINING, within=POSITIVE)
    min_steps: int = key(
        0,
        "Train for at least this many steps, even if `train.epochs` gives fewer.",
        affects=TRAINING,
        within=NOT_NEGATIVE,
    )
    max_steps: int | None = key(
        None,
        "Stop at this step. The learning rate schedule stays that of the full run.",
        affects=NOTHING,
        within=POSITIVE,
    )
    batch_size: int = key(
        4096,
        "Global batch size, summed over all cores.",
        affects=OPTIMIZER | PROBE,
        within=POSITIVE,
    )
    grad_accum_steps: int = key(
        1,
        "Gradient accumulation: the number of micro-batches that a batch is split into.",
        affects=TRAINING,
        within=POSITIVE,
    )
    isize: float | None = key(
        None,
        "Training image size in pixels. A value of 16 or less is a ratio to `eval.isize`. Unset "
        "means `eval.isize`. For an oblong model it is the shorter side.",
        affects=TRAINING,
        within=SIZE_RANGE,
    )
    split: str | None = key(None, "The split to train on. Unset means `train`.", affects=LEARNING)
    seed: int = key(
        0,
        "Random seed for the initial weights, data order, augmentation and dropout.",
        affects=LEARNING,
        within="[0, 2147483647]",
    )
    optimizer: str = key(
        "rmsprop",
        "The optimizer.",
        affects=OPTIMIZER,
        choices=("rmsprop", "momentum", "nesterov", "sgd", "adam", "adamw", "lars", "muon"),
    )
    lr_base: float = key(
        0.016,
        "Peak learning rate at a batch size of 256. It is scaled linearly with the batch size.",
        affects=TRAINING,
        within=NOT_NEGATIVE,
    )
    lr_min: float = key(
        0.0, "Minimum learning rate at a batch size of 256.", affects=TRAINING, within=NOT_NEGATIVE
    )
    lr_head_scale: float = key(
        1.0, "Multiplier for the classifier's learning rate.", affects=TRAINING, within=POSITIVE
    )
    layer_decay: float = key(
        1.0,
        "Layer-wise learning rate decay: each block's rate is this times the next block's.",
        affects=TRAINING,
        within="(0, 1]",
    )
    lr_sched: str = key(
        "exponential",
        "Learning rate schedule. `step` divides the rate by 10 at 1/3, 2/3 and 8/9 of the run. "
        "`polynomial` is quadratic.",
        affects=TRAINING,
        choices=("exponential", "cosine", "linear", "constant", "step", "polynomial"),
    )
    lr_warmup_epoch: float = key(
        5.0, "Epochs of linear warm-up.", affects=TRAINING, within=NOT_NEGATIVE
    )
    lr_decay_after_warmup: bool = key(
        False,
        "Start the learning rate decay when warm-up ends. If false, the decay counts from step 0, "
        "as in google/automl's trainer.",
        affects=TRAINING,
    )
    lr_decay_epoch: float = key(
        2.4,
        "Epochs between decays of the `exponential` schedule.",
        affects=TRAINING,
        within=POSITIVE,
    )
    lr_decay_factor: float = key(
        0.97,
        "What each decay of the `exponential` schedule multiplies the learning rate by.",
        affects=TRAINING,
        within="(0, 1]",
    )
    weight_decay: float = key(
        1e-5,
        "Weight decay. `adamw`, `lars` and `muon` apply it in the update. The other optimizers "
        "add an L2 term to the loss.",
        affects=TRAINING,
        within=NOT_NEGATIVE,
    )
    weight_decay_inc: float = key(
        0.0,
        "Weight decay grows linearly during the run, to (1 + this) times its first value.",
        affects=TRAINING,
        within="[-1, inf)",
    )
    weight_decay_exclude: str = key(
        ".*(bias|gamma|beta).*",
        "Regular expression for the variables that get no weight decay.",
        affects=TRAINING,
    )
    label_smoothing: float = key(
        0.1,
        "Label smoothing: the fraction of the target that is spread over all classes.",
        affects=TRAINING,
        within=FRACTION,
    )
    loss_type: str | None = key(
        None,
        "The loss. Unset means `softmax`. `custom` is a sigmoid loss, summed over classes, "
        "without label smoothing.",
        affects=LEARNING | EVALUATION,
        choices=("softmax", "sigmoid", "custom"),
    )
    class_weights: str | None = key(
        None,
        "`balanced` weights each class by its inverse frequency.",
        affects=LEARNING,
        choices=("balanced",),
    )
    gclip: float = key(
        0.0,
        "Clip gradients to this global norm. 0 turns clipping off.",
        affects=TRAINING,
        within=NOT_NEGATIVE,
    )
    ema_decay: float = key(
        0.9999,
        "Decay of the exponential moving average (EMA) of the weights. 0 turns the EMA off.",
        affects=TRAINING,
        within=FRACTION,
    )
    ema_warmup: bool = key(
        True,
        "Start with a low EMA decay, so that the EMA soon forgets the initial weights.",
        affects=TRAINING,
    )
    varsexp: str | None = key(
        None,
        "Regular expression for the variables to train. The others are frozen. Unset means all "
        "are trained.",
        affects=OPTIMIZER,
    )
    stages: int = key(
        0,
        "Number of stages of progressive training, in which the image size grows. 0 turns it off.",
        affects=TRAINING,
        within="[0, 1000]",
    )
    sched: bool | None = key(
        None, "Increase RandAugment, Mixup and CutMix from stage to stage.", affects=TRAINING
    )
    ft_init_ckpt: str | None = key(
        None, "Weights to start from. The same as `--init_from`.", affects=NOTHING
    )
    ft_init_ema: bool = key(
        True, "Start from the EMA of the `--init_from` weights, if they have one.", affects=LEARNING
    )
    teacher: str | None = key(
        None, "A model whose soft labels are trained on. The same as `--teacher`.", affects=NOTHING
    )
    teacher_temperature: float = key(
        1.0,
        "Distillation's temperature. The teacher's and the student's logits are divided by it.",
        affects=TRAINING,
        within=POSITIVE,
    )
    teacher_weight: float = key(
        0.5,
        "The share of a labelled image's loss that comes from the teacher. The rest comes from its "
        "label.",
        affects=TRAINING,
        within="[0, 1]",
    )
    probe: str | None = key(
        None,
        "A probe: fit the classifier to the frozen backbone's features. `first` then "
        "fine-tunes the whole model. `only` stops after the probe.",
        affects=OPTIMIZER | PROBE,
        choices=("first", "only"),
    )
    choose_pooling: bool = key(
        False,
        "The probe also fits an attention head, and sets `model.pooling=attention` if that is "
        "better in cross-validation.",
        affects=PROBE,
    )
    probe_mb: int = key(
        2048,
        "Memory limit of the probe, in MiB. If the features need more, it uses a sample of "
        "the images.",
        affects=PROBE,
        within=POSITIVE,
    )


@dataclass(frozen=True)
class EvalConfig:
    batch_size: int = key(
        8,
        "Global batch size for evaluation. It is rounded up to a multiple of the number of cores.",
        affects=NOTHING,
        within=POSITIVE,
    )
    isize: ImageSize = key(
        224,
        "Image size in pixels for evaluation and serving: the side of a square, or `HEIGHTxWIDTH`.",
        affects=PROBE | EVALUATION | Affects.EXPORT,
        within=SIZE_RANGE,
    )
    split: str | None = key(
        None,
        "The split to evaluate on. Unset means validation, or test if there is no validation "
        "split.",
        affects=NOTHING,
    )
    tta: bool = key(
        False,
        "Test-time augmentation, for `eval` and `export`: average the logits of each image and of "
        "its mirror image.",
        affects=EVALUATION,
    )
    every_steps: int | None = key(
        None,
        "Steps between evaluations during `train`. 0 means never. Unset means at the end of an "
        "epoch, at most 10 times in a run.",
        affects=NOTHING,
        within=NOT_NEGATIVE,
    )
    cost_share: float = key(
        0.0,
        "If `eval.every_steps` is unset, evaluate a short run more often (up to 10 times), as "
        "long as evaluation costs less than this fraction of the training compute.",
        affects=NOTHING,
        within="[0, 1]",
    )
    choose_best: bool = key(
        True,
        "Make the best checkpoint on validation the run's model. If false, that is the last one.",
        affects=NOTHING,
    )
    best_metric: str | None = key(
        None,
        "The metric that chooses the best checkpoint. Unset means `acc_top1`. For multi-label "
        "data it means `mean_ap`, or `global_ap` if `mean_ap` is null.",
        affects=EVALUATION,
        choices=("acc_top1", "acc_top5", "balanced_accuracy", "loss", "global_ap", "mean_ap"),
    )


@dataclass(frozen=True)
class SplitConfig:
    num_images: int | None = key(
        None,
        "Number of images in a training split. If set, the records are not counted.",
        affects=NOTHING,
        within=POSITIVE,
    )
    files: str | None = key(
        None, "Glob pattern for the split's files, relative to the data folder.", affects=NOTHING
    )
    slice: str | None = key(
        None,
        "Use only this range of the matching files, sorted by name: `START:STOP`.",
        affects=NOTHING,
    )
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
        "A known data set's name, `tfds:NAME`, `null` for synthetic data, or `auto` for whatever "
        "is in the data folder.",
        affects=NOTHING,
    )
    data_dir: str | None = key(None, "The data folder. The same as `--data_dir`.", affects=NOTHING)
    unlabelled_dir: str | None = key(
        None, "Images for the teacher to label. The same as `--unlabelled_dir`.", affects=NOTHING
    )
    num_classes: int | None = key(
        None,
        "Number of classes. Unset means it is read from the data.",
        affects=LEARNING,
        within=NUM_CLASSES_RANGE,
    )
    class_names: tuple[str, ...] | None = key(
        None,
        "Class names, in label order. Unset means they are read from the data.",
        affects=ARCHITECTURE,
    )
    multiclass: bool | None = key(
        None,
        "Whether an image can have several labels (multi-label). Unset means it is detected.",
        affects=LEARNING,
    )
    image_key: str | None = key(
        None,
        "The TFRecord feature that holds the image. Unset means it is detected.",
        affects=LEARNING,
    )
    label_key: str | None = key(
        None,
        "The TFRecord feature that holds the labels. Unset means it is detected.",
        affects=LEARNING,
    )
    label_offset: int | None = key(
        None,
        "The label that the records use for the first class, usually 0 or 1. Unset means it is "
        "detected.",
        affects=NOTHING,
    )
    guess_labels: bool = key(
        False,
        "Guess instead of refusing ambiguous labels: labels under ImageNet's feature name start "
        "at 1, and numbered classes take `data.class_names` by position.",
        affects=NOTHING,
    )
    image_shape: tuple[int, ...] | None = key(
        None, "Height, width and channels, for records that hold raw pixels.", affects=LEARNING
    )
    # An export stores these two too. They are not marked EXPORT, because they belong to the data: a
    # run on other data must not inherit them through --init_from.
    pixel_range: tuple[float, ...] | None = key(
        None,
        "`LOW|HIGH`: the values of black and white in images with more than 8 bits. Unset means "
        "it is read from the data.",
        affects=LEARNING | EVALUATION,
    )
    bands: tuple[int, ...] | None = key(
        None,
        "`4|3|2`: the one or three bands that are taken from each image, counted from 1. A new run "
        "reads it from converted data.",
        affects=LEARNING | EVALUATION,
    )
    encoding: str | None = key(
        None,
        "Text encoding of the class names in records that another tool wrote. The same as "
        "`--encoding`.",
        affects=NOTHING,
    )
    skip_damaged: bool = key(
        False,
        "Use the readable records of damaged shards, and report what is lost.",
        affects=NOTHING,
    )
    tfds_name: str | None = key(None, "The TFDS data set to read.", affects=NOTHING)
    try_gcs: bool = key(False, "Read the TFDS data set from TFDS's public bucket.", affects=NOTHING)
    augname: str | None = key(
        "randaug",
        "Augmentation policy: `randaug`, `autoaug`, `ra_aa` (one of the two, at random) or unset. "
        "`randaug` is RandAugment and `autoaug` is AutoAugment. As in google/automl's trainer, a "
        "prefix also sets `data.preprocessing`: `effnetv1_` (as in `effnetv1_autoaug`) to "
        "`legacy`, and `ft` to `finetune`. "
        "`ft` and `ft_..._cutout` add Cutout.",
        affects=LEARNING,
    )
    preprocessing: str | None = key(
        None,
        "How images are cropped and resized. Unset means it follows `data.augname`. `small` is "
        "for tiny images: it only shifts and flips them.",
        affects=PREPROCESSING,
        choices=("default", "legacy", "finetune", "timm", "transformers", "small"),
    )
    crop_pct: float = key(
        0.875,
        "For `timm` and `transformers` preprocessing: the fraction of the short side that the "
        "centre crop keeps.",
        affects=PREPROCESSING,
        within="(0, 1]",
    )
    crop_mode: str = key(
        "center",
        "For `timm` and `transformers` preprocessing: `squash` resizes to a square before the "
        "crop, which then keeps `data.crop_pct` of each side.",
        affects=PREPROCESSING,
        choices=("center", "squash"),
    )
    interpolation: str = key(
        "bicubic",
        "For `timm` and `transformers` preprocessing: the resize filter in evaluation.",
        affects=PREPROCESSING,
        choices=("bicubic", "bilinear"),
    )
    antialias: bool = key(
        False,
        "Antialias every resize, with any preprocessing. The `auto` and `probe` recipes turn it "
        "on.",
        affects=PREPROCESSING,
    )
    min_crop_area: float | None = key(
        None,
        "Smallest random crop, as a fraction of the image's area. Unset means the default of "
        "`data.preprocessing`.",
        affects=TRAINING,
        within="(0, 1]",
    )
    whole_image: bool | None = key(
        None,
        "Resize the whole image and never crop it, in training, evaluation and the export. Unset "
        "means false, unless a linear probe scores clearly better without the crop.",
        affects=PREPROCESSING,
    )
    flip: bool = key(
        True,
        "Flip half of the training images horizontally. Turn it off for text and digits.",
        affects=TRAINING,
    )
    flip_order: str = key(
        "random",
        "`alternating` flips each image in every second epoch, instead of at random.",
        affects=TRAINING,
        choices=("random", "alternating"),
    )
    ra_num_layers: int = key(
        2, "RandAugment operations per image.", affects=TRAINING, within="[0, 100]"
    )
    ram: float = key(15.0, "RandAugment magnitude.", affects=TRAINING, within=NOT_NEGATIVE)
    erase_prob: float = key(
        0.0, "Probability of random erasing in a training image.", affects=TRAINING, within="[0, 1]"
    )
    mixup_alpha: float = key(
        0.0, "Mixup's alpha. 0 turns Mixup off.", affects=TRAINING, within=NOT_NEGATIVE
    )
    cutmix_alpha: float = key(
        0.0, "CutMix's alpha. 0 turns CutMix off.", affects=TRAINING, within=NOT_NEGATIVE
    )
    ibase: int | None = key(
        128,
        "The image size that progressive training grows from. Unset means half the training size.",
        affects=TRAINING,
        within=POSITIVE,
    )
    even_shares: bool = key(
        True,
        "On several hosts, each host reads whole files. If true, a file's records are divided "
        "between hosts when whole files would give one host over 10% more images than "
        "another.",
        affects=TRAINING,
    )
    shuffle_mb: int = key(
        512, "Size of each host's shuffle buffer, in MiB.", affects=TRAINING, within=POSITIVE
    )
    cache: bool = key(
        True, "Cache training data in memory. What does not fit is streamed.", affects=TRAINING
    )
    cache_images: bool = key(
        True, "Cache decoded images. If false, only encoded records are cached.", affects=TRAINING
    )
    cache_mb: int = key(
        1024, "Size of each host's cache, in MiB.", affects=TRAINING, within=NOT_NEGATIVE
    )
    cache_records_mb: int | None = key(
        None,
        "Memory limit for caching the undecoded training records, which allows a full shuffle. "
        "The records are cached if they fit in half of this many MiB "
        "and in half of `data.cache_mb`.",
        affects=TRAINING,
        within=NOT_NEGATIVE,
    )
    splits: Splits = Splits()

    @property
    def is_unlabelled(self) -> bool:
        """Whether the only images are those that a teacher labels."""
        return bool(self.unlabelled_dir) and not self.data_dir and self.ds_name == "auto"

    @property
    def has_uncounted_split(self) -> bool:
        """Whether the user stated a training split's size, so that its records are not counted."""
        training_splits = (self.splits.train, self.splits.minival, self.splits.trainval)
        return any(split.num_images for split in training_splits)

    @property
    def named_family(self) -> str | None:
        """The preprocessing that the prefix of `augname` selects, if any."""
        name = self.augname or ""
        if name.startswith("effnetv1_"):
            return "legacy"
        if name.startswith("ft"):
            return "finetune"
        return None


@dataclass(frozen=True)
class RuntimeConfig:
    iterations_per_loop: int = key(
        1000, "Training steps in one call to the device.", affects=NOTHING, within=POSITIVE
    )
    save_checkpoints_steps: int | None = key(
        None,
        "Steps between checkpoints. Unset means `runtime.iterations_per_loop`, but at least 100.",
        affects=NOTHING,
        within=POSITIVE,
    )
    keep_checkpoint_max: int = key(
        5,
        "Number of recent checkpoints to keep. 0 keeps all.",
        affects=NOTHING,
        within=NOT_NEGATIVE,
    )
    keep_checkpoint_every_n_hours: float = key(
        5.0,
        "Also keep one older checkpoint for each period of this many hours.",
        affects=NOTHING,
        within=POSITIVE,
    )
    log_step_count_steps: int = key(
        64, "Steps between training summaries.", affects=NOTHING, within=POSITIVE
    )
    skip_host_call: bool = key(
        False, "Write no training summaries for TensorBoard.", affects=NOTHING
    )
    transpose_input: bool = key(
        True,
        "Transpose images on the host and back on the device, which is faster on a TPU (the "
        "double transpose). Results are the same.",
        affects=NOTHING,
    )
    mixed_precision: bool | None = key(
        None,
        "Compute activations in bfloat16. Unset means on TPUs, and on GPUs of compute capability "
        "8.0 or later.",
        affects=LEARNING,
    )
    full_float32: bool = key(
        True,
        "Without mixed precision, multiply with all bits of float32. `false` lets a TPU multiply "
        "in bfloat16, and a newer GPU in TF32.",
        affects=LEARNING,
    )
    feature_cache_mb: int = key(
        4096,
        "Size of the feature cache on disk, in MiB. 0 means it is neither read nor written.",
        affects=NOTHING,
        within=NOT_NEGATIVE,
    )
    stall_minutes: float = key(
        60.0,
        "Stop a run that makes no progress for this many minutes. 0 means never.",
        affects=NOTHING,
        within=NOT_NEGATIVE,
    )
    histogram_steps: int = key(
        0,
        "Steps between histograms of weights and layer outputs. 0 means never.",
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
    def eval_shape(self) -> ImageShape:
        """The shape of the model's input in evaluation and serving."""
        return ImageShape.from_size(self.eval.isize, self.model.in_channels)

    @property
    def train_shape(self) -> ImageShape:
        """The shape of the model's input in training. With stages, that of the last one."""
        return self.eval_shape.with_short_side(self.train_size)

    @property
    def train_size(self) -> int:
        """The shorter side of `train_shape`, in pixels."""
        eval_side = self.eval_shape.short_side
        if not self.train.isize:
            return eval_side
        if self.train.isize <= MAX_SIZE_RATIO:
            return int(eval_side * self.train.isize) // 16 * 16
        return int(self.train.isize)

    @property
    def preprocessing(self) -> str:
        """The name of the preprocessing (crop and resize) that the run uses."""
        return self.data.preprocessing or self.data.named_family or "default"

    @property
    def scored_weights(self) -> str:
        """Which of a checkpoint's weights are evaluated and exported."""
        return "ema" if self.train.ema_decay else "raw"

    @property
    def probe_reads_patches(self) -> bool:
        """Whether a probe needs each patch's features, to fit an attention head."""
        return self.model.pooling == "attention" or self.train.choose_pooling

    def is_probe(self, step: int) -> bool:
        """Whether the run's checkpoint of this step is a probe, which took no gradient step."""
        return bool(self.train.probe) and step == PROBE_STEP

    def steps_per_epoch(self, num_images: int) -> float:
        return num_images / self.train.batch_size

    def total_steps(self, num_images: int) -> int:
        """The length of the learning rate schedule. `train.max_steps` may stop a run earlier."""
        if self.train.probe == "only":
            return PROBE_STEP
        steps = int(self.train.epochs * num_images / self.train.batch_size)
        return max(self.train.min_steps, steps)

    def last_step(self, num_images: int) -> int:
        """The step at which training stops."""
        total = self.total_steps(num_images)
        return min(total, self.train.max_steps or total)
