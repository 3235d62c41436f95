from tputrain.api.results import Page


def describe(page: Page) -> str:
    return f"Wrote {page.path}"
