"""Flax's modules under JAX's transformations. The programs run apart, since JAX's threads do not survive a fork."""

import os
import subprocess
import sys

import numpy as np
import precision_probe
import pytest

MODELS = """
import jax, jax.numpy as jnp, numpy as np, precision_probe
from flax import linen, nnx

class Layer(linen.Module):
    @linen.compact
    def __call__(self, x):
        return x + linen.Dense(32, name="down")(jax.nn.gelu(linen.Dense(64, name="up")(x)))

class Net(linen.Module):
    kind: type = Layer

    def setup(self):
        self.layers = [self.kind() for _ in range(2)]

    def __call__(self, x, note="text", mask=None):
        for layer in self.layers:
            x = layer(x)
        return x

net, x = Net(), jax.random.normal(jax.random.key(0), (4, 5, 32))
weights = net.init(jax.random.key(1), x)
"""
PATHS = ["Net", "layers.0", "layers.0.up", "layers.0.down", "layers.1", "layers.1.up", "layers.1.down"]


def run(folder, program):
    variables = {**os.environ, "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    done = subprocess.run([sys.executable, "-c", MODELS + program], cwd=folder, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stderr.decode()


def results(dump):
    """For each step, every module's result."""
    steps = {}
    for entry in precision_probe.open_dump(dump).entries():
        if entry.slot == "output.0":
            steps.setdefault(entry.step, {})[entry.op] = entry
    return list(steps.values())


WAYS = {
    "eager": "lambda: net.apply(weights, x, mask=None)",
    "jit": "lambda jitted=jax.jit(net.apply): jitted(weights, x)",
    "vmap": "lambda: jax.vmap(jax.jit(lambda x: net.apply(weights, x)))(x)",
    "grad": "lambda: jax.jit(jax.grad(lambda x: net.apply(weights, x).sum()))(x)",
    "remat": "lambda: jax.grad(lambda x: Net(linen.remat(Layer)).apply(weights, x).sum())(x)",
    "sharded": "lambda: jax.jit(net.apply)(weights, jax.device_put(x, jax.NamedSharding(mesh, jax.P('d'))))",
}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("flax"), "mesh = jax.sharding.Mesh(jax.devices(), ('d',))\n"
    for name, call in WAYS.items():
        program += f"""
call = {call}
plain = call()
with precision_probe.record(net, {name!r}):
    recorded = [call(), call()]
assert np.array_equal(plain, recorded[0]) and np.array_equal(plain, call()), {name!r}
"""
    assert "probe:" not in run(folder, program)
    return folder


@pytest.mark.parametrize("way", WAYS)
def test_each_call_is_a_step_and_gives_what_it_gave_unrecorded(dumps, probe, way):
    assert [sorted(step) for step in results(dumps / way)] == [sorted(PATHS)] * 2
    assert probe("compare", dumps / way, dumps / "eager").status == 0


def test_a_debugger_marks_steps_around_compiled_code(tmp_path):
    program = """
debugger = precision_probe.PrecisionDebugger(task="tensor", level="L0", dump_path="dump", step=[1], modules=["up"])
apply = jax.jit(net.apply)
for step in range(3):
    debugger.start(net)
    apply(weights, x * step)
    debugger.stop()
    debugger.step()
np.save("x.npy", x)
"""
    run(tmp_path, program)
    (step,) = results(tmp_path / "dump")
    assert sorted(step) == ["Net", "layers.0.up", "layers.1.up"]
    first = next(iter(precision_probe.open_dump(tmp_path / "dump").entries()))
    assert np.array_equal(first.value.numpy(), np.load(tmp_path / "x.npy"))


def test_a_model_inside_shard_map_runs_on_and_is_named(tmp_path):
    program = """
mesh = jax.sharding.Mesh(jax.devices(), ("d",))
with precision_probe.record(net, "dump"):
    jax.shard_map(lambda x: net.apply(weights, x), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))(x)
"""
    assert "modules inside shard_map or pmap are not recorded" in run(tmp_path, program)
