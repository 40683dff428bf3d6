"""EPContext round trips with a provider that really compiles. On x86 it emulates its device."""

import numpy as np
import onnx
import pytest

import inferd
import quantized_models
import small_models
from command_line import InProcess

FEED = quantized_models.feed("conv")


@pytest.fixture(scope="module")
def source(optional, quantized):
    optional("onnxruntime_qnn")
    return quantized["conv_qdq_fused"]


@pytest.fixture(scope="module")
def expected(optional, source):
    import onnxruntime

    qnn, options = optional("onnxruntime_qnn"), onnxruntime.SessionOptions()
    onnxruntime.register_execution_provider_library(qnn.get_ep_name(), qnn.get_library_path())
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == qnn.get_ep_name()]
    options.add_provider_for_devices(devices[:1], {"backend_path": qnn.get_qnn_htp_path()})
    return onnxruntime.InferenceSession(source, options).run(None, FEED)[0]


@pytest.mark.parametrize("embed", [True, False])
def test_a_context_loads_back_with_no_options(
    capsys, daemon, client, source, expected, tmp_path, name, embed
):
    flag = "--embed-context" if embed else "--no-embed-context"

    compiled = InProcess(capsys, "--address", daemon.address).json(
        "compile", source, "-o", tmp_path / "npu.onnx", "--provider", "qnn", flag
    )
    client.load(tmp_path / "npu.onnx", name)

    assert "EPContext" in operators(onnx.load(tmp_path / "npu.onnx"))
    assert len(list(tmp_path.iterdir())) == len(compiled["files"]) == (1 if embed else 2)
    assert compiled["built_for"]["provider"] == "qnn"
    np.testing.assert_array_equal(client.infer(name, FEED)["y"], expected)


@pytest.mark.parametrize("embed", ["0", "1"])
def test_a_context_goes_through_the_cache(daemon, client, source, expected, name, embed):
    options = {"provider": "qnn", "config": {"ep.context_embed_mode": embed}}
    first = client.load(source, name, options=options)
    entry = daemon.cache_dir / "v1" / client.cache_entries()[0].key
    client.unload(name)

    assert not first.cache_hit
    assert not first.uncompiled_reason
    assert "EPContext" in operators(onnx.load(entry / "model.onnx"))
    assert bool(list(entry.glob("*.bin"))) == (embed == "0")
    np.testing.assert_array_equal(client.infer(name, FEED)["y"], expected)
    assert client.load(source, name, options=options).cache_hit


def test_a_context_is_refused_on_another_provider(client, source, name):
    compiled = client.compile_to_bytes(source, options={"provider": "qnn"})

    with pytest.raises(inferd.LoadFailed, match=r"compiled for provider qnn \(here it is cpu\)"):
        client.load(compiled, name, options={"provider": "cpu"})


def test_nothing_is_written_for_a_provider_that_takes_no_node(optional, client):
    optional("onnxruntime_qnn")

    with pytest.raises(inferd.LoadFailed, match="can run none of the model's nodes"):
        client.compile_to_bytes(small_models.relu(), options={"provider": "qnn"})


def operators(model):
    return [node.op_type for node in model.graph.node]
