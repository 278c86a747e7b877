"""A Llama as a serving engine runs it: flat batches, fused projections, a residual beside the hidden state, and shards.

Its modules have other names than Transformers' or vLLM's. Its ranks are threads.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from precision_probe import PrecisionDebugger
from torch import nn
from torch.nn import functional

HEAD, HEADS, KV_HEADS, LAYERS = 16, 4, 2, 4


def llama(dtype=torch.float32):
    torch.manual_seed(0)
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "hidden_size": HEAD * HEADS}
    config = transformers.LlamaConfig(
        vocab_size=200,
        intermediate_size=96,
        num_hidden_layers=LAYERS,
        initializer_range=0.1,
        eos_token_id=None,
        **heads,
    )
    return transformers.LlamaForCausalLM(config).to(dtype).eval().requires_grad_(False)


class Group:
    def __init__(self, size):
        self.size, self.parts, self.barrier = size, [None] * size, threading.Barrier(size, timeout=60)

    def sum(self, rank, part):
        self.parts[rank] = part
        self.barrier.wait()
        total = sum(self.parts)
        self.barrier.wait()
        return total


class Product(nn.Module):
    def __init__(self, weight, reduce=None):
        super().__init__()
        self.weight, self.reduce = nn.Parameter(weight.clone(), False), reduce

    def forward(self, x):
        return self.reduce(x @ self.weight.T) if self.reduce else x @ self.weight.T


class AddNorm(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = weight

    def forward(self, x, residual=None):
        x = x if residual is None else x + residual
        return functional.rms_norm(x, x.shape[-1:], self.weight, 1e-6), x


class RotaryEmbedding(nn.Module):
    def forward(self, positions, *tensors):
        angles = (positions[:, None] / 10000 ** (torch.arange(0, HEAD, 2) / HEAD)).repeat(1, 2)[:, None]

        def rotate(x):
            low, high = x.chunk(2, -1)
            return (x * angles.cos() + torch.cat([-high, low], -1) * angles.sin()).to(x.dtype).flatten(1)

        return tuple(rotate(x.unflatten(1, (-1, HEAD))) for x in tensors)


class Kernel(nn.Module):
    def __init__(self, engine):
        super().__init__()
        self.batch, self.cache, self.scale = engine.batch, {}, HEAD**-0.5

    def forward(self, q, k, v):
        rows = []
        for row, prefix in enumerate(self.batch):
            self.cache[prefix] = torch.stack([k[row], v[row]]).view(2, -1, HEAD)
            past = torch.stack([self.cache[prefix[:end]] for end in range(1, len(prefix) + 1)], 2)
            rows.append(
                functional.scaled_dot_product_attention(
                    q[row].view(-1, 1, HEAD), *past, scale=self.scale, enable_gqa=True
                ).flatten()
            )
        return torch.stack(rows)


class Mixer(nn.Module):
    def __init__(self, engine, theirs):
        super().__init__()
        weights = [
            engine.shard(theirs.q_proj.weight, 0),
            engine.kv_shard(theirs.k_proj),
            engine.kv_shard(theirs.v_proj),
        ]
        self.widths = [len(weight) for weight in weights]
        self.fused, self.rope, self.kernel = Product(torch.cat(weights)), RotaryEmbedding(), Kernel(engine)
        self.out = Product(engine.shard(theirs.o_proj.weight, 1), engine.all_reduce)

    def forward(self, positions, x):
        q, k, v = self.fused(x).split(self.widths, -1)
        return self.out(self.kernel(*self.rope(positions, q, k), v))


class Gated(nn.Module):
    def forward(self, x):
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up


class Ffn(nn.Module):
    def __init__(self, engine, theirs):
        super().__init__()
        self.both = Product(torch.cat([engine.shard(part.weight, 0) for part in (theirs.gate_proj, theirs.up_proj)]))
        self.act_fn, self.back = Gated(), Product(engine.shard(theirs.down_proj.weight, 1))
        self.all_reduce = engine.all_reduce

    def forward(self, x):
        return self.all_reduce(self.back(self.act_fn(self.both(x))))


class Block(nn.Module):
    def __init__(self, engine, theirs):
        super().__init__()
        self.n1, self.mixer = AddNorm(theirs.input_layernorm.weight), Mixer(engine, theirs.self_attn)
        self.n2, self.ffn = AddNorm(theirs.post_attention_layernorm.weight), Ffn(engine, theirs.mlp)

    def forward(self, positions, x, residual):
        x, residual = self.n1(x, residual)
        x, residual = self.n2(self.mixer(positions, x), residual)
        return self.ffn(x), residual


class Engine(nn.Module):
    def __init__(self, dtype, group, rank):
        super().__init__()
        theirs, self.batch = llama(dtype), []
        self.shard = lambda weight, axis: weight.chunk(group.size, axis)[rank]
        # With more ranks than KV heads, neighbours hold the same one.
        kv_ranks = min(group.size, KV_HEADS)
        self.kv_shard = lambda linear: linear.weight.chunk(kv_ranks)[rank * kv_ranks // group.size]
        self.all_reduce = lambda part: group.sum(rank, part)
        self.table, self.blocks = (
            theirs.model.embed_tokens,
            nn.ModuleList(Block(self, layer) for layer in theirs.model.layers),
        )
        self.last, self.vocab = AddNorm(theirs.model.norm.weight), Product(theirs.lm_head.weight)

    def forward(self, input_ids, positions):
        x, residual = self.table(input_ids), None
        for block in self.blocks:
            x, residual = block(positions, x, residual)
        return self.last(x, residual)[0]


def serve(
    path, prompts, *, dtype=torch.float32, ranks=1, chunk=100, new=3, plant=None, choose=None, first_rank=0, **options
):
    """Decodes greedily, with at most `chunk` tokens in a step and a prefix cache. Returns the sequences."""
    group = Group(ranks)
    engines = [Engine(dtype, group, rank) for rank in range(ranks)]

    def run_rank(rank):
        engine, sequences, done = engines[rank], [list(prompt) for prompt in prompts], [0] * len(prompts)
        debugger = PrecisionDebugger(dump_path=path, **{"task": "tensor", "level": "L0", **options})
        if plant:
            plant(engine, rank)
        while waiting := [at for at, prompt in enumerate(prompts) if len(sequences[at]) < len(prompt) + new]:
            engine.batch.clear()
            counts, ends = {}, []
            for at in waiting:
                while (
                    done[at] < len(prompts[at]) - 1
                    and tuple(sequences[at][: done[at] + 1]) in engine.blocks[0].mixer.kernel.cache
                ):
                    done[at] += 1
                if count := min(chunk - len(engine.batch), len(sequences[at]) - done[at]):
                    engine.batch.extend(tuple(sequences[at][: done[at] + row + 1]) for row in range(count))
                    counts[f"r{first_rank + at}"], done[at] = count, done[at] + count
                    ends.append((at, len(engine.batch) - 1))
            ids, positions = (
                torch.tensor([read(prefix) for prefix in engine.batch])
                for read in (lambda p: p[-1], lambda p: len(p) - 1)
            )
            debugger.start(engine, rank_id=first_rank + rank, scheduled_tokens=counts)
            logits = engine.vocab(engine(input_ids=ids, positions=positions)[[row for _, row in ends]])
            debugger.stop()
            debugger.step()
            for (at, _), row in zip(ends, logits, strict=True):
                if done[at] == len(sequences[at]):
                    sequences[at].append(int(choose(row, sequences[at]) if choose else row.argmax()))
        debugger.close()
        return sequences

    with ThreadPoolExecutor(ranks) as pool:
        sequences, *_ = pool.map(run_rank, range(ranks))
    return sequences
