"""What is fuzzed. A target takes bytes and a scratch folder."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import msgspec
from google.protobuf.message import DecodeError

import inferd
from fuzz import seeds
from fuzz.seeds import MACHINE, SPECS
from inferd import sources, units
from inferd.analysis import page  # noqa: F401 - so that atheris sees them imported
from inferd.inputs import files, onnx_files  # noqa: F401
from inferd.transport import addresses as address
from inferd.v1 import inference_pb2
from inferd.wire import protos
from inferd.wire.frames import Request
from inferd.wire.lane import REQUESTS
from inferd_daemon.config import loading
from inferd_daemon.ipc.artifacts import Description
from inferd_daemon.models import stamps
from inferd_daemon.repository import reading
from inferd_daemon.repository.config import TensorConfig, TritonConfig
from inferd_daemon.runtime.signature import Signature
from inferd_daemon.serving.kserve import protocol_pb2, tensors
from inferd_daemon.traces import timeline

PAYLOAD = memoryview(bytes(range(256)) * 32)
CONFIG = TritonConfig(inputs={"i": TensorConfig(dims=(-1,), reshape=(-1,))})


class Target(NamedTuple):
    parse: Callable
    seeds: Callable[[], list[bytes]]

    def feed(self, data, folder):
        """Return whether the data was accepted."""
        try:
            self.parse(data, folder)
        except inferd.Internal:
            raise
        except inferd.Error:
            return False
        return True


def saved(path, data):
    path.unlink(missing_ok=True)  # A file that is rewritten would be flushed each time.
    path.write_bytes(data)
    return path


def text(data):
    """As Python reads a flag or a variable."""
    return data.decode(errors="surrogateescape")


def admit(request, payload):
    """What the engine does with a call before it runs. Each input names its own type."""
    specs = tuple(spec for spec in SPECS if spec.name in request.inputs)
    signature = Signature("m", Description(inputs=specs, outputs=SPECS[:2], memory=0))
    signature.output_names(request.outputs)
    for _ in range(2):  # The second takes the path for a shape that was seen before.
        signature.feed(request.inputs, payload)


def lane(data, _):
    try:
        request = REQUESTS.decode(data)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:  # As the engine has it.
        raise inferd.InvalidArgument from error
    if isinstance(request, Request):
        admit(request, PAYLOAD)


def grpc(data, _):
    admit(protos.request_from_proto(message(inference_pb2.InferRequest, data)), PAYLOAD)


def oip(data, _):
    asked = message(protocol_pb2.ModelInferRequest, data)
    request, payload = tensors.to_request(asked, asked.raw_input_contents, CONFIG)
    admit(request, memoryview(b"".join(payload.chunks())))


def message(kind, data):
    try:
        return kind.FromString(data)
    except DecodeError as error:
        raise inferd.InvalidArgument from error


def input_file(suffix, data, folder):
    """The first byte chooses the model's inputs."""
    first = sum(data[:1]) % (len(SPECS) + 1)
    files.read_inputs(saved(folder / f"in{suffix}", data[1:]), SPECS[first:][:1] or SPECS[:2])


def unit(data, _):
    with suppress(inferd.InvalidArgument):
        assert 0 <= units.parse_size(text(data)) < 2**63
        return
    assert units.parse_duration(text(data)) >= 0


def addresses(data, _):
    found = address.parse(text(data))
    str(found).encode()  # gRPC takes it as UTF-8.


def config(data, folder):
    loading.load({}, saved(folder / "inferd.toml", data))


def pbtxt(data, folder):
    (folder / "1").mkdir(exist_ok=True)
    reading.read(saved(folder / "config.pbtxt", data).parent)


def trace(data, _):
    (read := inferd.Trace(data)).to_html()
    read.diff(read)


def profile(data, _):
    for run in timeline.profiled_runs(timeline.parse(data)):
        for operator in run.operators:
            timeline.tensors(operator.args.input_type_shape)


def model(data, folder):
    saved(folder / "weights", b"1")
    for found in sources.resolve(saved(folder / "model.onnx", data)).files:
        assert found.content.resolve().is_relative_to(folder.resolve())


def stamp(data, folder):
    if built_for := stamps.read(saved(folder / "stamped", data), "it"):
        built_for.check("it", MACHINE)


TARGETS = {
    "lane": Target(lane, seeds.frames),
    "grpc": Target(grpc, seeds.grpc_calls),
    "oip": Target(oip, seeds.oip_calls),
    **{
        kind: Target(partial(input_file, f".{kind}"), partial(seeds.input_files, f".{kind}"))
        for kind in ("csv", "json", "npy", "npz", "pb")
    },
    "units": Target(unit, lambda: [b"512MB", b"1.5 GiB", b"1h30m", b"250ms", "5µs".encode()]),
    "address": Target(addresses, lambda: [b"unix:/a/b", b"unix:~/a", b"[::1]:80", b"a.b:7070"]),
    "config": Target(config, lambda: [seeds.CONFIG]),
    "pbtxt": Target(pbtxt, lambda: [seeds.PBTXT]),
    "trace": Target(trace, seeds.traces),
    "profile": Target(profile, lambda: [seeds.PROFILE]),
    "model": Target(model, seeds.models),
    "stamp": Target(stamp, seeds.stamped),
}
