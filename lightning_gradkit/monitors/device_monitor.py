"""Memory of the host and the GPU, and the GPU's sensors."""

import math
import multiprocessing
import time
from contextlib import ExitStack, suppress
from typing import Any

import psutil
import torch

from ..core.warning import warn
from ..engine.callback import KitCallback, Metrics
from ..engine.coordinator import callbacks_of
from ..engine.framework import pl
from ..engine.rows import gather_reports
from .compat import nvml_index

_GIB = 2**30
_MILLIWATTS_IN_WATT = 1000
_WORKERS_TIME_SHARE = 0.01  # of the run, for reading their memory: the kernel walks all their pages for it


def _own_memory(pid: int) -> int:
    """Without the pages that a forked worker shares with its parent, where the system tells them apart."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        with suppress(psutil.AccessDenied):
            return process.memory_full_info().uss
        with suppress(psutil.AccessDenied):
            return process.memory_info().rss
    return 0


class DeviceMonitor(KitCallback):
    """Log memory and GPU readings at each log step.

    With several ranks a key holds their mean, and the same key with ``_min`` and ``_max`` their range.

    ================================ ==============================================================
    ``device/process_memory_gib``    resident memory of the training process
    ``device/workers_memory_gib``    what its loader workers add to that, while there are any
    ``device/system_memory_percent`` memory in use on the machine
    ``device/peak_allocated_gib``    CUDA: the peak in tensors, since the start or the user's last reset
    ``device/peak_reserved_gib``     CUDA: the peak held by the allocator, likewise
    ``device/utilization_percent``   NVML
    ``device/temperature_celsius``   NVML
    ``device/power_watts``           NVML
    ``device/clock_mhz``             NVML: the clock of the streaming multiprocessors
    ================================ ==============================================================

    Args:
        log_every_n_steps: The Trainer's by default.

    Attributes:
        rank_table: On rank 0, the latest readings, each with one value per rank.
    """

    def __init__(self, *, log_every_n_steps: int | None = None) -> None:
        super().__init__(log_every_n_steps)
        self.rank_table: dict[str, list[float]] = {}
        self._sensors: GpuSensors | None = None
        self._workers: set[int] = set()
        self._process: psutil.Process | None = None
        self._workers_memory = 0
        self._workers_due = 0.0

    def kit_prepare(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self.rank_table = {}
        self._workers = set()
        self._process = None
        self._sensors = None
        if trainer.strategy.root_device.type == "cuda" and torch.version.hip is None:
            is_listed = self in callbacks_of(trainer, DeviceMonitor)  # GradKit's own keeps quiet
            self._sensors = GpuSensors(trainer.strategy.root_device, self.kit_undo, warns=is_listed)

    def kit_collect(self, trainer: pl.Trainer, across_ranks: bool) -> Metrics:
        reports = gather_reports(trainer, self._read(trainer.strategy.root_device), across_ranks)
        if len(reports) < trainer.world_size:  # one rank's reading would pass for the mean
            return {}
        names = list(dict.fromkeys(name for report in reports for name in report))
        if trainer.is_global_zero:
            self.rank_table = {name: [report.get(name, math.nan) for report in reports] for name in names}
        row = {}
        for name in names:
            values = [report[name] for report in reports if name in report]
            row[f"device/{name}"] = sum(values) / len(values)
            if len(reports) > 1:
                row[f"device/{name}_min"] = min(values)
                row[f"device/{name}_max"] = max(values)
        return row

    def _read(self, device: torch.device) -> dict[str, float]:
        values = {}
        with suppress(psutil.Error, OSError):  # some sandboxes hide /proc
            self._process = self._process or psutil.Process()
            values["process_memory_gib"] = self._process.memory_info().rss / _GIB
            values["system_memory_percent"] = psutil.virtual_memory().percent
            values.update(self._read_workers())
        if device.type == "cuda":
            values["peak_allocated_gib"] = torch.cuda.max_memory_allocated(device) / _GIB
            values["peak_reserved_gib"] = torch.cuda.max_memory_reserved(device) / _GIB
        return values if self._sensors is None else {**values, **self._sensors.read()}

    def _read_workers(self) -> dict[str, float]:
        # Not psutil's children: those of rank 0 include the other ranks, and a forkserver's are not ours.
        workers = {child.pid for child in multiprocessing.active_children() if child.pid}
        start = time.monotonic()
        if workers != self._workers or start >= self._workers_due:
            self._workers = workers
            self._workers_memory = sum(map(_own_memory, workers))
            self._workers_due = start + (time.monotonic() - start) / _WORKERS_TIME_SHARE
        return {"workers_memory_gib": self._workers_memory / _GIB} if workers else {}


class GpuSensors:
    """Reads the physical GPU behind a CUDA device until ``undo`` closes. Without NVML it is empty."""

    def __init__(self, device: torch.device, undo: ExitStack, warns: bool = True) -> None:
        self._nvml: Any = None
        self._handle: Any = None
        problem = self._open(device, undo)
        if problem is not None and warns:
            warn(f"DeviceMonitor logs no GPU utilization, temperature, power or clock. {problem}")

    def _open(self, device: torch.device, undo: ExitStack) -> str | None:
        """Returns what went wrong."""
        try:
            import pynvml
        except ImportError:
            return "Install lightning-gradkit[gpu]."
        self._nvml = pynvml
        try:
            pynvml.nvmlInit()
            undo.callback(self._shut_down)
            self._handle = self._find(device)
        except pynvml.NVMLError as error:
            return f"NVML failed with {type(error).__name__}."
        return None

    def read(self) -> dict[str, float]:
        if self._handle is None:
            return {}
        nvml = self._nvml
        handle = self._handle
        sensors = [
            ("utilization_percent", lambda: nvml.nvmlDeviceGetUtilizationRates(handle).gpu),
            # Older drivers have only the second call, and CUDA 14 has only the first.
            ("temperature_celsius", lambda: nvml.nvmlDeviceGetTemperatureV(handle, nvml.NVML_TEMPERATURE_GPU)),
            ("temperature_celsius", lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU)),
            ("power_watts", lambda: nvml.nvmlDeviceGetPowerUsage(handle) / _MILLIWATTS_IN_WATT),
            ("clock_mhz", lambda: nvml.nvmlDeviceGetClockInfo(handle, nvml.NVML_CLOCK_SM)),
        ]
        values = {}
        for name, sensor in sensors:
            # MIG slices and many laptop cards lack some sensors, and other releases of the bindings some calls.
            with suppress(nvml.NVMLError, AttributeError):
                if name not in values:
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
