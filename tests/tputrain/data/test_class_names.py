import pytest

from tests.conftest import raises
from tputrain.data.class_names import read_class_names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "[x] é\r\n\r\n b, c \r\n",
        '["[x] é", "b, c"]',
        '{"1": "b, c", "0": "[x] é"}',
        '{"b, c": 1, "[x] é": 0}',
        '{"0": ["n01", "[x] é"], "1": ["n02", "b, c"]}',
    ],
)
def test_every_form_gives_the_same_names(tmp_path, text, encoding):
    (tmp_path / "names").write_bytes(text.encode(encoding))
    assert read_class_names(str(tmp_path / "names")) == ["[x] é", "b, c"]


@pytest.mark.parametrize(
    "text, code",
    [
        (None, "no_such_file"),
        ("\n", "bad_class_names"),
        ("a\0b", "not_plain_text"),
        ('["a",\n"b"', "bad_json"),
        ('["a", null]', "bad_class_names"),
        ('{"1": "a", "2": "b"}', "missing_class_name"),
    ],
)
def test_mistakes(tmp_path, text, code):
    if text:
        (tmp_path / "names").write_text(text)
    with raises(code):
        read_class_names(str(tmp_path / "names"))


def test_a_first_line_like_a_header_is_refused_unless_the_file_is_json(tmp_path):
    (tmp_path / "names").write_text("Label\ncat")
    with raises("ambiguous_header"):
        read_class_names(str(tmp_path / "names"))
    (tmp_path / "names").write_text('["label", "cat"]')
    assert read_class_names(str(tmp_path / "names")) == ["label", "cat"]
