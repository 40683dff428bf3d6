"""Two tiny CUDA kernels: `nothing`, and `fault`, whose write to address 0 is a real fatal error.

NVIDIA's cuda.h says of CUDA_ERROR_ILLEGAL_ADDRESS that "any further CUDA work will return the same
error", until the process ends. It harms no other process, unless they share a server of MPS.
"""

from typing import Any

PTX = b"""
.version 7.0
.target sm_75
.address_size 64
.visible .entry nothing()
{
    ret;
}
.visible .entry fault()
{
    .reg .b64 address;
    .reg .b32 value;
    mov.u64 address, 0;
    mov.u32 value, 1;
    st.volatile.global.u32 [address], value;
    ret;
}
\0"""


def launch(name: str) -> str:
    """Run one in the primary context, which onnxruntime uses, and return its status's name."""
    from cuda.bindings import driver

    def call(function: Any, *arguments: object) -> Any:
        status, *results = function(*arguments)
        if status:
            raise RuntimeError(f"{function.__name__} failed with {status.name}")
        return results[0] if results else None

    call(driver.cuInit, 0)
    call(driver.cuCtxSetCurrent, call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, 0)))
    kernel = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, PTX), name.encode())
    grid = block = (1, 1, 1)
    call(driver.cuLaunchKernel, kernel, *grid, *block, 0, 0, 0, 0)
    return str(driver.cuCtxSynchronize()[0].name)
