import pytest

from hparams import urls


@pytest.mark.parametrize(
    "value, expected",
    [
        ("https://h/a.zip?sig=abc%3D&se=2030-01-01T00:00Z", "https://h/a.zip?REDACTED"),
        ("HTTP://h:80/a.zip?token", "HTTP://h:80/a.zip?REDACTED"),
        ("https://h/a.zip?name=a b.zip&sig=abc", "https://h/a.zip?REDACTED"),
        ("https://h:8443/a?user=me@example.com&sig=abc", "https://h:8443/a?REDACTED"),
        ("test=https://me:p@ss@h/a.zip", "test=https://REDACTED@h/a.zip"),
        ("https://token@h/a.zip?x=1", "https://REDACTED@h/a.zip?REDACTED"),
        ("s3://key:abc/def@bucket/a", "s3://REDACTED@bucket/a"),
        ("gs://bucket/a?X-Goog-Signature=abc", "gs://bucket/a?REDACTED"),
    ],
)
def test_secrets_are_replaced(value, expected):
    assert urls.redact(value) == expected and urls.has_secret(value)


@pytest.mark.parametrize(
    "value",
    [
        "https://h:8443/photos@2x.zip",
        "hf://gpt2@main",
        "data.data_dir=gs://bucket/a,data.splits.train.files=train-0000?-*,train.seed=1",
        "what is this?.jpg",
    ],
)
def test_other_values_stay(value):
    assert urls.redact(value) == value and not urls.has_secret(value)


def test_the_text_around_an_address_stays():
    text = "Line 2 has 'https://h/1.jpg?sig=abc', and (https://h/2.jpg?sig=def). Why?"
    expected = "Line 2 has 'https://h/1.jpg?REDACTED', and (https://h/2.jpg?REDACTED). Why?"
    assert urls.redact_text(text) == urls.redact_text(expected) == expected
