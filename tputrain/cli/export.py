from collections.abc import Iterator

from tputrain.api.results import Exported, Fitted, Quantization

_SCORES = {"top-1": "acc_top1", "global AP": "global_ap", "mean AP": "mean_ap"}


def describe(exported: Exported) -> str:
    what = f" (embeddings of {exported.embedding_size} numbers)" * bool(exported.embedding_size)
    what += ", with test-time augmentation" * bool(exported.tta)
    lines = [*_fitted(exported.fitted), ""] if exported.fitted else []
    lines += [*_quantized(exported.quantization), ""] if exported.quantization else []
    return "\n".join([*lines, f"Exported to {exported.export_path}{what}"])


def _fitted(fitted: Fitted) -> Iterator[str]:
    yield f"Fitted on {fitted.num_examples:,} {fitted.split} images, with cross-validated figures:"
    if fitted.temperature:
        yield (
            f"  temperature {fitted.temperature:.3g}: the expected calibration error goes from "
            f"{fitted.ece_before:.2%} to {fitted.ece_cross_validated:.2%}"
        )
    if fitted.thresholds and fitted.macro_f1_before is not None:
        yield (
            f"  thresholds of {min(fitted.thresholds):.2g} to {max(fitted.thresholds):.2g}: macro "
            f"F1 goes from {fitted.macro_f1_before:.2%} to {fitted.macro_f1_cross_validated:.2%}"
        )
    if fitted.unknown_rate:
        yield (
            f"  unknown beyond a distance of {fitted.max_distance:.3g}: "
            f"{fitted.unknown_rate_cross_validated:.1%} of them are turned away"
        )


def _quantized(found: Quantization) -> Iterator[str]:
    before, after = found.float32, found.quantized
    yield f"{'':<10}{'float32':>12}{found.type:>12}"
    for title, key in _SCORES.items():
        if (old := getattr(before, key)) is not None:
            new = getattr(after, key)
            yield f"{title:<10}{old:>12.2%}{new:>12.2%}  {100 * (new - old):+.2f} points"
    for title, unit, old, new in (
        ("size", "MB", before.num_bytes / 1e6, after.num_bytes / 1e6),
        ("latency", "ms", before.latency_ms, after.latency_ms),
    ):
        yield f"{title:<10}{old:>9.2f} {unit}{new:>9.2f} {unit}  x {new / old:.2f}"
    if found.num_examples:
        images = f"{found.num_examples:,} {found.split} images"
        if found.agreement is not None:
            yield f"Both give the same class to {found.agreement:.1%} of {images}."
        else:
            yield f"The mean cosine of their embeddings of {images}: {found.cosine_similarity:.4f}"
