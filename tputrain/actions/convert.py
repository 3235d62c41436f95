from tputrain.actions.checking import required
from tputrain.api.requests import Convert
from tputrain.api.results import Conversion


def run(request: Convert) -> Conversion:
    input_path, data_dir = required(request, "input"), required(request, "data_dir")
    from tputrain.data.convert.steps import convert

    return convert(input_path, data_dir, request)
