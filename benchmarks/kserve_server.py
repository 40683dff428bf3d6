"""Serve one ONNX file on KServe's Python model server, until standard input closes.

KServe's own launcher listens on every interface. This puts its servicer, data plane and interceptor
on a loopback port, without its REST server or access log. It runs in KServe's environment.
"""

import asyncio
import json
import os
import sys

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
PATH = sys.argv.pop()  # kserve parses the command line as it is imported.
ANSWERS = os.fdopen(os.dup(sys.stdout.fileno()), "w")
os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

import grpc  # noqa: E402
import kserve  # noqa: E402
import onnxruntime  # noqa: E402
import uvloop  # noqa: E402
from kserve.protocol.dataplane import DataPlane  # noqa: E402
from kserve.protocol.grpc import grpc_predict_v2_pb2_grpc, interceptors, servicer  # noqa: E402
from kserve.protocol.model_repository_extension import ModelRepositoryExtension  # noqa: E402


class FloatModel(kserve.Model):
    def __init__(self) -> None:
        super().__init__("m")
        self._session = onnxruntime.InferenceSession(PATH, providers=["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]
        self.enable_latency_logging, self.ready = False, True

    async def get_input_types(self) -> list[dict]:
        return _describe(self._session.get_inputs())

    async def get_output_types(self) -> list[dict]:
        return _describe(self._session.get_outputs())

    async def predict(self, payload, headers=None, response_headers=None) -> kserve.InferResponse:
        arrays = self._session.run(None, {each.name: each.as_numpy() for each in payload.inputs})
        outputs = [
            kserve.InferOutput(name, list(array.shape), "FP32", array)
            for name, array in zip(self._names, arrays, strict=True)
        ]
        return kserve.InferResponse(payload.id, "m", outputs)


def _describe(values) -> list[dict]:
    return [{"name": each.name, "datatype": "FP32", "shape": each.shape} for each in values]


async def serve() -> None:
    (models := kserve.ModelRepository()).update(FloatModel())
    server = grpc.aio.server(interceptors=[interceptors.ExceptionToStatusInterceptor()])
    service = servicer.InferenceServicer(DataPlane(models), ModelRepositoryExtension(models))
    grpc_predict_v2_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(service, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(json.dumps({"pid": os.getpid(), "tcp": f"127.0.0.1:{port}"}), file=ANSWERS, flush=True)
    await asyncio.to_thread(sys.stdin.read)
    await server.stop(None)


uvloop.run(serve())
