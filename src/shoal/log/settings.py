"""The logging settings that can change while the server runs, under Triton's names for them."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from shoal.config.server.settings import LogFormat, Settings


class LogSettings(Struct, frozen=True):
    """The settings in force, as the logging API reports them."""

    log_file: str = ""
    log_info: bool = True
    log_warning: bool = True
    log_error: bool = True
    log_verbose_level: int = 0
    log_format: LogFormat = "default"

    @classmethod
    def of(cls, flags: Settings) -> "LogSettings":
        switches = (flags.log_info, flags.log_warning, flags.log_error)
        return cls(flags.log_file, *switches, flags.log_verbose, flags.log_format)

    def changed(self, change: "LogChange") -> "LogSettings":
        return msgspec.structs.replace(self, **change.given())


class LogChange(Struct, frozen=True):
    """A change made through the logging API. None leaves a setting as it is."""

    log_info: bool | None = None
    log_warning: bool | None = None
    log_error: bool | None = None
    log_verbose_level: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    log_format: LogFormat | None = None

    def given(self) -> dict[str, object]:
        values = msgspec.structs.asdict(self)
        return {name: value for name, value in values.items() if value is not None}

    def then(self, later: "LogChange") -> "LogChange":
        """One change that has the effect of this one followed by `later`."""
        return msgspec.structs.replace(self, **later.given())

    def applied_to(self, flags: Settings) -> Settings:
        """`flags` with this change made. The flag for `log_verbose_level` is `log_verbose`."""
        names = {name.removesuffix("_level"): value for name, value in self.given().items()}
        return msgspec.structs.replace(flags, **names)
