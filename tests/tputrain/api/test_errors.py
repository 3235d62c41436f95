"""Each of the core's errors is an exit code, and an exception of the API."""

import pytest

import tputrain
from hparams import errors
from tests.conftest import tputrain as command
from tests.tputrain.api.stand_ins import export_that, prepare_child, refused


@pytest.mark.parametrize(
    ("name", "code"), [("Failure", 1), ("UserError", 2), ("GateFailed", 3), ("Interrupted", 75)]
)
def test_an_error_keeps_its_kind_its_code_and_its_message(name, code, monkeypatch, capsys):
    def run(request):
        raise getattr(errors, name)("The cause.", code="a_cause")

    monkeypatch.setattr("tputrain.commands.export.run", run)
    outcome = command("export")
    assert (outcome.code, outcome.error_code) == (code, "a_cause")
    assert outcome.err.removeprefix("Error: ") == "The cause.\n"

    prepare_child(monkeypatch, export_that(f"raise errors.{name}('The cause.', code='a_cause')"))
    with pytest.raises(getattr(tputrain, name), match=r"^The cause\.$") as raised:
        tputrain.export()
    assert raised.value.code == "a_cause"
    assert capsys.readouterr().err == ""


def test_a_traceback_hides_the_secret_of_a_url(monkeypatch, capsys):
    url = "https://example.test/photos.zip"

    def run(request):
        raise errors.Failure("The cause.", code="a_cause") from OSError(f"{url}?sig=42")

    monkeypatch.setattr("tputrain.commands.export.run", run)
    assert f"OSError: {url}?REDACTED\n" in command("export", "--verbose").err

    prepare_child(monkeypatch, export_that(f"raise RuntimeError('{url}?sig=42')"))
    with refused("internal_error"):
        tputrain.export()
    assert f"RuntimeError: {url}?REDACTED\n" in capsys.readouterr().err
