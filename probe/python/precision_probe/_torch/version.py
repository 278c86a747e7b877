"""torch's own comparison of versions needs `packaging`, which an old torch does not bring along."""

import torch

TORCH_VERSION = tuple(int(part) for part in torch.__version__.split(".")[:2])
