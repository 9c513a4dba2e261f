"""Stop strings, for an engine that does not look for them."""

from collections.abc import Sequence


class Stops:
    """Passes text on up to the first stop string, holding back whatever might begin one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.found = False
        self._strings = strings
        self._held = ""

    def feed(self, text: str, last: bool = False) -> str:
        text, self._held = self._held + text, ""
        # The one that ends first, so that it makes no difference how the text is cut into pieces.
        spans = [(at + len(stop), at) for stop in self._strings if (at := text.find(stop)) >= 0]
        if spans:
            self.found = True
            return text[: min(spans)[1]]
        if last:
            return text
        start = min((_beginning(stop, text) for stop in self._strings), default=len(text))
        self._held = text[start:]
        return text[:start]


def _beginning(stop: str, text: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)
