"""Hides the secrets in URLs: a user name and password, and the query that holds a signature."""

import re

PLACEHOLDER = "REDACTED"

# In an HTTP URL, the user name may be an access token. In other URLs, such as
# hf://MODEL@REVISION, what comes before the @ is not secret.
_WEB_USER = re.compile(r"(https?://)[^\s/?]*@", re.IGNORECASE)
# A password may hold a slash that was not escaped. A number after the colon is a port.
_PASSWORD = re.compile(r"(://)[^\s/?:@\[]+:(?!\d+[/?])(?:[^\s/?]*|\S*?)@")
# A query ends at a space. Trailing punctuation belongs to the sentence around the URL.
_QUERY = r"\S*[^\s'\"`,.:;)\]}]"
_WEB_QUERY = re.compile(rf"(https?://[^\s?]*)\?{_QUERY}", re.IGNORECASE)
# In a bucket's path, a question mark may be a wildcard. A query starts with NAME=.
_OTHER_QUERY = re.compile(rf"(://[^\s?]*)\?[\w.-]+={_QUERY}")


def redact_text(text: str) -> str:
    """Replaces the secrets of every URL in the text with PLACEHOLDER."""
    for pattern in (_WEB_USER, _PASSWORD):
        text = pattern.sub(rf"\1{PLACEHOLDER}@", text)
    for pattern in (_WEB_QUERY, _OTHER_QUERY):
        text = pattern.sub(rf"\1?{PLACEHOLDER}", text)
    return text


def redact(value: str) -> str:
    """Redacts one value, such as a flag's value or a file name, whose URL may contain spaces."""
    if "://" not in value:
        return value
    escaped = re.sub(r"\s", "%20", value)
    redacted = redact_text(escaped)
    return value if redacted == escaped else redacted


def has_secret(value: str) -> bool:
    """Whether a flag's value, or a file's name, is a URL with a password or a query."""
    return redact(value) != value


def is_redacted(url: str) -> bool:
    """Whether a secret has been removed from the URL, so that it can no longer be fetched."""
    return f"://{PLACEHOLDER}@" in url or url.endswith(f"?{PLACEHOLDER}")
