"""The few calls of the CUDA driver: loading a kernel, launching it, and describing a cache to TMA."""

import ctypes
import functools
from typing import Any

from cuda.bindings import driver as cuda

from pagefold._backends.hopper import own_code

TENSOR_MAP_BYTES = 128


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"the CUDA driver failed with {result[0]!r}")
    return result[-1]


@functools.cache
def _context(device: int) -> Any:
    """torch's own. It is pushed where needed, since a thread may have another device current, or none."""
    _checked(cuda.cuInit(0))
    return _checked(cuda.cuDevicePrimaryCtxRetain(_checked(cuda.cuDeviceGet(device))))


class Kernel:
    """A kernel that takes one struct, and that waits for the kernel before it by itself (`await_previous_kernel`)."""

    def __init__(self, cubin: bytes, name: str, device: int, shared_bytes: int = 0) -> None:
        self._context, self._shared_bytes = _context(device), shared_bytes
        self._config = functools.lru_cache(256)(self._make_config)
        _checked(cuda.cuCtxPushCurrent(self._context))
        try:
            addressable, self.code_bytes = own_code.addressable(cubin)
            if (module := cuda.cuModuleLoadData(addressable))[0]:  # a driver need not accept that change
                module, self.code_bytes = cuda.cuModuleLoadData(cubin), 0
            self._function = _checked(cuda.cuModuleGetFunction(_checked(module), name.encode()))
            attributes = cuda.CUfunction_attribute
            launch_bound = attributes.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
            self.threads: int = _checked(cuda.cuFuncGetAttribute(launch_bound, self._function))
            limit = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(cuda.cuFuncSetAttribute(self._function, limit, shared_bytes))
        finally:
            cuda.cuCtxPopCurrent()

    def _make_config(self, ctas: int, stream: int) -> Any:
        overlap = cuda.CUlaunchAttribute()
        overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        config = cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = ctas, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, cuda.CUstream(stream)
        config.attrs, config.numAttrs = [overlap], 1
        return config

    def launch(self, ctas: int, stream: int, argument: bytes) -> None:
        config = self._config(ctas, stream)
        pointer = ctypes.c_char_p(argument)
        if cuda.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0)[0]:
            cuda.cuCtxPushCurrent(self._context)  # asking beforehand whether it is current would take a microsecond
            result = cuda.cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0)
            cuda.cuCtxPopCurrent()
            _checked(result)


def tensor_map(
    device: int, address: int, item: int, sizes: list[int], strides: list[int], box: list[int], *, swizzles: bool
) -> bytes:
    """Axes come innermost first. `strides` are in bytes, and omit that one. Swizzled rows land 128 bytes apart."""
    types, swizzle = cuda.CUtensorMapDataType, cuda.CUtensorMapSwizzle
    _checked(cuda.cuCtxPushCurrent(_context(device)))
    try:
        result = cuda.cuTensorMapEncodeTiled(
            types.CU_TENSOR_MAP_DATA_TYPE_UINT8 if item == 1 else types.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(sizes),
            address,
            [cuda.cuuint64_t(size) for size in sizes],
            [cuda.cuuint64_t(stride) for stride in strides],
            [cuda.cuuint32_t(size) for size in box],
            [cuda.cuuint32_t(1)] * len(sizes),
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            swizzle.CU_TENSOR_MAP_SWIZZLE_128B if swizzles else swizzle.CU_TENSOR_MAP_SWIZZLE_NONE,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,  # narrow heads share lines; 256 is slower
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    finally:
        cuda.cuCtxPopCurrent()
    encoded = _checked(result)
    return ctypes.string_at(encoded.getPtr(), TENSOR_MAP_BYTES)
