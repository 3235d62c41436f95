"""`tputrain predict`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hparams.errors import UserError
from tpu_utils import storage
from tputrain.api.requests import Load, Predict
from tputrain.api.results import Answer, DemoRun, Prediction, Predictions
from tputrain.commands import load
from tputrain.commands.common.flag_checks import output_file, required

if TYPE_CHECKING:
    from tputrain.serving.predict import Predictor


def run(request: Predict, loaded: "Predictor | None" = None) -> Predictions:
    required(request, "export_dir")
    if not request.images:
        raise UserError(
            "Name the images to classify: tputrain predict --export_dir=DIR FILE...",
            code="missing_flag",
        )
    model = loaded or load.run(request.copy_as(Load))
    csv, embeddings = output_file(request, "csv"), output_file(request, "embeddings")
    if csv and csv == embeddings:
        raise UserError(
            f"--csv and --embeddings both name {csv}. Give each a file of its own.",
            code="conflicting_flags",
        )
    _check_decoders(request)
    rows = model.predict(request.images, request.top_k, embed=bool(embeddings))

    from tputrain.serving import predict

    if csv:
        predict.write_csv(csv, rows)
    if embeddings:
        predict.write_embeddings(embeddings, rows)
    return Predictions.from_json({"predictions": rows})


def _check_decoders(request: Predict) -> None:
    """Of files. An image in memory gets an error of its own, and the others their answers."""
    from tputrain.data import files, images

    paths = (item for item in request.images if isinstance(item, str) and storage.exists(item))
    images.check_decoders(
        files.at(file, file) for path in paths for file in images.find_images(path)
    )


def describe(found: Predictions | DemoRun) -> str:
    return "\n".join(f"{row.file}: {_verdict(row)}" for row in found.predictions)


def _verdict(row: Prediction) -> str:
    if row.error:
        return f"error: {row.error}"
    if row.class_name is None:
        return "embedded"
    best = _listed(row.top_k or [row])
    if row.unknown or row.labels == []:
        return f"{'unknown' if row.unknown else 'no label'} (nearest: {best})"
    if row.labels:
        return _listed(row.labels) + (f" (top {len(row.top_k)}: {best})" if row.top_k else "")
    return best


def _listed(answers: Sequence[Answer | Prediction]) -> str:
    return ", ".join(f"{each.class_name} {each.probability:.1%}" for each in answers)


def exit_code(request: Predict, found: Predictions) -> int:
    return 2 if all(row.error for row in found.predictions) else 0
