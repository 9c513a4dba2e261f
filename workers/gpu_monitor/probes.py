"""Runs the probes that the scheduler asks for, in child processes that are never waited for."""

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Final

import msgspec

from shoal.ipc.messages.gpu_monitor import DeviceProbed
from shoal.linux.stalls import RunningClock

MAX_RUNNING: Final = 4  # Each takes a CUDA context, of several hundred megabytes.
_VERDICT_BYTES: Final = 4096


class _Trial:
    """One child on one device."""

    def __init__(self, uuid: str, limit_s: float) -> None:
        self._uuid = uuid
        self._limit_s = limit_s
        self._clock = RunningClock()  # A freeze of the machine must not condemn the device.
        # It stays in the monitor's process group, and so ends with it.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "shoal.workers.gpu_monitor.trial"],
            stdout=subprocess.PIPE,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": uuid},
        )

    def result(self) -> DeviceProbed | None:
        status, pipe = self.process.poll(), self.process.stdout
        if status is None and self._clock.elapsed_s() < self._limit_s:
            return None
        assert pipe is not None
        with pipe:
            if status is None:
                self.process.kill()
                return DeviceProbed(self._uuid, f"it computed nothing in {self._limit_s:g} s")
            os.set_blocking(pipe.fileno(), False)  # The driver may have left a child with it.
            try:
                line = os.read(pipe.fileno(), _VERDICT_BYTES).strip().rpartition(b"\n")[2]
                return DeviceProbed(self._uuid, *msgspec.json.decode(line, type=tuple[str, bool]))
            except (msgspec.DecodeError, BlockingIOError):
                return DeviceProbed(self._uuid, f"the probe ended with status {status}", False)


class _Probe(msgspec.Struct):
    targets: list[str]  # Those that have yet to be tried: the device itself, or its slices.
    results: list[DeviceProbed] = []
    trial: _Trial | None = None
    outdated: bool = False


class Probes:
    """However often a device is asked about, it has one probe running and one waiting at most."""

    def __init__(self, gap_s: float, limit_s: float) -> None:
        self._gap_s = gap_s
        self._limit_s = limit_s
        self._wanted: dict[str, None] = {}
        self._running: dict[str, _Probe] = {}
        self._next_s: dict[str, float] = {}
        self._killed: dict[str, subprocess.Popen[bytes]] = {}  # Until they have exited.

    def ask(self, uuid: str) -> None:
        self._wanted[uuid] = None

    def due(self) -> list[str]:
        """Those that the caller is to `begin` now."""
        now_s = time.monotonic()
        self._next_s = {uuid: at_s for uuid, at_s in self._next_s.items() if at_s > now_s}
        free = [uuid for uuid in self._wanted if uuid not in self._running | self._next_s]
        return free[: MAX_RUNNING - len(self._running)]

    def begin(self, uuid: str, targets: Sequence[str], device_error: str = "") -> None:
        """With no target, NVML's `device_error` or its lack of one is the answer."""
        del self._wanted[uuid]
        results = [] if targets else [DeviceProbed(uuid, device_error, bool(device_error))]
        self._running[uuid] = _Probe(list(targets), results)

    def outdate(self, uuid: str) -> None:
        """The device has failed since its probe began, whose success would thus prove nothing."""
        if probe := self._running.get(uuid):
            probe.outdated = True

    def collect(self) -> list[DeviceProbed]:
        self._killed = {uuid: one for uuid, one in self._killed.items() if one.poll() is None}
        answers = []
        for uuid, probe in list(self._running.items()):
            if self._advance(probe):
                del self._running[uuid]
                self._next_s[uuid] = time.monotonic() + self._gap_s
                found = _answers(uuid, probe.results)
                answers += [one for one in found if one.device_error or not probe.outdated]
        return answers

    def _advance(self, probe: _Probe) -> bool:
        """Return whether it has finished."""
        while probe.targets:
            target = probe.targets[0]
            result = self._result(probe, target)
            if result is None:
                return False
            probe.results.append(result)
            probe.trial = None
            del probe.targets[0]
        return True

    def _result(self, probe: _Probe, target: str) -> DeviceProbed | None:
        if probe.trial is None:
            if target in self._killed:
                return DeviceProbed(target, "the last probe is still stuck in the driver")
            try:
                probe.trial = _Trial(target, self._limit_s)
            except OSError as error:
                return DeviceProbed(target, f"the probe could not be started: {error}", False)
        result = probe.trial.result()
        if result is not None and probe.trial.process.returncode is None:
            self._killed[target] = probe.trial.process
        return result


def _answers(uuid: str, results: list[DeviceProbed]) -> list[DeviceProbed]:
    """A GPU in MIG mode works if any slice does. A slice that fails then answers for itself."""
    best = min(results, key=lambda one: (bool(one.device_error), one.conclusive))
    failed = [] if best.device_error else [one for one in results if one.device_error]
    return [*failed, DeviceProbed(uuid, best.device_error, best.conclusive)]
