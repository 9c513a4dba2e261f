"""Prints one survey as a `GpuReport` in JSON, for `shoal gpus` when there is no server to ask."""

import os
import sys

import msgspec

from shoal.config.devices import visible_among
from shoal.config.server.settings import Settings
from shoal.ipc.reports.devices import DeviceReading, DeviceReport, GpuReport
from shoal.workers.gpu_monitor.surveyor import Surveyor


def report() -> GpuReport:
    surveyor = Surveyor(Settings())
    survey = surveyor.survey()
    visible = visible_among(survey.devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    ordinals = {device.uuid: index for index, device in enumerate(visible)}
    devices = [
        DeviceReport(
            device,
            ordinals.get(device.uuid, ordinals.get(device.parent)),
            survey.readings.get(device.uuid, DeviceReading()),
            "",
            {fault.kind: 1 for fault in surveyor.faults if fault.uuid == device.uuid},
            [],
        )
        for device in survey.devices
    ]
    return GpuReport(devices, True, survey.problem)


if __name__ == "__main__":
    sys.stdout.buffer.write(msgspec.json.encode(report()))
