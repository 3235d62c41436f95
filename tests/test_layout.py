import ast
import re
import subprocess
import sys

import pytest

from commands import cli
from tests.conftest import ROOT

pytestmark = pytest.mark.any_stack

LEVELS = {"main": 7, "commands": 6, "serving": 5, "training": 4, "input_pipeline": 3, "models": 3}
LEVELS |= {"tpu_utils": 2, "hparams": 1}


def imports(package):
    for path in [*(ROOT / package).rglob("*.py"), *ROOT.glob(f"{package}.py")]:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.split(".")[0]


@pytest.mark.parametrize("package", LEVELS)
def test_imports_point_one_way(package):
    used = set(imports(package)) - {package}
    assert used and not {name for name in used if LEVELS.get(name, 0) >= LEVELS[package]}
    assert package == "commands" or "absl" not in used


def test_hparams_has_no_tensorflow_and_no_files():
    assert not set(imports("hparams")) & {"tensorflow", "keras", "os", "pathlib", "io"}


def test_help_and_a_mistyped_flag_answer_without_tensorflow():
    script = (
        "import sys, main\n"
        f"assert not any(main.main([name, '--help']) for name in {list(cli.COMMANDS)})\n"
        "assert main.main(['train', '--model_dri=x']) == 2\n"
        "assert 'tensorflow' not in sys.modules\n"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Did you mean: model_dir" in done.stderr


def test_the_docs_link_to_files_that_exist_and_use_real_flags():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        text = page.read_text(encoding="utf-8").replace("\\\n", "")
        for target in re.findall(r"[\w`]\]\((?!http|#)([^)#]+)", text):
            assert (page.parent / target).exists(), (page.name, target)
        for name, rest in re.findall(r"^\s*tputrain (\w+)([^#\n]*)", text, re.MULTILINE):
            if name in cli.COMMANDS:
                known = set(cli.parse([name]).flags)
                used = set(re.findall(r" --(\w+)", rest))
                assert used <= known | {f"no{flag}" for flag in known}, (page.name, rest)
