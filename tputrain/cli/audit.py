from hparams.errors import printable
from tputrain.api.results import Audited

_MOST_SUSPECTS = 5


def describe(found: Audited) -> str:
    splits = ", ".join(f"{count:,} {name}" for name, count in found.splits.items())
    twins = sum(len(each.images) for each in found.near_duplicates)
    lines = [
        f"Audited {sum(found.splits.values()):,} images: {splits}",
        f"Near-duplicates: {twins:,} images in {len(found.near_duplicates):,} set(s)",
    ]
    if found.num_leaked is None:
        lines.append("Leaked: not known, since the data has no training split")
    elif found.num_eval_images:
        harm = ", so scores will flatter the model" * bool(found.num_leaked)
        lines.append(
            f"Leaked: {found.num_leaked:,} of the {found.num_eval_images:,} evaluation images have "
            f"a near-duplicate in training{harm}"
        )
    kinds = ["blank", "dark", "blurred"]
    if found.outliers is not None:
        kinds.append("outliers")
    lines += [", ".join(f"{kind}: {len(getattr(found, kind)):,}" for kind in kinds).capitalize()]
    lines += [
        *_labels(found),
        "",
        f"Review {found.path}, and edit corrections.csv beside it.",
        "Then run `tputrain convert` on the images as before, into a new --data_dir, and add:",
        f"  {found.convert_flags}",
    ]
    return "\n".join(lines)


def _labels(found: Audited) -> list[str]:
    if not found.init_from:
        return ["To check labels and find outliers too, add --init_from=hf://facebook/dinov2-small"]
    if found.suspect_labels is None:
        return [
            "Labels: not checked. That takes two classes, and a class with images in two groups."
        ]
    wrong = [each for each in found.suspect_labels if each.believed_wrong]
    if found.probe_accuracy is None:
        agreement = "this run may have learnt others; published weights would find them"
    else:
        agreement = f"the probe agrees with {found.probe_accuracy:.1%} of all"
    return [
        f"Labels believed wrong: {len(wrong):,} ({agreement})",
        *(
            printable(f"  {x.file}: {x.label or '(none)'} -> {x.suggested or '(none)'}")
            for x in wrong[:_MOST_SUSPECTS]
        ),
    ]
