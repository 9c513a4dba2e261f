"""Makes ONNX Runtime's error messages fit for a client to read."""

import re
from pathlib import Path
from typing import Final

_PARENTHESES: Final = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_LINE: Final = r"\.(?:cc|cpp|cu|cuh|h|hpp):\d+ "
_CPP_SIGNATURE: Final = rf"[^(]*(?:{_PARENTHESES}(?: const)?[^\s(]*)+(?: \[with .*?\](?= |$))?"
_NOISE: Final = re.compile(
    "|".join(
        (
            r"\[ONNXRuntimeError\] : \d+ : \w+ : ",
            r"Error in execution: ",
            r"Load model from .*? failed:",
            # A source location is a path and a C++ signature, or else a file and a function. The
            # failed condition that follows it is dropped too, because the text after that says
            # more.
            rf"(?:/\S+{_LINE}(?:{_CPP_SIGNATURE})?|\w+{_LINE}\S+) ?(?:.*? was false\. (?=\S))?",
        )
    )
)
_FAILED_NODE: Final = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:('.*?') Status Message: "
)


def plain_message(error: Exception, model_directory: Path) -> str:
    """The cause of `error`, without ONNX Runtime's source locations or the server's paths."""
    text = _NOISE.sub("", str(error)).replace(f"{model_directory}/", "")
    text = _FAILED_NODE.sub(r"\1 node \2: ", text).replace(" node '':", " node:")
    return " ".join(text.split())
