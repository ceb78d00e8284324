"""Runs each CUDA operator by its CPU kernel, on the same memory and under CUDA's rules."""

import contextlib
import ctypes
import functools
import warnings

import torch

from . import attention, library

CPU = torch.device("cpu")
# Their CUDA code launches no kernel, so it runs as it is.
_WITHOUT_KERNEL = {
    *("empty", "empty_strided", "_efficientzerotensor", "resize_", "set_", "is_set_to"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("record_stream", "is_pinned", "_pin_memory", "_local_scalar_dense", "_fused_sdp_choice"),
}
# They take indices from the host, and wait while those are copied.
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# The host needs a result of theirs, or its size.
_SYNCHRONISING = {"nonzero", "equal", "masked_select", "_unique2", "bincount"}

_native = library()
_registrations = torch.library.Library("aten", "IMPL")


def install():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is replaced.
        for qualified in torch._C._dispatch_get_all_op_names():
            namespace, _, rest = qualified.partition("::")
            name, _, overload = rest.partition(".")
            if namespace != "aten" or name in _WITHOUT_KERNEL:
                continue
            if torch._C._dispatch_has_kernel_for_dispatch_key(qualified, "CUDA"):
                operator = getattr(getattr(torch.ops.aten, name), overload or "default")
                _register(operator, _on_cpu(operator, name))
        _register("copy_", _copy)
    # They stand for native kernels. torch 2.11 lets a package override those, but not Python's.
    torch.library._impls -= _registrations._op_impls


def _register(operator, function):
    # Dynamo would trace a kernel that runs below a graph break.
    _registrations.impl(operator, torch._disable_dynamo(function), "CUDA")


def current_stream():
    return ctypes.c_void_p(torch._C._cuda_getCurrentRawStream(torch.cuda.current_device()))


def _on_cpu(operator, name):
    def kernel(*args, **kwargs):
        arguments = _Arguments(operator, name, args, kwargs)
        arguments.require_one_device()
        if arguments.make_the_host_wait():
            torch.cuda.current_stream().synchronize()
        with _launched(), arguments.random_state():
            args, kwargs = _mapped(arguments.to_host, (arguments.args, kwargs))
            try:
                results = attention.KERNELS.get(name, operator)(*args, **kwargs)
            except NotImplementedError:  # It exists for CUDA alone.
                from torch._decomp import decomposition_table

                results = decomposition_table[operator](*args, **kwargs)
            return _mapped(arguments.to_device, results)

    return kernel


def _mapped(function, value):
    """torch's `tree_map` takes longer than a small kernel."""
    if isinstance(value, dict):
        return {key: _mapped(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def _leaves(value):
    leaves = []
    _mapped(leaves.append, value)
    return leaves


@functools.cache
def _schema(operator):
    """The names of its arguments, of those that are tensors, and of those that it writes."""
    declared = operator._schema.arguments
    tensors = {one.name for one in declared if str(one.type) == "Tensor"}
    written = [one.name for one in declared if one.alias_info and one.alias_info.is_write]
    return [one.name for one in declared], tensors, written


def _copy(target, source, non_blocking=False):
    with _launched():
        _host_view(target).copy_(_host_view(source))
    if target.is_cuda != source.is_cuda and target.numel() and not non_blocking:
        torch.cuda.current_stream().synchronize()
    return target


@contextlib.contextmanager
def _launched():
    """Waits for the stream's earlier work, and hides the CPU's operators from torch's modes."""
    _native.emulatedLaunch(current_stream())
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def _host_view(tensor):
    """A CPU tensor over the same memory."""
    storage = tensor.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    view.set_(same, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(view, tensor.is_conj())
    torch._C._set_neg(view, tensor.is_neg())
    return view


class _Arguments:
    """The arguments of one call of an operator, on their way to the CPU and back."""

    def __init__(self, operator, name, args, kwargs):
        self.operator = operator
        self.name = name
        names, tensors, written = _schema(operator)
        self.args = [
            self._as_tensor(value) if key in tensors else value
            for key, value in zip(names, args, strict=False)
        ]
        values = dict(zip(names, self.args, strict=False)) | kwargs
        self.leaves = _leaves(values)
        self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]
        self.written = [leaf for leaf in _leaves([*map(values.get, written)]) if leaf is not None]
        # A scalar on the host goes with any device.
        self.devices = {tensor.device for tensor in self.tensors if tensor.is_cuda or tensor.ndim}
        named = [leaf for leaf in self.leaves if isinstance(leaf, torch.device)]
        self.device = next(one for one in (*self.devices, *named) if one.type == "cuda")
        self._originals = {}

    def _as_tensor(self, value):
        """A number that torch had wrapped in a tensor reaches Python as a number again."""
        unwrapped = isinstance(value, int | float)
        if unwrapped and not torch._C._should_allow_numbers_as_tensors(self.name):
            return torch.tensor(value, device=CPU)
        return value

    def require_one_device(self):
        mixed = len(self.devices) > 1 and self.name not in _INDEXING
        if mixed or any(tensor.is_cpu for tensor in self.written):
            found = ", ".join(sorted({str(tensor.device) for tensor in self.tensors}))
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {self.operator} got {found}"
            )

    def make_the_host_wait(self):
        masked = self.name == "index" and any(t.dtype == torch.bool for t in self.tensors[1:])
        return self.name in _SYNCHRONISING or masked or len(self.devices) > 1

    @contextlib.contextmanager
    def random_state(self):
        """Draws follow from CUDA's generator, which is what recomputation saves and restores."""
        if torch.Tag.nondeterministic_seeded not in self.operator.tags:
            yield
            return
        default = torch.cuda.default_generators[self.device.index or 0]
        generator = next((one for one in self.leaves if isinstance(one, torch.Generator)), default)
        offset = generator.get_offset()
        generator.set_offset(offset + 4)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(hash((generator.initial_seed(), offset)) % 2**32)
            yield

    def to_host(self, value):
        if isinstance(value, torch.Tensor) and value.is_cuda:
            # An empty `out=` is resized by the kernel, and a view of foreign memory cannot be.
            view = _host_view(value) if value.numel() else torch.empty_like(value, device=CPU)
            self._originals[id(view)] = (view, value)
            return view
        if isinstance(value, torch.device):
            return CPU
        return None if isinstance(value, torch.Generator) else value

    def to_device(self, result):
        if not isinstance(result, torch.Tensor):
            return result
        if id(result) in self._originals:
            _, tensor = self._originals[id(result)]
            if tensor.shape != result.shape:
                tensor.resize_(result.shape)
        else:
            tensor = torch.empty_strided(
                result.shape, result.stride(), dtype=result.dtype, device=self.device
            )
        if tensor.data_ptr() != result.data_ptr():
            _host_view(tensor).copy_(result)
        return tensor
