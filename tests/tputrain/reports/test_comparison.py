"""The report on three or more runs."""

import html
import json
import re
import shutil

import pytest
import yaml
from scipy.stats import binomtest

from tests.conftest import tputrain
from tputrain.reports import comparison, differing_settings
from training.run.folder import Run


@pytest.fixture
def copy(trained, tmp_path):
    """Copies the trained run, as if it had been given these keys."""

    def copied(name, **sections):
        folder = shutil.copytree(trained, tmp_path / name)
        config = yaml.safe_load((folder / "config.yaml").read_text())
        for section, keys in sections.items():
            config[section] |= keys
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        return folder

    return copied


def compare(*runs, exit_code=0, **flags):
    outcome = tputrain("report", *runs, **flags)
    assert outcome.code == exit_code, outcome.err
    result = json.loads(outcome.out)
    with open(result["path"], encoding="utf-8") as file:
        return result, file.read()


def scipy_interval(right, count):
    return pytest.approx(list(binomtest(right, count).proportion_ci(0.95, "wilson")), abs=1e-9)


def settings(page):
    rows = re.findall(r"<tr><td>([\w.]+)</td>(.*)", page.partition("Settings that differ")[2])
    return {key: re.findall("<div><bdi>(.*?)</bdi></div>", cells) for key, cells in rows}


def test_folders_of_one_name_are_told_apart():
    folders = ["/a/run", "/b/run", "/x/b/run", "/a/other", "gs://a/run"]
    assert len(set(comparison.short_names(folders))) == 5
    assert comparison.short_names(folders[:2] + folders[3:4]) == ["a/run", "b/run", "other"]


def test_scores_curves_and_settings(copy):
    one, two = copy("a/<i>"), copy("b/<i>", train={"batch_size": 8})
    rows = json.loads((two / "metrics.json").read_text())
    recorded = rows["evaluations"][-1]["acc_top1"]
    for row in rows["training"] + rows["evaluations"]:
        row["step"] *= 2  # Half the batch takes twice the steps to an epoch.
    (two / "metrics.json").write_text(json.dumps(rows))
    result, page = compare(model_dir=f"{one},{two},{copy('c')}")

    assert result["path"] == str(one / "comparison.html") and not (one / "report.html").exists()
    assert [run["name"] for run in result["runs"]] == ["a/<i>", "b/<i>", "c"] and "<i>" not in page
    assert result["warnings"] == [] and 'class="warning"' not in page
    for run in result["runs"]:
        assert (run["scores"]["acc_top1"], run["scores"]["num_seen"]) == (recorded, 0)
        assert set(run["intervals"]) == {"acc_top1", "acc_top5"}
        low, high = ends = run["intervals"]["acc_top1"]
        assert ends == scipy_interval(round(recorded * 103), 103)
        assert f"{recorded:.1%}<br><small>{low:.1%} to {high:.1%}" in page
    lines = re.findall(r'<polyline points="(.*?)"', page)
    assert len(lines) == 15 and lines[::3] == lines[1::3]
    # The evaluations came after 20 and 40 epochs.
    assert [point.split(",")[0] for point in lines[0].split()] == ["50.0", "100.0"]
    assert '100.0%" y="100%" dy="16" text-anchor="middle">40<' in page
    assert "<th>Top-5" not in page
    assert settings(page) == {"train.batch_size": ["16", "8", "16"]}
    assert not re.search(r'(src|href)="(?!data:)|<script', page)


def test_settings_that_had_no_effect_and_the_paths_of_a_runs_shards_are_not_listed(copy):
    probe = {"probe": "only", "ft_init_ckpt": "hf://a/b"}
    one = copy("one", train=probe | {"lr_base": 2}, data={"data_dir": "./shards/0123456789ab"})
    two = copy("two", train=probe | {"seed": 5}, data={"data_dir": "./shards/ba9876543210"})
    tuned = copy("tuned", train={"teacher_weight": 0.1}, data={"ram": 3})
    assert differing_settings.table([Run(one), Run(two)]) == {"train.seed": [["0"], ["5"]]}
    rows = differing_settings.table([Run(one), Run(tuned)])
    assert rows.keys() == {"train.lr_base", "train.ft_init_ckpt", "train.probe", "data.data_dir"}
    assert rows["train.lr_base"] == [["not used"], ["1.0"]]
    assert "shards" not in rows["data.data_dir"][0][0]


def test_each_reason_not_to_compare_is_given(copy, tmp_path):
    gone = copy("gone", data={"data_dir": str(tmp_path / "nowhere")})
    # Nothing records how this run's evaluations were made.
    shutil.rmtree(gone / "archive")
    rows = json.loads((gone / "metrics.json").read_text())
    for row in rows["evaluations"]:
        row["basis"] = None
    (gone / "metrics.json").write_text(json.dumps(rows))
    runs = copy("own"), copy("larger", eval={"isize": 40}), copy("seen", eval={"split": "train"})
    result, page = compare(*runs, gone, exit_code=2)
    expected = (
        ("run_not_scored", "gone"),
        ("different_eval_data", "own, larger versus seen"),
        ("different_eval_setup", "own versus larger"),
        ("evaluated_on_training_images", "160"),
    )
    # The first comes from evaluating `seen`, and the rest from the comparison.
    for (code, detail), warning in zip(expected, result["warnings"][1:], strict=True):
        assert warning["code"] == code and detail in warning["message"]
        assert warning["message"] in html.unescape(page)
    assert [bool(run["intervals"]) for run in result["runs"]] == [True, True, False, False]
    assert result["runs"][3]["scores"] is None and "nowhere" in settings(page)["data.data_dir"][3]
    assert page.count("<title>gone</title>") == 5 and "curves may not be comparable" in page


def test_a_folder_of_images_puts_runs_on_one_footing_and_a_part_has_no_interval(
    copy, shapes, tmp_path
):
    runs = copy("one"), copy("two", data={"data_dir": str(tmp_path / "nowhere")}), copy("three")
    result, _ = compare(*runs, data_dir=shapes / "images/validation", max_images=10)
    assert result["warnings"] == []
    assert [(r["scores"]["num_examples"], r["intervals"]) for r in result["runs"]] == [(10, {})] * 3
    assert tputrain("report", *runs, data_dir=tmp_path / "typo").refusal == "no_data"
    assert tputrain("report", model_dir=f"{runs[0]},{tmp_path}").refusal == "no_run"


def test_a_folder_with_a_comma_or_given_twice_is_one_run(copy, tmp_path):
    run = copy("lr=1,seed=2", data={"data_dir": str(tmp_path / "nowhere")})
    result, _ = compare(f"{run}/", model_dir=run)
    assert [warning["code"] for warning in result.pop("warnings")] == ["no_data"]
    assert result == {"path": str(run / "report.html"), "num_seen": None, "without_seen": None}
