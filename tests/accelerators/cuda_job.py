"""Runs in a sandbox: CUDA work through the driver alone, so that no toolkit is needed. Arguments are steps."""

import ctypes
import sys
import uuid

PTX = b"""
.version 7.0
.target sm_70
.address_size 64
.visible .entry squares(.param .u64 out) {
    .reg .b32 %r<3>;
    .reg .b64 %rd<5>;
    ld.param.u64 %rd1, [out];
    cvta.to.global.u64 %rd2, %rd1;
    mov.u32 %r1, %tid.x;
    mul.lo.u32 %r2, %r1, %r1;
    mul.wide.u32 %rd3, %r1, 4;
    add.u64 %rd4, %rd2, %rd3;
    st.global.u32 [%rd4], %r2;
    ret;
}
"""
THREADS, OUT_OF_MEMORY = 256, 2
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} gave {code}")


def made(name, kind, *arguments):
    """For the calls whose first argument takes their result."""
    call(name, ctypes.byref(result := kind()), *arguments)
    return result


def list_devices():
    for index in range(made("cuDeviceGetCount", ctypes.c_int).value):
        raw = made("cuDeviceGetUuid", ctypes.c_ubyte * 16, made("cuDeviceGet", ctypes.c_int, index))
        print(f"GPU-{uuid.UUID(bytes=bytes(raw))}")


def allocate(mib):
    code = cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_uint64()), ctypes.c_size_t(int(mib) << 20))
    print({0: "allocated", OUT_OF_MEMORY: "refused"}.get(code, code))


def compute(rounds):
    module = made("cuModuleLoadData", ctypes.c_void_p, PTX)
    kernel = made("cuModuleGetFunction", ctypes.c_void_p, module, b"squares")
    results = (ctypes.c_uint32 * THREADS)()
    size = ctypes.c_size_t(ctypes.sizeof(results))
    buffer = made("cuMemAlloc_v2", ctypes.c_uint64, size)
    parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
    for _ in range(int(rounds)):
        call("cuMemsetD8_v2", buffer, 0, size)
        call("cuLaunchKernel", kernel, 1, 1, 1, THREADS, 1, 1, 0, None, parameters, None)
        call("cuCtxSynchronize")
        call("cuMemcpyDtoH_v2", results, buffer, size)
        assert list(results) == [index * index for index in range(THREADS)]
    print("computed")


call("cuInit", 0)
first = made("cuDeviceGet", ctypes.c_int, 0)
call("cuCtxSetCurrent", made("cuDevicePrimaryCtxRetain", ctypes.c_void_p, first))
for step in sys.argv[1:]:
    name, *values = step.split(":")
    {"list": list_devices, "allocate": allocate, "compute": compute, "wait": input}[name](*values)
