"""The manual's links, flags and config keys exist, and its generated pages are current."""

import re

import pytest

from docs import commands, configuration
from hparams import overrides
from tests.conftest import ROOT
from tputrain.api.functions import COMMANDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NOTEBOOKS = sorted((ROOT / "docs").glob("*.ipynb"))


def name_of(page):
    return str(page.relative_to(ROOT))


def read(page):
    """The page's text, with each continued shell line joined."""
    return page.read_text(encoding="utf-8").replace("\\\n", "")


def anchors(page):
    """The page's headings, as GitHub spells them in links."""
    headings = re.findall(r"^#+ (.*)", read(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("generator", [commands, configuration], ids=["commands", "configuration"])
def test_a_generated_page_is_current(generator):
    page = ROOT / f"{generator.__name__.replace('.', '/')}.md"
    assert page.read_text(encoding="utf-8") == generator.page(), "Run `make docs`."


@pytest.mark.parametrize("page", [*PAGES, *NOTEBOOKS, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_to_files_and_headings_that_exist(page):
    text = re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", text):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_commands_use_flags_that_exist(page):
    for name, rest in re.findall(r"(?:^\s*|`)tputrain (\w+)([^#`\n]*)", read(page), re.MULTILINE):
        if name in COMMANDS:
            flags = {"json", "help", *COMMANDS[name].fields()}
            negated = {f"no{flag}" for flag in flags}
            rest = re.sub(r"'[^']*'", "", rest)  # A quoted value may hold Beam's flags.
            assert set(re.findall(r" --(\w+)", rest)) <= flags | negated, rest


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name != "upstream.md"], ids=name_of
)
def test_config_keys_exist(page):
    """upstream.md is left out, because it lists the keys that only upstream has."""
    keys = re.findall(r"[`,='](?:model|train|eval|data|runtime)\.\w+(?=[`=])", read(page))
    file_names = {"model.onnx", "model.tflite", "model.keras", "model.safetensors"}
    assert {key[1:] for key in keys} - file_names <= set(overrides.KEYS)


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_named_source_files_exist(page):
    folders = "tputrain|training|input_pipeline|models|tpu_utils|hparams|tests"
    for path in re.findall(rf"`((?:{folders})/[a-z_/.]*)`", read(page)):
        assert (ROOT / path).exists(), path


def test_the_api_page_begins_with_the_readmes_example():
    first_program = re.compile(r"```python\n(.*?)```", re.DOTALL)
    readme = first_program.search(read(ROOT / "README.md"))[1]
    assert first_program.search(read(ROOT / "docs/api.md"))[1] == readme
