"""Renders the Jinja templates in this folder."""

from typing import Any

import jinja2

from tputrain.reports import figures

_MISSING = "–"


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tputrain.reports", "."),
        autoescape=True,  # Class names and paths come from the user.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["percent"] = _format_percent
    environment.filters["loss"] = _format_loss
    environment.filters["number"] = _format_number
    environment.filters["thumbnail"] = figures.thumbnail
    environment.tests["informative_top5"] = _has_informative_top5
    return environment.get_template(template).render(values)


def _format_percent(fraction: float | None) -> str:
    return _MISSING if fraction is None else f"{fraction:.1%}"


def _format_loss(loss: float | None) -> str:
    return _MISSING if loss is None else f"{loss:.3f}"


def _format_number(number: int) -> str:
    return f"{number:,}"


def _has_informative_top5(scores: dict[str, Any]) -> bool:
    """With five classes or fewer, top-5 accuracy is always 100%."""
    return len(scores["per_class"]) > 5
