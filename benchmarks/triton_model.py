"""What Triton's Python backend runs: onnxruntime with its default options, and nothing more."""

from __future__ import annotations

import os
import sys
from pathlib import Path

# The backend's stub sees neither the virtual environment nor PYTHONPATH.
sys.path.insert(0, os.environ["TRITON_SITE_PACKAGES"])

import onnxruntime
import triton_python_backend_utils as backend  # The stub adds its classes after this file loads.


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        model = Path(__file__).with_name("model.onnx").resolve()
        self._session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def execute(self, requests: list[backend.InferenceRequest]) -> list[backend.InferenceResponse]:
        return [self._answer(request) for request in requests]

    def _answer(self, request: backend.InferenceRequest) -> backend.InferenceResponse:
        feed = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        arrays = self._session.run(self._names, feed)
        return backend.InferenceResponse(list(map(backend.Tensor, self._names, arrays)))
