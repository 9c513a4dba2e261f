"""Describes the settings to people: in `--help`, and in the tables of docs/operate/flags.md."""

import textwrap

import msgspec

from shoal.config.server.flags import OPTIONS, SETTINGS
from shoal.config.server.options import SWITCH, Option, Repeat
from shoal.config.server.settings import Settings
from shoal.config.server.triton_flags import UNSUPPORTED

_HELP_WIDTH = 80


def help_text() -> str:
    """The flags as `--help` shows them, below the command's own usage line."""
    introduction = (
        "Every flag can also be a variable (SHOAL_HTTP_PORT=8000) or a key in a TOML file "
        "(http-port = 8000). A flag beats a variable, which beats the file. Triton's other flags "
        "are accepted with a notice, or refused where passing over them would be unsafe."
    )
    lines = [_wrap(introduction, 0), "", "General:"]
    lines += ["  --help", _wrap("Show this text.", 6)]
    lines += ["  --config FILE", _wrap(OPTIONS["config"].help, 6)]
    for name, option in SETTINGS.items():
        if option.heading:
            lines += ["", f"{option.heading}:"]
        default = f" Default: {text}." if (text := _default(name)) else ""
        lines += [f"  {_usage(name)}", _wrap(_description(option).replace("`", "") + default, 6)]
    return "\n".join(lines) + "\n"


def reference_markdown() -> str:
    """The tables of docs/operate/flags.md."""
    lines = []
    for name, option in SETTINGS.items():
        if option.heading:
            lines += _table_start(option.heading, "Flag", "Default", "Meaning")
        default = f"`{text}`" if (text := _default(name)) else ""
        lines.append(_row(f"`{_usage(name)}`", default, _description(option)))
    for heading, refused in (("Triton flags without effect", False), ("Refused flags", True)):
        lines += _table_start(heading, "Flags", "Why")
        lines += [
            _row(", ".join(f"`--{name}`" for name in group.kinds), group.reason)
            for group in UNSUPPORTED
            if group.refused == refused
        ]
    return "\n".join(lines).lstrip() + "\n"


def _usage(name: str) -> str:
    return f"--{name} {SETTINGS[name].kind.placeholder}".rstrip()


def _description(option: Option) -> str:
    sentences = [option.help]
    if option.repeat is not Repeat.LAST_WINS:
        sentences.append("May be repeated.")
    if option.alias:
        value = "=true" if option.kind is SWITCH else ""
        sentences.append(f"Also written `--{option.alias}{value}`.")
    return " ".join(sentences)


def _default(name: str) -> str:
    """A setting's default as one would write it, or nothing if it is unset."""
    match msgspec.structs.asdict(Settings())[name.replace("-", "_")]:
        case bool(value):
            return "" if SETTINGS[name].kind is SWITCH else str(value).lower()
        case int(value) if value and value % 2**20 == 0:
            return f"{value // 2**20}MiB"
        case int(value):
            return str(value)
        case float(value):
            return f"{value:g}"
        case value:
            return str(value or "")


def _wrap(text: str, indent: int) -> str:
    wrapped = textwrap.fill(text, _HELP_WIDTH - indent, break_on_hyphens=False)
    return textwrap.indent(wrapped, " " * indent)


def _table_start(heading: str, *columns: str) -> list[str]:
    return ["", f"### {heading}", "", _row(*columns), "|---" * len(columns) + "|"]


def _row(*cells: str) -> str:
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"
