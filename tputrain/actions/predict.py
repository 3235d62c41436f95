from typing import TYPE_CHECKING

from hparams.errors import UserError
from tpu_utils import storage
from tputrain.actions import load
from tputrain.actions.checking import output_file, required
from tputrain.api.requests import Load, Predict
from tputrain.api.results import Predictions

if TYPE_CHECKING:
    from tputrain.serving.predict import Predictor


def run(request: Predict, loaded: "Predictor | None" = None) -> Predictions:
    required(request, "export_dir")
    if not request.images:
        raise UserError("Name the images to classify: tputrain predict --export_dir=DIR FILE...")
    model = loaded or load.run(request.narrowed(Load))
    csv, embeddings = output_file(request, "csv"), output_file(request, "embeddings")
    if csv and csv == embeddings:
        raise UserError(f"--csv and --embeddings both name {csv}. Give each a file of its own.")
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
