"""Find the files that a result's experiment names, after they have been moved together."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress

from collsim.errors import SourceFile

# A comment and not a key, so that every release that reads format 1 can read the file.
_HOME = re.compile(r'^# Written in ("/.*")\. ', re.MULTILINE)
_SEARCHED_LENGTH = 32_768


def home_comment(folder: os.PathLike[str]) -> str:
    home = json.dumps(os.path.realpath(folder))
    return f"# Written in {home}. A file that is gone is sought where it lay relative to this one."


def present_path(path: str | os.PathLike[str], named_in: SourceFile) -> str:
    """`path` if it exists. Otherwise its counterpart, if that does."""
    path = os.fspath(path)
    match = _HOME.search(named_in.text, 0, _SEARCHED_LENGTH)
    if match and os.path.isabs(path) and not os.path.exists(path):
        with suppress(ValueError):  # the comment was edited
            here = os.path.realpath(os.path.dirname(named_in.name))
            moved = os.path.normpath(
                os.path.join(here, os.path.relpath(path, json.loads(match[1])))
            )
            return moved if os.path.exists(moved) else path
    return path
