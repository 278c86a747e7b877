"""Small models, and short ways to record them."""

import subprocess
import sys
import textwrap
from pathlib import Path

import precision_probe
import torch
from torch import nn

WITH_MINDSPORE = ["env", f"PYTHONPATH={Path(sys.prefix, 'mindspore')}", sys.executable]
"""A Python that has MindSpore, which test.sh installs apart."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)

    def forward(self, x, scale=1.0):
        return x + scale * self.down(self.act(self.up(self.norm(x))))


class Stack(nn.Module):
    def __init__(self, dtype=torch.float32, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(100, 64)
        self.layers = nn.ModuleList(Block() for _ in range(layers))
        self.head = nn.Linear(64, 100)
        self.scale = 1.0
        self.to(dtype).requires_grad_(False)

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, scale=self.scale)
        return self.head(x).float()


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


IDS = torch.arange(24).reshape(2, 12)


def tiny_llama(dtype=torch.float32, attention="eager", layers=2):
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": layers, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=100, **sizes, attn_implementation=attention)
    return transformers.LlamaForCausalLM(config).to(dtype).eval().requires_grad_(False)


def change_output(module, change):
    healthy = module.forward
    module.forward = lambda *args, **kwargs: change(healthy(*args, **kwargs))


def run(model, path, *inputs, **options):
    """Records one step for each input, or two steps of token ids."""
    with precision_probe.record(model, path, **options) as recording:
        for each in inputs or (IDS, IDS + 1):
            model(each)
    return recording.dump_path


def saved(path, values, **options):
    with precision_probe.record(None, path, level="debug", **options) as recording:
        for name, value in values.items():
            recording.save(value, name)
    return recording.dump_path


def python(script, folder, **options):
    """Runs a script that can import this file."""
    source = f"import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})\n{textwrap.dedent(script)}"
    return subprocess.run(
        [sys.executable, "-c", source], cwd=folder, capture_output=True, text=True, timeout=300, **options
    )
