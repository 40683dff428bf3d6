"""The package of a plugin provider for NVIDIA's GPUs. `sitecustomize` plays the provider."""


def get_library_path():
    return __file__


def get_ep_name():
    return "FakeGpuExecutionProvider"
