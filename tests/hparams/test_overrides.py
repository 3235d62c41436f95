import codecs
import dataclasses

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from hparams import Config, overrides
from hparams.errors import UserError
from tests.conftest import raises
from tputrain import cli
from tputrain.commands.common import settings

WORDS = st.text("abcXYZ019_-./é", min_size=1).filter(lambda word: word.lower() != "none")
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "train.lr_base": st.floats(0, 1e6),
        "train.batch_size": st.integers(1, 10**6),
        "data.flip": st.booleans(),
        "train.varsexp": st.none() | st.sampled_from([".*(a|b){1,2}", "x=y", "[0-9]+", "1e3"]),
        "data.class_names": st.lists(WORDS, min_size=2).map(tuple),
    },
)


@given(SETTINGS, st.sampled_from([",", ", ", " ,,"]), st.sampled_from(["=", " = "]))
def test_pairs_say_what_they_spell(settings, comma, equals):
    spelt = {k: "|".join(v) if isinstance(v, tuple) else v for k, v in settings.items()}
    text = comma.join(f"{key}{equals}{value}" for key, value in spelt.items())
    assert overrides.parse_pairs(text + comma) == settings


@given(SETTINGS, st.booleans())
def test_a_config_survives_yaml(settings, flow):
    config = overrides.apply(Config(), settings)
    content = yaml.safe_dump(dataclasses.asdict(config), default_flow_style=flow)
    assert overrides.apply(Config(), overrides.parse_yaml(content, "file")) == config


@given(st.sampled_from(list(overrides.KEYS)), st.text() | st.text("0123456789.e-|,=[]'"))
def test_any_value_is_typed_or_refused(key, value):
    try:
        result = overrides.parse_pairs(f"{key}={value}")[key]
    except UserError as error:
        assert error.code in ("bad_config_value", "bad_override", "unknown_name")
    else:
        spec = overrides.KEYS[key]
        assert result is None or isinstance(result, tuple if spec.is_list else spec.kind)


CLEAN = "train:\n  lr_base: 0.001\n  epochs: 6\ndata:\n  flip: false\n  class_names: [no, '007']\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        ("# Café\n" + CLEAN).encode("cp1252"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("  ", "\t").encode(),
        CLEAN.replace(": 6", ":\t6\t# six").encode(),
        CLEAN.replace(" ", "\xa0").encode(),
        f"---\n{CLEAN}---\n".encode(),
        f"---\n# Mine\n{CLEAN}eval:\n...\n".encode(),
        CLEAN.replace("0.001", "1e-3").replace("false", "Off").replace("'007'", "007").encode(),
        b"train.lr_base: '0.001'\ntrain.epochs: 6.0\ndata: {flip: no, class_names: no|007}",
        b'{"train": {"lr_base": 1E-3, "epochs": 6},\n'
        b'\t"data": {"flip": false, "class_names": ["no", "007"]}}',
    ],
)
def test_ordinary_spellings_of_yaml(content, tmp_path):
    (tmp_path / "My.YML").write_bytes(content)
    flags = cli.parse(["train", f"--hparam_str={tmp_path}/My.YML"]).request
    assert settings.user_overrides(flags) == {
        "train.lr_base": 0.001,
        "train.epochs": 6,
        "data.flip": False,
        "data.class_names": ("no", "007"),
    }


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("train:\n  epochs: 1\ntrain:\n  seed: 2\n", "line 3"),
        ("train.seed: 1\n---\ntrain.seed: 2\n", "---"),
        ("- train\n", "mine.yaml"),
        ("train: {epochs: [", "mine.yaml"),
        ("train: !!python/object/apply:os.getcwd []", "os.getcwd"),
    ],
)
def test_faulty_yaml(content, named):
    with raises("bad_yaml") as raised:
        overrides.parse_yaml(content, "mine.yaml")
    assert named in str(raised.value)


@pytest.mark.parametrize(
    ("text", "code", "named"),
    [
        ("train.epoch=3", "unknown_name", "train.epochs"),
        ("batch_size=3", "unknown_name", "train.batch_size or eval.batch_size"),
        ("train=3", "key_is_section", "train.KEY=VALUE"),
        ("train.epochs", "bad_override", "train.epochs"),
        ("train.epochs=3,train.seed", "bad_override", "train.seed=VALUE"),
        ("train.epochs=nan", "bad_config_value", "nan"),
        ("train.batch_size=2.5", "bad_config_value", "2.5"),
        ("data.flip=maybe", "bad_config_value", "maybe"),
        ("train.ema_decay=1", "bad_config_value", "[0, 1)"),
        ("train.optimizer=adamv", "unknown_name", "adam?"),
    ],
)
def test_faulty_pairs(text, code, named):
    with raises(code) as raised:
        overrides.parse_pairs(text)
    assert named in str(raised.value)


def nested_aliases(first, form):
    """Ten levels, each of nine aliases of the level before."""
    levels = [f"&a{i + 1} " + form % ", ".join([f"*a{i}"] * 9) for i in range(10)]
    return f"data:\n  class_names: [&a0 {first}, {', '.join(levels)}]"


@pytest.mark.parametrize(
    ("text", "code"),
    [
        (nested_aliases("[x]", "[%s]"), "yaml_too_large"),
        (nested_aliases("[]", "[%s]"), "yaml_too_large"),
        (nested_aliases("{x: y}", "{<<: [%s]}"), "yaml_too_large"),
        (f"data.class_names: [&a {'x' * 10_001}{', *a' * 1000}]", "yaml_too_large"),
        ("train: &a {x: *a}", "yaml_too_deep"),
        ("train: &a {<<: *a}", "yaml_too_deep"),
        ("data.class_names: &a [*a]", "yaml_too_deep"),
        ("train: " + "{a: " * 50 + "}" * 50, "yaml_too_deep"),
        ("- " * 5000, "yaml_too_deep"),
    ],
    ids=lambda text: text[:30],
)
def test_yaml_past_a_limit_is_refused(text, code):
    with raises(code):
        overrides.parse_yaml(text, "file")


def test_anchors_and_merges_work():
    text = "train: &both {<<: {isize: 1, batch_size: 8}, isize: &side 64}\n"
    text += "eval: {<<: *both, batch_size: 4}\ndata.ibase: *side"
    assert overrides.parse_yaml(text, "file") == {
        "train.isize": 64,
        "train.batch_size": 8,
        "eval.isize": 64,
        "eval.batch_size": 4,
        "data.ibase": 64,
    }
