"""`shoal systemd install`: writes the units, with this installation's paths."""

import argparse
import ipaddress
import os
import pwd
import re
import socket
import stat
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib import resources
from itertools import combinations
from pathlib import Path
from typing import Final

import shoal
from shoal.config.server.flag_sources import from_file
from shoal.config.server.flags import file_options
from shoal.config.server.settings import Settings
from shoal.errors import ShoalError
from shoal.frontend.sockets.services import service_ports

_USER: Final = "shoal"
_UNITS: Final = (
    "shoal-scheduler.service",
    "shoal-frontend.service",
    "shoal.socket",
    "shoal.target",
)
_UNIT_FOLDER: Final = Path("etc/systemd/system")
_SYSUSERS: Final = Path("etc/sysusers.d/shoal.conf")
_SETTINGS: Final = Path("etc/shoal/shoal.toml")
_STATE_FOLDER: Final = Path("/var/lib/shoal")  # systemd makes the service's user its owner.
_TEMPLATE_COMMAND: Final = "/usr/bin/env shoal"
# The folders that each sandboxing setting of the units hides from the services.
_HIDDEN_BY_SETTING: Final = {
    "ProtectHome": ("/home", "/root", "/run/user"),
    "PrivateTmp": ("/tmp", "/var/tmp"),
}
_NEXT_STEPS: Final = """Next:
  systemd-sysusers
  systemctl daemon-reload
  systemctl enable --now shoal.target
A server that is running takes up the new files at `systemctl restart shoal.target`."""


def run(parser: argparse.ArgumentParser, argv: Sequence[str]) -> int:
    _add_arguments(parser)
    options = parser.parse_args(argv)
    root: Path = options.root.absolute()
    has_settings = os.path.lexists(root / _SETTINGS)
    settings = _read_settings(root / _SETTINGS) if has_settings else Settings()
    command = _command()
    files = {_UNIT_FOLDER / name: unit_text(name, command, settings) for name in _UNITS}
    files[_SYSUSERS] = _template("shoal.sysusers")
    if not has_settings:
        files[_SETTINGS] = _template("shoal.toml")
    if options.print:
        print("\n".join(f"# {root / path}\n{text}" for path, text in files.items()), end="")
    else:
        for path, text in files.items():
            _write(root / path, text)
            print(f"wrote {root / path}")
        if has_settings:
            print(f"kept {root / _SETTINGS}")
        print(_NEXT_STEPS)
    places = [sys.prefix, sys.base_prefix, sys.executable, *shoal.__path__]
    for warning in access_warnings(map(Path, [*places, *settings.model_repository])):
        print(f"shoal: warning: {warning}", file=sys.stderr)
    return 0


def _add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    summary = "Write the units, the user's entry and, unless there is one, /etc/shoal/shoal.toml"
    install = parser.add_subparsers(required=True, dest="action").add_parser(
        "install", help=summary, description=summary, allow_abbrev=False
    )
    install.add_argument(
        "--root", type=Path, default=Path("/"), metavar="DIR", help="write under DIR, not under /"
    )
    install.add_argument(
        "--print", "--dry-run", action="store_true", help="print the files, and write nothing"
    )


def unit_text(name: str, command: Sequence[str], settings: Settings) -> str:
    """Fill in a unit's template with the command that runs Shoal, and with the ports."""
    text = _template(name).replace(_TEMPLATE_COMMAND, " ".join(map(_quoted, command)))
    if name.endswith(".socket"):
        lines = "".join(f"{line}\n" for line in _socket_lines(settings))
        text = re.sub(r"(?m)(^ListenStream=.*\n)+", lambda _: lines, text)
    return text


def access_warnings(paths: Iterable[Path]) -> list[str]:
    """Return a warning for each folder that would keep the services from reading these paths."""
    warnings: dict[Path, str] = {}
    for given in paths:
        for path in (given.absolute(), Path(os.path.realpath(given))):
            for folder, reason in _blocking_folder(path):
                warnings.setdefault(folder, f"the services cannot reach {path}: {reason}")
    return list(dict.fromkeys(warnings.values()))


def _blocking_folder(path: Path) -> Iterator[tuple[Path, str]]:
    """Yield the first folder, if any, that keeps the services from `path`, with the reason."""
    for setting, folders in _HIDDEN_BY_SETTING.items():
        for folder in filter(path.is_relative_to, map(Path, folders)):
            yield folder, f"{setting} hides {folder}; put it elsewhere, such as in /opt"
            return
    for part in (*reversed(path.parents), path):
        if part != _STATE_FOLDER and not _user_can_enter(part):
            yield part, f"{part} is closed to the user {_USER}; change its mode or its group"
            return


def _user_can_enter(path: Path) -> bool:
    try:
        status = path.stat()
    except OSError:  # The folder may be created later.
        return True
    bit = stat.S_IXOTH
    with suppress(KeyError):  # The user may not exist yet.
        user = pwd.getpwnam(_USER)
        if status.st_uid == user.pw_uid:
            bit = stat.S_IXUSR
        elif status.st_gid in os.getgrouplist(_USER, user.pw_gid):
            bit = stat.S_IXGRP
    return bool(status.st_mode & bit)


def _template(name: str) -> str:
    return (resources.files("shoal.cli") / "units" / name).read_text(encoding="utf-8")


def _read_settings(file: Path) -> Settings:
    """Read only the settings that the units need. Others may name files that do not exist yet."""
    options = file_options()
    needed = r"(allow-|reuse-)?(http|grpc|metrics)(-address|-port)?|http-use-ssl(-mutual)?"
    values: dict[str, object] = {}
    mentions = list(from_file(file, options))
    for mention in mentions:
        try:
            if re.fullmatch(needed, mention.spelling):
                value = options[mention.spelling].kind.read(mention.texts[-1])
                values[mention.spelling.replace("-", "_")] = value
            elif mention.spelling == "http-restricted-api":  # It may keep gRPC off.
                values["http_restricted_api"] = tuple(mention.texts)
            elif mention.spelling in ("model-repository", "model-store"):
                values["model_repository"] = tuple(
                    str(mention.folder / one) for one in mention.texts
                )
        except ShoalError as error:
            raise ShoalError(f"{mention.origin}: {error.message}") from None
    if any("grpc" in mention.spelling for mention in mentions):  # As in `read_settings`.
        values.setdefault("allow_grpc", True)
    return Settings(**values)  # type: ignore[arg-type]


def _command() -> list[str]:
    """The command that runs this installation of Shoal: its script, or else `python -m`."""
    script = Path(sysconfig.get_path("scripts"), "shoal")
    in_this_environment = Path(shoal.__file__).is_relative_to(sys.prefix)
    if os.access(script, os.X_OK) and (in_this_environment or sys.prefix != sys.base_prefix):
        return [str(script)]
    return [sys.executable, "-P", "-m", "shoal"]


def _quoted(word: str) -> str:
    """Quote one word of an `ExecStart=` line.

    A `$` needs no escaping: only the program's path can contain one, and systemd expands none
    there.
    """
    if not word.isprintable() or re.search(r"""["'\\]""", word):
        raise ShoalError(
            f"systemd cannot run {word!r}, for its quote, backslash or control character; "
            "install Shoal somewhere else, such as /opt/shoal"
        )
    word = word.replace("%", "%%")
    return word if re.fullmatch(r"[\w/.%-]+", word, re.ASCII) else f'"{word}"'


def _socket_lines(settings: Settings) -> list[str]:
    """The lines of shoal.socket that open the ports of the services that are on."""
    served = {name: one for name, one in service_ports(settings).items() if one.served}
    if not served:
        raise ShoalError(
            "allow-http, allow-grpc and allow-metrics are all off: there is nothing to serve"
        )
    lines = [
        f"ListenStream={_endpoint(name, one.address, one.port)}" for name, one in served.items()
    ]
    for first, second in combinations(served, 2):
        if served[first].port == served[second].port:
            raise ShoalError(f"{first}-port and {second}-port are the same; change one")
    return [*lines, "ReusePort=yes"] if any(one.reuse for one in served.values()) else lines


def _endpoint(service: str, host: str, port: int) -> str:
    if not port:
        raise ShoalError(f"{service}-port is 0, but shoal.socket needs a fixed port")
    address, percent, interface = host.partition("%")
    try:
        if ipaddress.ip_address(address).version == 6:
            return f"[{address}]:{port}{percent * 2}{interface}"
    except ValueError:  # It is a host name, and systemd accepts only addresses.
        try:
            address = socket.gethostbyname(host)
        except (OSError, UnicodeError) as error:
            raise ShoalError(f"cannot find the {service} address {host!r}: {error}") from error
    return f"{address}:{port}"


def _write(path: Path, text: str) -> None:
    """Replace a file atomically, and make it readable by the service whatever the umask."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    umask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    except OSError as error:
        with suppress(OSError):
            draft.unlink()
        hint = "; run this as root, or give --root=DIR or --print"
        raise ShoalError(
            f"cannot write {path}: {error.strerror}{hint * isinstance(error, PermissionError)}"
        ) from error
    finally:
        os.umask(umask)
