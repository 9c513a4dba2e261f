"""Guesses which other models a model's code may call, without running it.

A reload switches a caller and the models that it calls together. The core learns of calls as they
happen, but the first reload may come before the first call. So the words in the code that could be
names of models, its *mentions*, stand in until then.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import Final

from shoal.config.model import Config
from shoal.config.sections.platforms import runs_python
from shoal.scheduler.store.files.listing import ModelListing, is_within

MAX_FILES: Final = 256  # The files nearest to the top of the model's folder are read first.
MAX_FILE_BYTES: Final = 1 << 20
MAX_TOTAL_BYTES: Final = 8 << 20
MAX_MENTIONS = 2000

_CALL: Final = "InferenceRequest"
_NAMED: Final = re.compile(r"""model_name["']?\s*[=:]\s*["']([^"'/\n]{1,128})["']""")
_QUOTED: Final = re.compile(r"""["']([\w.+@-]{1,128})(?=["'])""")
_WORD: Final = re.compile(r"[\w.+@-]{1,128}")


def find_mentions(config: Config, listing: ModelListing) -> tuple[str, ...] | None:
    """The words in a model's code and parameters that may name models. None if it calls none."""
    if not (runs_python(config) or config["default_model_filename"].endswith(".py")):
        return None
    texts = list(_code(listing))
    if not any(_CALL in text for text in texts):
        return None
    texts.sort(key=lambda text: _CALL not in text)
    values = [one.get("string_value", "") for one in config["parameters"].values()]
    # The likeliest patterns come first, so that a long list of words in the code, such as a
    # vocabulary, cannot crowd out the real names.
    searches = chain(
        ((_NAMED, text) for text in texts),
        ((_WORD, value) for value in sorted(values, key=len)),
        ((_QUOTED, text) for text in texts),
    )
    found: set[str] = set()
    for pattern, text in searches:
        # No one text may take more than half of the room that is left.
        limit = (len(found) + MAX_MENTIONS) // 2
        for match in pattern.finditer(text):
            if len(found) >= limit:
                break
            found.add(match[match.lastindex or 0])
    return tuple(sorted(found))


def _code(listing: ModelListing) -> Iterator[str]:
    """Yield the text of the model's own Python files, leaving out those of its environment."""
    environment = listing.environment
    names = {
        path: name
        for view in listing.views.values()
        for name, path in view.items()
        if name.endswith(".py")
        and path in listing.tree.files
        and not (environment and is_within(path, environment))
    }
    left_bytes = MAX_TOTAL_BYTES
    for path in sorted(names, key=lambda path: (names[path].count("/"), names[path]))[:MAX_FILES]:
        with suppress(OSError), open(path, "rb") as file:
            content = file.read(min(MAX_FILE_BYTES, left_bytes))
            left_bytes -= len(content)
            yield content.decode(errors="replace")
