"""A second device, "twin", written in Python on torch's PrivateUse1 key.

Its tensors hold real values in host memory. Like CUDA, it refuses to mix them with CPU tensors, apart from CPU
indices and the 0-dim inputs of pointwise operations, and it has a random generator of its own. It has no streams,
collectives, sparse tensors or autocast casting. An exception inside a backward pass aborts the process.

Importing this module registers the device for the whole process. ``tests.support.devices`` does that when asked.
"""

import sys
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, replace
from traceback import walk_stack
from typing import NamedTuple

import lightning.pytorch as pl
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

aten = torch.ops.aten

_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount", "repeat_interleave"}
_TAKE_HOST_SCALARS = {"fill", "masked_fill", "where", "eq", "_foreach_mul", "_foreach_add", "_foreach_div"}
_MISSING_ON_MPS = {"scatter_reduce", "index_copy", "_amp_foreach_non_finite_check_and_unscale", "_amp_update_scale"}
_GARBAGE = 0x4B


@dataclass(frozen=True)
class Rules:
    # No float64, some operations missing, and a non_blocking upload reads its source later, even if it was freed.
    mps: bool = False
    dead: bool = False  # as after a device-side assert: every operation and every read raises


class Event(NamedTuple):
    kind: str  # "launch", "wait", "racy download" or "freed source"
    operation: str
    line: str | None  # of the kit, if it was the caller


class Trace(list):
    def of_kit(self, *kinds):
        """How often each of the kit's lines caused an event of these kinds."""
        return Counter((event.line, event.operation) for event in self if event.line and event.kind in kinds)


_rules = Rules()
_traces = []
_pending_uploads = []
_generator = torch.Generator()


def set_rules(**changes):
    global _rules
    _rules = replace(_rules, **changes)


def reset():
    set_rules(mps=False, dead=False)
    _pending_uploads.clear()


@contextmanager
def traced():
    """Yields the list of what the device is asked to do. An upload counts as a launch."""
    _traces.append(Trace())
    try:
        yield _traces[-1]
    finally:
        _traces.pop()


def _line_of_kit():
    frame = sys._getframe(2)
    while frame:
        path = frame.f_code.co_filename
        if "lightning_gradkit/" in path and "patches" not in path:
            return f"{path.rpartition('lightning_gradkit/')[2]}:{frame.f_lineno}"
        if "/torch/optim/" in path or "/lightning/pytorch/" in path or "/tests/" in path.replace(__file__, ""):
            return None
        frame = frame.f_back
    return None


def _note(kind, operation, times=1):
    if _traces:
        events = [Event(kind, operation, _line_of_kit())] * times
        for trace in _traces:
            trace.extend(events)


def _check_alive():
    if _rules.dead:
        raise RuntimeError("CUDA error: device-side assert triggered (simulated)")


class _Backend(_DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def synchronize(self, device=None):
        _check_alive()
        _note("wait", "synchronize")

    class device:
        def __init__(self, *args): ...
        def __enter__(self): ...
        def __exit__(self, *args): ...


_setup_privateuseone_for_python_backend("twin", _Backend())
DEVICE = torch.device("twin", 0)
_HOST = torch.device("cpu")
_CPU_KEY = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = aten.set_.source_Storage_storage_offset.redispatch


def _view(tensor, onto, device):
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(owner.data_ptr(), device, owner.nbytes())
    storage._owner = owner
    _set_storage(_CPU_KEY, onto, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return onto


def _is_twin(value):
    return isinstance(value, torch.Tensor) and not value.is_cpu


def _up(tensor, onto=None):
    if _rules.mps and tensor.dtype == torch.float64:
        raise TypeError("This device has no float64.")
    return _view(tensor, torch._C._acc.create_empty_tensor((0,), tensor.dtype) if onto is None else onto, DEVICE)


def _down(tensor):
    if not _is_twin(tensor):
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=_HOST)
    view = _view(tensor, torch.empty(0, dtype=tensor.dtype, device=_HOST), _HOST)
    return view.conj() if tensor.is_conj() else view


def _copy(target, source, non_blocking=False):
    if _rules.mps and _is_twin(source) and target.dtype == torch.float64:
        raise TypeError("This device cannot convert to float64 on the way to the host.")
    if _is_twin(source):
        _finish_uploads("copy_")
    if _is_twin(target) and (non_blocking or _is_twin(source)):
        _note("launch", "copy_")
    else:
        _note("racy download" if non_blocking else "wait", "copy_")
    _down(target).copy_(_down(source))
    if _rules.mps and non_blocking and source.is_cpu and not _is_lightnings_upload():
        _pending_uploads.append((StorageWeakRef(source.untyped_storage()), _down(target)))
    return target


def _is_lightnings_upload():
    """Lightning leaves ``non_blocking`` out on MPS, which it knows by name."""
    return any(frame.f_code.co_name == "move_data_to_device" for frame, _ in walk_stack(sys._getframe()))


def _finish_uploads(name):
    while _pending_uploads:
        source, target = _pending_uploads.pop()
        if source.expired():
            _note("freed source", name)
            target.view(-1).view(torch.uint8).fill_(_GARBAGE)


def _multi_tensor_launches(name, args):
    """CUDA's multi-tensor kernels want one dtype and equal shapes. Otherwise it launches once a tensor."""
    first = args[0]
    lists = [each for each in args if isinstance(each, list) and each and isinstance(each[0], torch.Tensor)]
    scalars = [each for each in args if _is_twin(each)]
    alike = all(a.shape == b.shape and a.stride() == b.stride() for e in lists for a, b in zip(first, e, strict=True))
    if name == "_foreach_copy_":  # the one that converts
        one_dtype = all(len({tensor.dtype for tensor in each}) == 1 for each in lists)
    else:
        one_dtype = len({tensor.dtype for each in (*lists, scalars) for tensor in each}) == 1
    return 1 if alike and one_dtype else len(first)


def _map(function, value):
    return type(value)([_map(function, each) for each in value]) if type(value) in (list, tuple) else function(value)


def _waits_for_indices(name, args):
    """CUDA uploads an index from the host, and counts the entries of a mask, with a wait."""
    indices = args[1] if name in ("index", "index_put_", "_index_put_impl_") else ()
    return any(index is not None and (index.is_cpu or index.dtype == torch.bool) for index in indices)


@contextmanager
def _own_generator():
    hosts = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(hosts)


def _kernel(op):
    name = op._schema.name.removeprefix("aten::")
    names = [each.name for each in op._schema.arguments]
    written = {each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write}
    takes_scalars = torch.Tag.pointwise in op.tags or name.rstrip("_") in _TAKE_HOST_SCALARS or "_fused" in name

    def run(*args, **kwargs):
        _check_alive()
        if name == "copy_":
            return _copy(*args, **kwargs)
        if _rules.mps and name.rstrip("_") in _MISSING_ON_MPS:
            raise NotImplementedError(f"The operator {name} is not implemented for this device.")
        if not name.startswith("empty"):
            _finish_uploads(name)
            launches = _multi_tensor_launches(name, args) if _traces and name.startswith("_foreach_") else 1
            _note("wait" if name in _WAITING or _waits_for_indices(name, args) else "launch", name, launches)
        views = {}

        def to_host(key, argument):
            def convert(value):
                if not isinstance(value, torch.Tensor):
                    return _HOST if isinstance(value, torch.device) else value
                if value.is_cpu:
                    if key != "indices" and (value.ndim or key in written or not takes_scalars):
                        raise RuntimeError(f"Expected all tensors to be on the same device: {name}, {key}")
                    return value
                view = _down(value)
                views[id(view)] = value, view, view.shape
                return view

            return _map(convert, argument)

        def to_twin(value):
            if not isinstance(value, torch.Tensor):
                return value
            return views[id(value)][0] if id(value) in views else _up(value)

        result = op(*map(to_host, names, args), **{key: to_host(key, value) for key, value in kwargs.items()})
        for original, view, shape in views.values():
            if view.shape != shape:
                _up(view, original)
        return _map(to_twin, result)

    return _own_generator()(run) if torch.Tag.nondeterministic_seeded in op.tags else run


def _resize(tensor, size, memory_format=None):
    if (torch.Size(size).numel() + tensor.storage_offset()) * tensor.itemsize > tensor.untyped_storage().nbytes():
        return _up(torch.empty(size, dtype=tensor.dtype, device=_HOST), tensor)
    return aten.resize_.default.redispatch(_CPU_KEY, tensor, size)


def _register(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        if not full.startswith("aten::") or has_kernel(full, "CompositeImplicitAutograd"):
            continue
        base, _, overload = full.removeprefix("aten::").partition(".")
        if not (has_kernel(full, "CPU") or base == "copy_" or base.startswith("_foreach_")):
            continue
        op = getattr(getattr(aten, base), overload or "default")
        if base == "resize_":
            library.impl(op, _resize, "PrivateUse1")
        elif op.is_view or base in ("set_", "is_set_to"):
            library.impl(op, lambda *a, _op=op, **k: _op.redispatch(_CPU_KEY, *a, **k), "PrivateUse1")
        else:
            library.impl(op, _kernel(op), "PrivateUse1")
    for op in (aten.convolution.default, aten.convolution_backward.default):
        library.impl(op, _kernel(op), "PrivateUse1")
    # So that Module.to keeps each parameter, with its ties and hooks, as it does on CUDA.
    library.impl("_has_compatible_shallow_copy_type", lambda tensor, other: True, "PrivateUse1")


def _clone(storage, host_clone=torch.UntypedStorage.clone):
    """A Python backend has no allocator, so deepcopy would crash without this."""
    if storage.device.type != "twin":
        return host_clone(storage)
    return _restore(storage.cpu(), "twin:0")


def _restore(storage, location):
    if not location.startswith("twin"):
        return None
    return _up(torch.empty(0, dtype=torch.uint8).set_(storage)).untyped_storage()


_operations = torch.library.Library("aten", "IMPL")
_register(_operations)
_autocast = torch.library.Library("_", "IMPL")
_autocast.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
torch.autograd.set_multithreading_enabled(False)
torch.UntypedStorage.clone = _clone
torch.serialization.register_package(5, lambda each: "twin:0" if each.device.type == "twin" else None, _restore)


class _Accelerator(pl.accelerators.CPUAccelerator):
    def setup_device(self, device): ...


def strategy():
    return pl.strategies.SingleDeviceStrategy(DEVICE, accelerator=_Accelerator())
