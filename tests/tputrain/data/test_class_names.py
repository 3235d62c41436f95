import pytest

from hparams.errors import UserError
from tputrain.data.class_names import read_class_names

pytestmark = pytest.mark.any_stack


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
    "text, message",
    [
        (None, "no file"),
        ("\n", "no classes"),
        ("a\0b", "not plain text"),
        ('["a",\n"b"', "line 2"),
        ('["a", null]', "must hold names"),
        ('{"1": "a", "2": "b"}', "no name for class 0"),
    ],
)
def test_mistakes(tmp_path, text, message):
    if text:
        (tmp_path / "names").write_text(text)
    with pytest.raises(UserError, match=message):
        read_class_names(str(tmp_path / "names"))


def test_a_first_line_like_a_header_is_refused_unless_the_file_is_json(tmp_path):
    (tmp_path / "names").write_text("Label\ncat")
    with pytest.raises(UserError, match="delete that line"):
        read_class_names(str(tmp_path / "names"))
    (tmp_path / "names").write_text('["label", "cat"]')
    assert read_class_names(str(tmp_path / "names")) == ["label", "cat"]
