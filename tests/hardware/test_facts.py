"""The daemon's code for NVIDIA's driver and NVML. It needs no onnxruntime-gpu."""

import re
import subprocess
import sys

import msgspec
import pytest

from harness import wait_until
from inferd_daemon.devices import cuda, nvml

MIB = 1 << 20


def in_new_process(program):
    start = "from inferd_daemon.devices import cuda; context = cuda.context()\n"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", start + program], text=True, **pipes)


def test_the_driver_and_nvml_describe_the_same_gpu(part, record_property):
    gpu = cuda.context().facts()
    now = nvml.read(gpu.uuid)
    record_property("gpu", msgspec.to_builtins(gpu))
    assert (gpu.name, gpu.uuid, now.problem) == (part.card, part.uuid, "")
    assert min(gpu.multiprocessors, gpu.l2_cache_size, gpu.shared_memory_per_block) > 0
    for version in (gpu.driver_version, gpu.cuda_version, gpu.compute_capability):
        assert re.fullmatch(r"\d+(\.\d+)+", version)
    if now.memory_used is not None:  # The driver reserves some, which each counts in its own way.
        assert now.memory_used + now.memory_free == pytest.approx(gpu.total_memory, rel=0.1)
        free = cuda.context().free_memory()
        assert free == pytest.approx(now.memory_free, abs=gpu.total_memory / 10)


def test_nvmls_figures_are_in_their_units(part, record_property):
    now = nvml.read(part.uuid)
    record_property("reading", msgspec.to_builtins(now) | {"other_processes": None})
    ranges = {
        "load_percent": (0, 100),
        "temperature_celsius": (5, 110),
        "power_watts": (1, 2000),
        "power_limit_watts": (10, 2000),
    }
    given = {name: value for name in ranges if (value := getattr(now, name)) is not None}
    assert given
    assert all(ranges[name][0] <= value <= ranges[name][1] for name, value in given.items()), given


def test_the_profiler_starts_and_stops_and_leaves_the_context_sound(capfd):
    pytest.importorskip("nvtx")
    profiler = cuda.ProfilerRange(cuda.context())
    profiler.mark("request")()
    profiler.close()
    assert "cannot stop" not in capfd.readouterr().err
    assert cuda.context().fatal_error() == ""


def test_nvml_sees_a_contexts_memory_come_and_go_with_its_process(part, memory_used):
    if part.is_fake:
        pytest.skip("the fake driver's contexts take no memory")
    before = memory_used()
    with in_new_process("print(context.free_memory(), flush=True); input()") as process:
        assert int(process.stdout.readline()) > 0
        wait_until(lambda: memory_used() > before + 32 * MIB, 10)
        process.communicate("\n")
    wait_until(lambda: memory_used() < before + 32 * MIB, 10)


def test_a_faulty_kernel_is_a_fatal_error_in_its_own_process_alone():
    program = """from gpu_kit.kernels import launch
print(context.fatal_error(), launch("fault"), context.fatal_error(), sep="\\n")"""
    ours = cuda.context()
    before, raised, after = in_new_process(program).communicate()[0].splitlines()
    assert (before, raised) == ("", "CUDA_ERROR_ILLEGAL_ADDRESS")
    assert raised in after
    assert ours.fatal_error() == ""
