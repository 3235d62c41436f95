"""`tputrain models`: lists the architectures and the known pretrained weights."""

from hparams import architectures, catalog
from tputrain.api.requests import Models
from tputrain.api.results import Architecture, Catalog, KnownWeights
from tputrain.commands.common.text_tables import format_table

_FOOTNOTES = """\
Parameters are counted with 1,000 classes. Each takes 4 bytes to download.
GMACs are billions of multiply-adds in the forward pass for one image.
* These weights were checked to give the same outputs as in their own library. For the others,
  only the file format was checked. Other weights for these architectures load too."""


def run(request: Models) -> Catalog:
    return Catalog(
        architectures=[_architecture(name) for name in architectures.ARCHITECTURES],
        weights=[_known_weights(weights) for weights in catalog.WEIGHTS],
    )


def _architecture(model_name: str) -> Architecture:
    million_parameters, gmacs = catalog.SIZES[model_name]
    return Architecture(
        model_name=model_name,
        family=architectures.family(model_name),
        million_parameters=million_parameters,
        image_size=catalog.default_size(model_name),
        gmacs=gmacs,
    )


def _known_weights(weights: catalog.Weights) -> KnownWeights:
    million_parameters, _ = catalog.SIZES[weights.model_name]
    return KnownWeights(
        init_from=weights.location,
        model_name=weights.model_name,
        million_parameters=million_parameters,
        image_size=weights.image_size,
        gmacs=weights.gmacs,
        num_classes=weights.num_classes,
        trained_on=weights.trained_on,
        licence=weights.licence,
        verified=weights.verified,
    )


def describe(result: Catalog) -> str:
    model_rows = [["--model_name", "Parameters", "Image", "GMACs"]]
    for architecture in result.architectures:
        model_rows.append([architecture.model_name, *_cost_cells(architecture)])
    weight_rows = [["--init_from", "Parameters", "Image", "GMACs", "Licence", "Trained on"]]
    for weights in result.weights:
        name = f"{weights.init_from}*" if weights.verified else weights.init_from
        weight_rows.append([name, *_cost_cells(weights), weights.licence, weights.trained_on])
    return "\n\n".join([format_table(model_rows), format_table(weight_rows), _FOOTNOTES])


def _cost_cells(model: Architecture | KnownWeights) -> list[str]:
    """Returns the cells of the columns Parameters, Image and GMACs."""
    return [f"{model.million_parameters:g} M", f"{model.image_size} px", f"{model.gmacs:g}"]
