"""Recognition of URLs, and removal of their credentials from messages and records."""

import os
import re

_SCHEME = r"[a-zA-Z][a-zA-Z0-9+.-]+:"
_URL_START = re.compile(rf"({_SCHEME}:)*{_SCHEME}//")  # fsspec chains protocols with "::"
# A colon that no port follows starts a password, which may contain an unescaped "/" or "?".
_USER_INFO = re.compile(rf"({_SCHEME}//?)(?:[^/:@\[]*:(?!\d*/|:).*@|[^/?]*@)")
_URL_IN_TEXT = re.compile(rf"{_SCHEME}/\S*?(?=[:,)'\"]?(?:\s|$))")


def is_url(source: object) -> bool:
    """Return whether `source` is a string of the form protocol://address."""
    return isinstance(source, str) and bool(_URL_START.match(source))


def split_query(url: str) -> tuple[str, str]:
    """Split `url` before its query or fragment, either of which may be a token."""
    user_info = _USER_INFO.search(url)
    query = re.compile("[?#]").search(url, user_info.end() if user_info else 0)
    return (url[: query.start()], url[query.start() :]) if query else (url, "")


def format_source(source: str | os.PathLike[str]) -> str:
    """Return a path unchanged, and a URL without its user name, password and query.

    >>> format_source("https://me:secret@example.org/jets.root?token=secret")
    'https://example.org/jets.root'
    """
    text = os.fspath(source)
    return _remove_credentials(text) if is_url(text) else text


def redact_urls(message: str) -> str:
    """Remove the user name, password and query of every URL in `message`.

    >>> redact_urls("https:/me:secret@example.org/run?token=secret: is not a run")
    'https:/example.org/run: is not a run'
    """
    return _URL_IN_TEXT.sub(lambda url: _remove_credentials(url[0]), message)


def _remove_credentials(url: str) -> str:
    return _USER_INFO.sub(r"\1", split_query(url)[0])
