"""A device that computes on the CPU, but is as strict as a GPU, and records what leaves it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, CPU = torch.device("meta"), torch.device("cpu")
aten = torch.ops.aten


class Remote(torch.Tensor):
    is_cuda = True
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, held.shape, held.stride(), held.storage_offset(), dtype=held.dtype, device=DEVICE
        )
        tensor.held = held
        return tensor

    def data_ptr(self):
        return self.held.data_ptr()

    def __repr__(self):
        return f"Remote({self.held})"

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        raise AssertionError(f"{operation} was used with the GPU switched off")


class PretendGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.downloads = []
        """The shape of each tensor that was copied to the CPU."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = dict(options or {})
        tensors = [t for t in tree_leaves((arguments, options)) if isinstance(t, torch.Tensor)]
        remote = [t for t in tensors if isinstance(t, Remote)]
        target = options.get("device") or (DEVICE if remote else CPU)
        if operation is aten.copy_.default:
            target = arguments[0].device
        elif remote and any(t.ndim and not isinstance(t, Remote) for t in tensors):
            raise AssertionError(f"{operation} mixes tensors of two devices")
        if remote and target == CPU:
            self.downloads.append(tuple(remote[-1].shape))
        if "device" in options:
            options["device"] = CPU
        plain, options = tree_map_only(Remote, lambda t: t.held, (arguments, options))
        result = operation(*plain, **options)
        if target != DEVICE:
            return result
        if arguments and isinstance(arguments[0], Remote) and operation._schema.is_mutable:
            return arguments[0]
        return tree_map_only(torch.Tensor, Remote, result)
