"""What Triton's Python backend runs: onnxruntime, and nothing more."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

# The backend's stub sees neither the virtual environment nor PYTHONPATH.
sys.path.insert(0, os.environ["TRITON_SITE_PACKAGES"])

import numpy as np
import onnxruntime
import triton_python_backend_utils as backend  # The stub adds its classes after this file loads.


class TritonPythonModel:
    def initialize(self, args: dict[str, str]) -> None:
        model = Path(__file__).with_name("model.onnx").resolve()
        options = onnxruntime.SessionOptions()
        threads = json.loads(args["model_config"])["parameters"]["threads"]["string_value"]
        options.intra_op_num_threads = int(threads)
        self._session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        self._names = [output.name for output in self._session.get_outputs()]

    def execute(self, requests: list[backend.InferenceRequest]) -> list[backend.InferenceResponse]:
        feeds = [{each.name(): each.as_numpy() for each in one.inputs()} for one in requests]
        if len(feeds) == 1:
            return [self._answer(self._session.run(self._names, feeds[0]))]
        joined = {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}
        ends = np.cumsum([len(next(iter(feed.values()))) for feed in feeds])
        parts = [np.split(array, ends[:-1]) for array in self._session.run(self._names, joined)]
        return [self._answer(arrays) for arrays in zip(*parts, strict=True)]

    def _answer(self, arrays: Iterable[np.ndarray]) -> backend.InferenceResponse:
        return backend.InferenceResponse(list(map(backend.Tensor, self._names, arrays)))
