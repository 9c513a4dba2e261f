"""Turns one GPU's counters and states into faults, each reported when it begins."""

from typing import Final

import pynvml

from shoal.ipc.messages.gpu_monitor import DeviceFault
from shoal.workers.gpu_monitor.nvml import Handle, optional

COOLING_CELSIUS: Final = 5  # How far below the limit a hot GPU must get to be cool again.

_ECC: Final = (
    ("ecc", pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, "uncorrectable"),
    ("ecc-corrected", pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, "corrected"),
)


class Symptoms:
    """A value that NVML withholds changes nothing."""

    def __init__(self, uuid: str, max_celsius: int, faults: list[DeviceFault]) -> None:
        self.lasting: dict[str, str] = {}  # The text of each condition that holds, by its kind.
        self._uuid = uuid
        self._max_celsius = max_celsius
        self._faults = faults
        self._counts: dict[str, int] = {}

    def examine(self, handle: Handle, celsius: int | None) -> None:
        for kind, error_type, adjective in _ECC:
            count = optional(
                pynvml.nvmlDeviceGetTotalEccErrors, handle, error_type, pynvml.NVML_VOLATILE_ECC
            )
            if count is not None and (rise := self._rise(kind, count)):
                self._report(kind, f"{rise} new {adjective} ECC error(s)")
        if rows := optional(pynvml.nvmlDeviceGetRemappedRows, handle):
            self._examine_rows(*rows)
        if celsius is not None:
            self._examine_heat(handle, celsius)

    def note(self, kind: str, holds: bool, text: str = "") -> bool:
        """Return whether the condition begins now."""
        begins = holds and kind not in self.lasting
        if begins:
            self._report(kind, text)
        if holds:
            self.lasting[kind] = text
        else:
            self.lasting.pop(kind, None)
        return begins

    def _examine_rows(self, corrected: int, uncorrected: int, pending: int, failed: int) -> None:
        rise = self._rise("remap", corrected + uncorrected)
        text = "a row of its memory is to be remapped at the next reset"
        if not self.note("remap", bool(pending), text) and rise:
            self._report("remap", f"{rise} more row(s) of its memory have been remapped")
        self.note("remap-failure", bool(failed), "a row of its memory could not be remapped")

    def _examine_heat(self, handle: Handle, celsius: int) -> None:
        self._max_celsius = self._max_celsius or optional(
            pynvml.nvmlDeviceGetTemperatureThreshold,
            handle,
            pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN,
        )
        if limit := self._max_celsius:
            cooling = "temperature" in self.lasting and celsius > limit - COOLING_CELSIUS
            text = f"it is at {celsius} °C, and the limit is {limit} °C"
            self.note("temperature", celsius >= limit or cooling, text)

    def _rise(self, kind: str, count: int) -> int:
        """What was counted before the first look is not news. A reset lowers a count."""
        before, self._counts[kind] = self._counts.get(kind, count), count
        return max(count - before, 0)

    def _report(self, kind: str, text: str) -> None:
        self._faults.append(DeviceFault(self._uuid, kind, text))
