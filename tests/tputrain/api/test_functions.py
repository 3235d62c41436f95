"""The API's functions, through real child processes."""

import inspect
import io
import json
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

import tputrain
from tests.conftest import ROOT
from tests.conftest import tputrain as command
from tests.runs import checkpoint, wait_for
from tests.tputrain.api.stand_ins import refused
from tpu_utils import checkpoints
from tputrain import cli
from tputrain.api import results
from tputrain.data.shapes import draw_folder

RELEASE = ROOT / "tests/released/a28edab"
IMAGE = RELEASE / "images/validation/cross/0000.png"
UNTOUCHED = """
import logging, os, signal, sys
from PIL import Image
def state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    loggers = sorted(logging.root.manager.loggerDict), logging.root.handlers[:]
    return dict(os.environ), sys.path[:], handlers, loggers, Image.MAX_IMAGE_PIXELS
before, modules = state(), set(sys.modules)
import tputrain
try:
    tputrain.train()
except tputrain.UserError as error:
    print(error.code)
assert state() == before
loaded = {name.partition(".")[0] for name in set(sys.modules) - modules}
others = {name for name in loaded - sys.stdlib_module_names if not name.startswith("_")}
assert others == {"tputrain"}, others
"""


def test_importing_and_calling_leave_the_caller_as_it_was():
    done = subprocess.run(
        [sys.executable, "-c", UNTOUCHED], cwd=ROOT, capture_output=True, text=True
    )
    assert done.stdout == "missing_flag\n", done.stderr
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_each_commands_flags_are_a_functions_documented_keywords(name):
    function = getattr(tputrain, name.replace("eval", "evaluate"))
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name for each in parameters if each.kind is each.KEYWORD_ONLY}
    assert keywords - {"on_metrics"} == {
        flag for flag, field in cli.COMMANDS[name].fields().items() if field.kw_only
    }
    assert all(f"    {keyword}: " in function.__doc__ for keyword in keywords)


@pytest.mark.parametrize(
    "keywords",
    [{"batch_size": 0}, {"engine": "tpu"}, {"hparam_str": ["train.seed=1", "a.b=1"]}],
    ids=str,
)
def test_a_mistake_raises_the_commands_message(keywords):
    with pytest.raises(tputrain.UserError) as raised:
        tputrain.preflight(tpu_type="v4-8", **keywords)
    outcome = command("preflight", tpu_type="v4-8", **keywords)
    assert (outcome.error, outcome.refusal) == (f"Error: {raised.value}\n", raised.value.code)
    assert pickle.loads(pickle.dumps(raised.value)).code == raised.value.code


def test_a_result_has_the_warnings_with_their_codes(tmp_path):
    draw_folder(str(tmp_path / "photos"), per_class=5, side=8)
    for path in sorted(tmp_path.glob("photos/cross/*"))[1:]:  # Too few for every split.
        path.unlink()
    result = tputrain.convert(input=tmp_path / "photos", data_dir=tmp_path / "data")
    outcome = command("convert", input=tmp_path / "photos", data_dir=tmp_path / "other")
    assert outcome.warnings and [warning.code for warning in result.warnings] == outcome.warnings


def test_a_value_of_the_wrong_type_is_named():
    with refused("bad_flag_value", "epochs.*'5'"):
        tputrain.train(model_dir="run", epochs="5")


def test_a_loaded_model_answers_alike_for_every_form_of_an_image(tmp_path, monkeypatch):
    (expected,) = command("predict", IMAGE, export_dir=RELEASE / "export", top_k=2).json[
        "predictions"
    ]
    image = Image.open(IMAGE)
    pixels, sideways, exif = np.asarray(image), io.BytesIO(), Image.Exif()
    exif[274] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(sideways, "PNG", exif=exif)
    forms = [
        IMAGE,
        str(IMAGE),
        io.BytesIO(IMAGE.read_bytes()),
        IMAGE.read_bytes(),
        image,
        image.convert("RGBA"),
    ]
    forms += [Image.open(sideways), pixels, pixels / 255, pixels.transpose(2, 0, 1).astype(int)]
    export = tmp_path / "export"
    export.symlink_to(RELEASE / "export")
    with tputrain.load(export) as model:
        export.unlink()  # It is not read again.
        assert model.class_names == ["circle", "cross", "square", "triangle"]
        answers = [*model.predict(forms, top_k=2), *model.predict(np.stack([pixels] * 2), top_k=2)]
        monkeypatch.chdir(IMAGE.parent)
        answers += [*model.predict(IMAGE.name, top_k=2), *model.predict(pixels, top_k=2)]
        assert len(answers) == len(forms) + 4
        for answer in answers:
            assert (answer.class_id, answer.top_k[1].class_name) == (
                expected["class"],
                expected["top_k"][1]["class_name"],
            )
            assert answer.probability == pytest.approx(expected["probability"], abs=1e-6)

        assert [bool(row.error) for row in model.predict([b"text", IMAGE])] == [True, False]
        with refused("no_readable_image", "gone.jpg"):
            model.predict(["gone.jpg"])
        with refused("bad_image_array", r"images\[1\]"):
            model.predict([IMAGE, None])
        with refused("unknown_pixel_range", r"images\[0\]"):
            model.predict((pixels / 255 - 0.45) / 0.22)
        dark = pixels[..., 0].astype(np.uint16) * 4
        assert len({row.probability for row in model.predict([dark, Image.fromarray(dark)])}) == 1
        mine = type("Mine", (), {"__module__": "__main__"})
        monkeypatch.setattr(sys.modules["__main__"], "Mine", mine, raising=False)
        with refused("unsupported_argument"):
            model.predict([mine()])
        assert model.predict(IMAGE)[0].class_id == expected["class"]
    with refused("model_closed"):
        model.predict(IMAGE)


LONG_RUN = """
import sys, tputrain
try:
    tputrain.train(data_dir=sys.argv[1], model_dir=sys.argv[2], model_name="toy", epochs=1e5,
                   engine="strategy", hparam_str="data.augname=None,eval.every_steps=0")
except tputrain.Interrupted as error:
    print(error)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_interrupting_or_killing_the_caller_saves_a_checkpoint(shapes, tmp_path, number):
    run, log = tmp_path / "run", tmp_path / "log"
    with log.open("w") as stream:
        caller = subprocess.Popen(
            [sys.executable, "-c", LONG_RUN, shapes / "data", run],
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=stream,
            start_new_session=True,
        )
    try:
        wait_for((run / "model.ckpt-100.index").exists, caller)
        assert "CPU" in log.read_text()  # The log is shown while it runs.
        os.killpg(caller.pid, number)  # As a terminal and Jupyter do.
        printed = caller.communicate(timeout=120)[0].decode()
    finally:
        caller.kill()
    wait_for(lambda: not (run / ".claim").exists())
    step = max(checkpoints.steps(str(run)))
    assert (f"step {step}" in printed) == (number == signal.SIGINT)
    limit = f"train.max_steps={step + 1}"
    resumed = command("train", model_dir=run, engine="strategy", hparam_str=limit)
    assert resumed.json["step"] == step + 1
    assert checkpoint(run)["global_step"] == step + 1


def test_a_results_attributes_are_the_released_json_keys():
    recorded = json.loads((RELEASE / "answers.json").read_text())
    scores = results.Scores.from_json(recorded["eval-multi"]["json"])
    new, old = scores.to_json(), dict(recorded["eval-multi"]["json"])
    for new_row, old_row in zip(new["per_class"], old.pop("per_class"), strict=True):
        assert new_row.items() >= old_row.items()
    assert new.items() >= old.items()
    assert scores.per_class[0].class_name == "circle" and scores.num_seen is None
    found = results.Predictions.from_json(recorded["predict"]["json"])
    assert found.to_json() == recorded["predict"]["json"]
    assert found[0].class_id == recorded["predict"]["json"]["predictions"][0]["class"]


def test_results_show_as_tables_in_which_names_stay_text():
    rows = [{"file": "<script>", "class": 1, "class_name": "a&b", "probability": 0.123456}] * 51
    table = results.Predictions.from_json({"predictions": rows})._repr_html_()
    assert table.count("<td>&lt;script&gt;</td><td>1</td><td>a&amp;b</td><td>0.1235</td>") == 50
    assert "and 1 more" in table and "<script>" not in table
    page = results.Page.from_json({"path": "a.html", "html": '<p id="x">'})
    assert 'srcdoc="&lt;p id=&quot;x&quot;&gt;"' in page._repr_html_()
    assert "html" not in page.to_json()
