"""The installed command, outside the checkout."""

import ast
import configparser
import importlib.metadata
import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from tests.conftest import ROOT, tputrain
from tpu_utils.installation import PACKAGES

SETUP = configparser.ConfigParser(interpolation=None)
SETUP.read(ROOT / "setup.cfg", encoding="utf-8")
OFFLINE = ("--no-deps", "--no-build-isolation", "--no-index")
PYTHONS = {"oldest": "3.10", "newest": "3.14"}
# A command that takes the network from what follows it. An install itself needs an index.
SANDBOX = shlex.split(os.environ.get("TPUTRAIN_TEST_SANDBOX", ""))


def call(*words, **options):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, **options).stdout


def requirements(*extras):
    """tputrain's own, and those of these extras."""
    lists = [SETUP["options"]["install_requires"]]
    lists += [SETUP["options.extras_require"][extra] for extra in extras]
    return [Requirement(line) for lines in lists for line in lines.strip().splitlines()]


def modules_of(distribution):
    try:
        files = importlib.metadata.files(distribution)
    except importlib.metadata.PackageNotFoundError:  # An extra that this stack lacks, such as JAX.
        return {distribution.replace("-", "_")}
    return {".".join(file.with_suffix("").parts).removesuffix(".__init__") for file in files}


def python_on_path(version):
    python = shutil.which(f"python{version}")
    if not python or subprocess.run([python, "-V"], capture_output=True).returncode:
        pytest.skip(f"needs python{version} on the PATH")
    return python


def package_files(root):
    paths = (path for name in PACKAGES for path in (root / name).rglob("*") if path.is_file())
    return {path.relative_to(root) for path in paths if "__pycache__" not in path.parts}


def assert_the_demo_learnt(demo):
    assert demo["test"]["acc_top1"] > 0.9
    assert demo["predictions"]
    assert all(row["class_name"] in row["file"] for row in demo["predictions"])


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "tests", "__pycache__", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine",
    [pytest.param("auto", marks=pytest.mark.demo), pytest.param("jax", marks=pytest.mark.jax)],
)
def test_the_demo_learns(tmp_path, engine):
    assert_the_demo_learnt(tputrain("demo", work_dir=tmp_path, engine=engine).json)


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_install_is_whole_and_runs_from_a_folder_with_its_own_models(source, tmp_path, origin):
    """Its requirements are this environment's."""
    pip, site, home = (sys.executable, "-m", "pip"), tmp_path / "site", tmp_path / "home"
    expected = package_files(source)
    if origin == "wheel":
        call(*pip, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source)
        (package,) = tmp_path.glob("*.whl")
    else:
        for words in ("init", "add .", "-c user.name=test -c user.email=test@test commit -m all"):
            call("git", *words.split(), cwd=source)
        package = f"git+{source.as_uri()}"
    call(*pip, "install", *OFFLINE, "--no-compile", "--target", site, package)
    shutil.rmtree(source)
    assert package_files(site) == expected and (site / "tputrain/reports/page.html").exists()

    # Decoys in the working folder, which is on the path too: behind the install, and ahead of the
    # checkout, so that the checkout cannot make up for a package that the install lacks.
    shutil.copytree(ROOT / "tests/released/format-1", home)
    for name in (path.parent.name for path in ROOT.glob("*/__init__.py")):
        (home / name).mkdir()
        (home / name / "__init__.py").write_text(f"raise SystemExit('the wrong {name}')")
    options = {"cwd": home, "env": os.environ | {"PYTHONPATH": f"{site}{os.pathsep}{home}"}}
    call(site / "bin/tputrain", "report", "--model_dir=run", "--data_dir=data", **options)
    assert "triangle" in (home / "run/report.html").read_text(encoding="utf-8")

    shutil.rmtree(site / "hparams")
    done = subprocess.run([site / "bin/tputrain", "--help"], capture_output=True, **options)
    assert b"the wrong hparams" in done.stderr


def test_the_list_of_packages_agrees_with_setup_and_the_tree():
    assert SETUP["options.packages.find"]["include"].split() == [f"{name}*" for name in PACKAGES]
    found = {path.parent.name for path in ROOT.glob("*/__init__.py")}
    assert found - {"tests", "benchmarks"} == set(PACKAGES)


def test_every_import_is_declared():
    provided = {"main", "__future__", *PACKAGES, *sys.stdlib_module_names}
    for requirement in requirements("s3", "heic", "jax", "serve", "onnx", "beam"):
        provided |= modules_of(requirement.name)

    imported = set()
    for path in package_files(ROOT):
        if path.suffix != ".py" or path.match("compiler/worker.py"):  # It has its own environment.
            continue
        for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                imported |= {start + alias.name for alias in node.names}
    # `google` is shared by many distributions, so a longer prefix may be what tells them apart.
    assert not {
        name
        for name in imported
        if not any(name.rsplit(".", cut)[0] in provided for cut in range(name.count(".") + 1))
    }


@pytest.mark.parametrize("name", ["tensorflow", "keras", "numpy", "jax"])
def test_no_install_takes_a_later_minor_version_than_the_tested_ones(name):
    (allowed,) = [each.specifier for each in requirements("jax") if each.name == name]
    lines = (ROOT / "constraints/current.txt").read_text(encoding="utf-8").splitlines()
    pins = [line.split()[0].split("==") for line in lines]
    newest = max(Version(version) for package, version in pins if package == name)
    assert newest in allowed
    assert f"{newest.major}.{newest.minor + 1}" not in allowed


def test_only_the_tested_range_of_pythons_is_allowed():
    allowed = SpecifierSet(SETUP["options"]["python_requires"])
    versions = list(allowed.filter(f"3.{minor}" for minor in range(100)))
    assert (versions[0], versions[-1]) == (PYTHONS["oldest"], PYTHONS["newest"])
    # Or CI would skip the unpinned install.
    assert f"python={PYTHONS['newest']} " in (ROOT / ".ci/run").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("age", PYTHONS)
def test_an_unpinned_install_trains(source, tmp_path, age):
    """Downloads the newest versions that this Python takes, as a user's `pip install .` does."""
    has_jax = age == "newest"  # JAX needs Python 3.11.
    venv = tmp_path / "venv"
    call(python_on_path(PYTHONS[age]), "-m", "venv", venv)
    package = f"{source}[jax]" if has_jax else source
    call(venv / "bin/pip", "install", "--quiet", "--no-compile", package, timeout=1200)
    call(venv / "bin/pip", "check")
    shutil.rmtree(source)

    def run(*words):
        return json.loads(call(*SANDBOX, venv / "bin/tputrain", *words, "--json", cwd=tmp_path))

    assert_the_demo_learnt(run("demo", "--work_dir=demo"))
    if has_jax:
        data = shutil.copytree(ROOT / "tests/released/format-1/data", tmp_path / "data")
        flags = ["--engine=jax", "--model_name=toy", "--epochs=1"]
        result = run("train", f"--data_dir={data}", "--model_dir=run", *flags)
        assert result["engine"] == "jax" and result["step"] > 0
    shutil.rmtree(venv)  # Gigabytes, which pytest would keep.
