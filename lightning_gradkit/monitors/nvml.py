"""The sensors of an NVIDIA GPU, through the optional nvidia-ml-py."""

import warnings
from contextlib import ExitStack, suppress
from typing import Any

import torch

from .compat import nvml_index


class GpuSensors:
    """Reads the physical GPU behind a CUDA device until ``undo`` closes. Without NVML it warns and is empty."""

    def __init__(self, device: torch.device, undo: ExitStack) -> None:
        self._handle: Any = None
        lacking = "DeviceMonitor logs no GPU utilization, temperature, power or clock"
        try:
            import pynvml
        except ImportError:
            warnings.warn(f"{lacking}. Install lightning-gradkit[gpu].", stacklevel=2)
            return
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            undo.callback(self._shut_down)
            self._handle = self._find(device)
        except pynvml.NVMLError as error:
            warnings.warn(f"{lacking}: NVML failed with {type(error).__name__}.", stacklevel=2)

    def read(self) -> dict[str, float]:
        if self._handle is None:
            return {}
        nvml, handle = self._nvml, self._handle
        sensors = {
            "utilization_percent": lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu,
            "temperature_celsius": lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU),
            "power_watts": lambda: nvml.nvmlDeviceGetPowerUsage(handle) / 1000,
            "clock_mhz": lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM),
        }
        values = {}
        for name, sensor in sensors.items():
            with suppress(nvml.NVMLError):  # MIG slices and many laptop cards lack some
                values[name] = float(sensor())
        return values

    def _find(self, device: torch.device) -> Any:
        # CUDA and NVML number the cards differently, even without CUDA_VISIBLE_DEVICES.
        uuid = getattr(torch.cuda.get_device_properties(device), "uuid", None)
        if uuid is None:
            return self._nvml.nvmlDeviceGetHandleByIndex(nvml_index(device))
        with suppress(self._nvml.NVMLError):
            return self._nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        return self._nvml.nvmlDeviceGetHandleByUUID(f"MIG-{uuid}")

    def _shut_down(self) -> None:
        with suppress(self._nvml.NVMLError):
            self._nvml.nvmlShutdown()
