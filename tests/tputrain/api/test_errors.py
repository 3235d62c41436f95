"""Each of the core's errors is an exit code, and an exception of the API."""

import pytest

import tputrain
from hparams import errors
from tests.conftest import tputrain as command
from tputrain.api import child

pytestmark = pytest.mark.any_stack

FAILING_EXPORT = """
from hparams import errors
from tputrain.actions import export

def run(request):
    raise getattr(errors, request.model_dir)("The cause.")

export.run = run
"""


@pytest.mark.parametrize(
    ("name", "code"), [("Failure", 1), ("UserError", 2), ("GateFailed", 3), ("Interrupted", 75)]
)
def test_an_error_keeps_its_kind_and_its_message(name, code, monkeypatch, capsys):
    def run(request):
        raise getattr(errors, name)("The cause.")

    monkeypatch.setattr("tputrain.actions.export.run", run)
    outcome = command("export")
    assert (outcome.code, outcome.out) == (code, "")
    assert outcome.err.removeprefix("Error: ") == "The cause.\n"

    prepare_child(monkeypatch, FAILING_EXPORT)
    with pytest.raises(getattr(tputrain, name), match=r"^The cause\.$"):
        tputrain.export(model_dir=name)
    assert "Traceback" not in capsys.readouterr().err


def prepare_child(monkeypatch, code):
    """Runs `code` in the API's child process, before it takes a request."""
    start = child._START.replace(
        "import tputrain.worker", f"exec({code!r}); import tputrain.worker"
    )
    monkeypatch.setattr(child, "_START", start)
