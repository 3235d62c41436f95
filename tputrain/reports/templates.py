"""Fills the HTML templates of this folder."""

from typing import Any

import jinja2

from tputrain.reports import figures


def fill(template: str, **values: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("tputrain.reports", "."),
        autoescape=True,  # Class names and paths are the user's text.
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = lambda share: "–" if share is None else f"{share:.1%}"
    templates.filters["loss"] = lambda loss: "–" if loss is None else f"{loss:.3f}"
    templates.filters["number"] = "{:,}".format
    templates.filters["thumbnail"] = figures.thumbnail
    return templates.get_template(template).render(values)
