"""`tputrain predict`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from hparams.errors import UserError
from tpu_utils import devices, storage
from tputrain.api.requests import Load, Predict
from tputrain.api.results import Answer, DemoRun, Prediction, Predictions
from tputrain.commands import load
from tputrain.commands.common.flag_checks import output_file, required

if TYPE_CHECKING:
    from tputrain.serving.predict import Predictor


def run(request: Predict, loaded: "Predictor | None" = None) -> Predictions:
    """Classifies the request's images. `loaded` is the export, if it is already in memory."""
    required(request, "export_dir")
    if not request.images:
        raise UserError(
            "Name the images to classify: tputrain predict --export_dir=DIR FILE...",
            code="missing_flag",
        )
    if loaded is None:
        devices.stay_off_tpu()  # Checking a path in a bucket already loads TensorFlow.
    csv_path = output_file(request, "csv")
    embeddings_path = output_file(request, "embeddings")
    if csv_path and csv_path == embeddings_path:
        raise UserError(
            f"--csv and --embeddings both name {csv_path}. Give them different files.",
            code="conflicting_flags",
        )
    _check_decoders(request)
    model = loaded or load.run(request.copy_as(Load))

    from tputrain.data import spreadsheet
    from tputrain.serving import predict
    from training.signatures import EMBED

    columns = spreadsheet.probability_columns(model.class_names) if csv_path else []
    predictions = []
    probabilities = []
    embedded_files = []
    embeddings = []
    for result in model.run(request.images, embed=bool(embeddings_path)):
        predictions.append(result.to_prediction(model.class_names, request.top_k))
        probabilities.append(result.probability_cells(columns))
        if EMBED in result.outputs:
            embedded_files.append(result.file)
            embeddings.append(result.outputs[EMBED])
    if csv_path:
        predict.write_csv(csv_path, predictions, probabilities)
    if embeddings_path:
        predict.write_embeddings(embeddings_path, embedded_files, embeddings)
    return Predictions(predictions=predictions)


def _check_decoders(request: Predict) -> None:
    """Raises UserError if a file needs a decoder that is not installed.

    Images in memory are not checked: such an image gets an error in its own prediction.
    """
    from tputrain.data import files, images

    paths = [item for item in request.images if isinstance(item, str) and storage.exists(item)]
    # A generator, since the folders need not be listed if every decoder is installed.
    images.check_decoders(
        files.at(file, file) for path in paths for file in images.find_images(path)
    )


def describe(result: Predictions | DemoRun) -> str:
    lines = [f"{prediction.file}: {_describe_one(prediction)}" for prediction in result.predictions]
    return "\n".join(lines)


def _describe_one(prediction: Prediction) -> str:
    if prediction.error:
        return f"error: {prediction.error}"
    if prediction.class_name is None:
        return "embedded"
    classes = _describe_classes(prediction)
    return f"flagged, {classes}" if prediction.flagged else classes


def _describe_classes(prediction: Prediction) -> str:
    most_probable = _join(prediction.top_k or [prediction])
    if prediction.unknown:
        return f"unknown (nearest: {most_probable})"
    if prediction.labels is None:
        return most_probable
    if not prediction.labels:
        return f"no label (nearest: {most_probable})"
    if prediction.top_k:
        return f"{_join(prediction.labels)} (top {len(prediction.top_k)}: {most_probable})"
    return _join(prediction.labels)


def _join(answers: Sequence[Answer | Prediction]) -> str:
    return ", ".join(f"{answer.class_name} {answer.probability:.1%}" for answer in answers)


def exit_code(request: Predict, result: Predictions) -> int:
    """The command fails only if no image could be read."""
    return 2 if all(prediction.error for prediction in result.predictions) else 0
