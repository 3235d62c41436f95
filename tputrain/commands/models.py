"""`tputrain models`."""

from collections.abc import Sequence

from hparams import architectures, catalog
from tputrain.api.requests import Models
from tputrain.api.results import Architecture, Catalog, KnownWeights

_COST = ("Parameters", "Image", "GMACs")


def run(request: Models) -> Catalog:
    return Catalog(
        architectures=list(map(_architecture, architectures.ARCHITECTURES)),
        weights=list(map(_weights, catalog.WEIGHTS)),
    )


def _architecture(name: str) -> Architecture:
    parameters, gmacs = catalog.SIZES[name]
    return Architecture(
        model_name=name,
        family=architectures.family(name),
        million_parameters=parameters,
        image_size=catalog.default_size(name),
        gmacs=gmacs,
    )


def _weights(weights: catalog.Weights) -> KnownWeights:
    values = weights._asdict()
    parameters = catalog.SIZES[weights.model_name][0]
    return KnownWeights(init_from=values.pop("location"), million_parameters=parameters, **values)


def describe(catalog: Catalog) -> str:
    models = [(each.model_name, *_cost(each)) for each in catalog.architectures]
    weights = [
        (each.init_from + "*" * each.verified, *_cost(each), each.licence, each.trained_on)
        for each in catalog.weights
    ]
    return "\n".join(
        [
            *_table([("--model_name", *_COST), *models]),
            "",
            *_table([("--init_from", *_COST, "Licence", "Trained on"), *weights]),
            "",
            "Parameters are counted with 1,000 classes, and take 4 bytes each to download.",
            "GMACs are billions of multiply-adds, in one image's forward pass.",
            "* The published file gives its own library's answers. Of the others, only the format",
            "  has been checked. Other weights of these architectures load too.",
        ]
    )


def _cost(model: Architecture | KnownWeights) -> tuple[str, ...]:
    return f"{model.million_parameters:g} M", f"{model.image_size} px", f"{model.gmacs:g}"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
