import ast
import graphlib
import pkgutil
import re
import subprocess
import sys

import pytest

import tputrain
from tests.conftest import ROOT
from tpu_utils import installation
from tputrain import cli

# Each part may import only those of a lower level.
LEVELS = {
    "main": 13,
    "tputrain.cli": 12,
    "tputrain.worker": 12,
    "tputrain.cli_help": 11,
    "tputrain.upstream": 11,
    "tputrain.commands": 10,
    "tputrain.checks": 9,
    "tputrain.model_comparison": 9,
    "tputrain.model_search": 9,
    "tputrain.serving": 8,
    "tputrain.reports": 8,
    "tputrain.jobs": 8,
    "tputrain.data": 7,
    "tputrain.console": 7,
    "tputrain.streams": 6,
    "tputrain.crashes": 6,
    "tputrain.api": 5,
    "training": 4,
    "input_pipeline": 3,
    "models": 3,
    "tpu_utils": 2,
    "hparams": 1,
}


def part_of(module):
    words = module.split(".")
    return ".".join(words[: 2 if words[0] == "tputrain" else 1])


def modules(part):
    """Each module's name, with the dotted names that it imports, wherever it does."""
    path = ROOT / part.replace(".", "/")
    for file in [*path.rglob("*.py"), *path.parent.glob(f"{path.name}.py")]:
        used = set()
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                used |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                used |= {f"{node.module}.{alias.name}" for alias in node.names}
        yield ".".join(file.relative_to(ROOT).with_suffix("").parts), used


def imports(part):
    return {part_of(name) for _, used in modules(part) for name in used} - {part}


@pytest.mark.parametrize("part", LEVELS)
def test_imports_point_one_way(part):
    assert not {name for name in imports(part) if LEVELS.get(name, 0) >= LEVELS[part]}
    assert part == "tputrain.cli" or "absl" not in imports(part)


def test_every_module_has_a_level_and_none_is_in_a_circle():
    graph = {name: used for package in installation.PACKAGES for name, used in modules(package)}
    assert {part_of(name) for name in graph} - {"tputrain.__init__"} <= set(LEVELS)
    edges = {
        name: {other if other in graph else other.rpartition(".")[0] for other in used}
        for name, used in graph.items()
    }
    graphlib.TopologicalSorter(edges).prepare()


def test_no_command_prints():
    for file in (ROOT / "tputrain/commands").rglob("*.py"):
        assert not re.search(r"\b(print|sys\.stdout|sys\.stderr)\b", file.read_text()), file


def test_no_module_would_replace_a_function_of_the_api():
    names = {module.name for module in pkgutil.iter_modules(tputrain.__path__)}
    assert not names & set(tputrain.__all__)


def test_the_api_imports_only_the_standard_library():
    assert imports("tputrain.api") - {"typing_extensions"} <= sys.stdlib_module_names


def test_hparams_has_no_tensorflow_and_no_files():
    assert not set(imports("hparams")) & {"tensorflow", "keras", "os", "pathlib", "io"}


def test_help_and_a_mistyped_flag_answer_without_tensorflow():
    script = (
        "import sys\nfrom tputrain import cli\n"
        f"assert not any(cli.main([name, '--help']) for name in {list(cli.COMMANDS)})\n"
        "assert cli.main(['train', '--model_dri=x']) == 2\n"
        "assert 'tensorflow' not in sys.modules\n"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean: model_dir" in done.stderr


def source_calls():
    """Each call in the source, with its file."""
    for package in installation.PACKAGES:
        for file in (ROOT / package).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Call):
                    yield file.relative_to(ROOT).as_posix(), node


def test_every_warning_has_a_code_and_every_code_is_snake_case():
    for file, call in source_calls():
        is_plain_warning = isinstance(call.func, ast.Attribute) and call.func.attr == "warning"
        assert not is_plain_warning or file == "hparams/errors.py", (file, call.lineno)
        for keyword in call.keywords:
            if keyword.arg == "code" and isinstance(getattr(keyword.value, "value", None), str):
                assert re.fullmatch(r"[a-z][a-z0-9_]+", keyword.value.value), (file, call.lineno)
