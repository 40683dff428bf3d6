"""Putting inferd's classes in the place of onnxruntime's."""

from inferd.dropin.binding import IOBinding
from inferd.dropin.runtime import ort
from inferd.dropin.session import InferenceSession


def patch() -> None:
    for module in ort, ort.capi.onnxruntime_inference_collection:
        module.InferenceSession, module.IOBinding = InferenceSession, IOBinding
