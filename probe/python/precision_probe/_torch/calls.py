"""The one interceptor of torch's module calls."""

from __future__ import annotations

from collections.abc import Callable

import torch

from .._calls import Interceptor

is_compiling: Callable[[], bool] = getattr(torch.compiler, "is_dynamo_compiling", None) or torch._utils.is_compiling
interceptor = Interceptor(torch.nn.Module, is_compiling)
