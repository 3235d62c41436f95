from hparams.errors import UserError
from tputrain.actions.checking import required
from tputrain.api.requests import Predict
from tputrain.api.results import Predictions


def run(request: Predict) -> Predictions:
    export_dir = required(request, "export_dir")
    if not request.images:
        raise UserError("Name the images to classify: tputrain predict --export_dir=DIR FILE...")

    from tputrain.serving import predict

    rows = predict.predict(export_dir, request.images, request.top_k)
    if request.csv:
        predict.write_csv(str(request.csv), rows)
    return Predictions.from_json({"predictions": rows})
