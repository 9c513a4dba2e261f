"""Lists the devices once and prints a `GpuReport` as JSON, for `shoal gpus` without a server."""

import os
import sys

import msgspec

from shoal.config.devices import visible_among
from shoal.config.server.settings import Settings
from shoal.ipc.reports.devices import DeviceReading, DeviceReport, GpuReport
from shoal.workers.gpu_monitor.tracker import DeviceTracker


def report() -> GpuReport:
    tracker = DeviceTracker(Settings())
    listed = tracker.list_devices()
    faults = tracker.take_faults()
    visible = visible_among(listed.devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    ordinals = {device.uuid: index for index, device in enumerate(visible)}
    devices = [
        DeviceReport(
            device,
            ordinals.get(device.uuid, ordinals.get(device.parent)),
            listed.readings.get(device.uuid, DeviceReading()),
            "",
            {fault.kind: 1 for fault in faults if fault.uuid == device.uuid},
            [],
        )
        for device in listed.devices
    ]
    return GpuReport(devices, True, listed.problem)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(report()))
