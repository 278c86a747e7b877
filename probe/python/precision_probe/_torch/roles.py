"""The roles of torch's own classes of module."""

from __future__ import annotations

from torch import nn

from .._recording.roles import Roles
from .._recording.statements import Role

_CLASSES_BY_ROLE: dict[Role, str] = {
    "product": "Linear",
    "lookup": "Embedding",
    "norm": "LayerNorm RMSNorm GroupNorm BatchNorm1d BatchNorm2d BatchNorm3d SyncBatchNorm InstanceNorm1d "
    "InstanceNorm2d InstanceNorm3d",
    "convolution": "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d",
    "softmax": "Softmax LogSoftmax Softmax2d Softmin",
    "elementwise": "CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid Mish PReLU ReLU SELU "
    "SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Threshold",
}
ROLES = Roles([nn], _CLASSES_BY_ROLE, "forward")
