"""ONNX Runtime as a runtime. `_engines/onnxruntime.py` reports its runs."""

import onnxruntime

from .._recording.runtimes import Runtime
from .hooks import OnnxHooks

RUNTIME = Runtime(model_classes=(onnxruntime.InferenceSession,), open_hooks=OnnxHooks, takes_models=False)
