"""A second reader, written from docs/format.md alone. It keeps the specification true."""

import json
import math
import struct
import zlib
from collections import defaultdict

import lz4.block
import numpy as np
import xxhash

DTYPES = "f8 f4 f2 bf16 e4m3 e5m2 i8 i4 i2 i1 u8 u4 u2 u1 ?".split()  # noqa: SIM905
AXES = "batch token head channel space time other".split()  # noqa: SIM905
ROLES = "product lookup norm elementwise sum contraction convolution softmax attention experts".split()  # noqa: SIM905
PARALLELISM = ["data", "pipeline", "tensor", "expert", "context"]


class Records:
    def __init__(self, data, folder):
        self.data, self.at, self.folder, self.tensors = data, 0, folder, []

    def take(self, count):
        self.at += count
        return self.data[self.at - count : self.at]

    def uint(self):
        value = shift = 0
        while (byte := self.take(1)[0]) & 128:
            value, shift = value | (byte & 127) << shift, shift + 7
        return value | byte << shift

    def int(self):
        value = self.uint()
        return (value >> 1) ^ -(value & 1)

    def float(self):
        return struct.unpack("<d", self.take(8))[0]

    def text(self):
        return self.take(self.uint()).decode()

    def list(self, item):
        return [item() for _ in range(self.uint())]

    def optional(self, item):
        return item() if self.uint() else None

    def choice(self, *variants):
        return variants[self.uint()]()

    def variant(self, **variants):
        """The variant's name, and its fields."""
        name = list(variants)[self.uint()]
        return name, variants[name]()

    def blob(self):
        segment, offset, length, checksum = (self.uint() for _ in range(4))
        data = (self.folder / f"data-{segment:05}.bin").read_bytes()[offset : offset + length]
        assert offset % 64 == 0 and xxhash.xxh3_64_intdigest(data) == checksum
        return data

    def figures(self):
        return [self.float() for _ in range(4)] + [self.uint() for _ in range(4)]

    def tensor(self):
        kind = self.uint()
        tensor = {"dtype": DTYPES[kind] if kind < len(DTYPES) else (self.text(), self.take(1)[0])}
        tensor |= {"shape": self.list(self.uint), "strides": self.list(self.int), "device": self.text()}
        tensor |= {"storage": self.uint(), "offset": self.uint()}
        tensor["stats"] = self.choice(lambda: None, self.figures, lambda: [*self.figures(), self.take(1)[0]])
        tensor["hash"] = self.optional(self.uint)
        by_layout = lambda: self.pixel_sketch(tensor), lambda: self.thinned(tensor)
        tensor |= self.choice(dict, lambda: {"elements": self.blob()}, self.sketch, *by_layout)
        tensor["gap"] = bool(self.uint())
        self.tensors.append(tensor)
        return tensor

    def sketch(self):
        groups = self.uint()
        return {"sketch": np.frombuffer(self.blob(), "<f4").reshape(groups, -1)}

    def pixel_sketch(self, tensor):
        groups, numbers = self.uint(), np.frombuffer(self.blob(), "<f4")
        pixels, channels = np.split(numbers, [groups * (1 + min(64, tensor["shape"][1]))])
        return {"pixel_sketch": pixels.reshape(groups, -1), "channel_sketch": channels.reshape(-1, 9)}

    def thinned(self, tensor):
        count, data, width = self.uint(), self.blob(), tensor["shape"][-1]
        rows, blocks, size = math.prod(tensor["shape"][:-1]), -(-width // 32), 4 if tensor["dtype"] == "f4" else 2
        has_roots = tensor["dtype"] == "bf16"
        codes = ("u1", (-(-blocks // 2), 3)) if has_roots else (f"<i{size}", (blocks,))
        sketches = np.frombuffer(data, np.dtype([("unit", "<f4"), ("codes", *codes)]), rows, 4 * count)
        multiples = sketches["codes"]
        if has_roots:
            pairs = multiples @ [1, 1 << 8, 1 << 16]
            roots = (np.stack([pairs & 0xFFF, pairs >> 12], -1).reshape(rows, -1)[:, :blocks] ^ 0x800) - 0x800
            multiples = roots * abs(roots)
        rest = data[4 * count + sketches.nbytes :]
        rough = np.frombuffer(rest[count * width * size :], np.dtype([("step", "<u2"), ("multiples", "i1", (32,))]))
        steps = (rough["step"].astype("<u4") << 16).view("<f4")
        return {
            "whole_rows": np.frombuffer(data, "<u4", count),
            "sums": sketches["unit"][:, None] * multiples,
            "their_elements": rest[: count * width * size],
            "rough_copy": (steps[:, None] * rough["multiples"]).reshape(rows, -1)[:, :width] if len(rough) else None,
        }

    def unread(self):
        causes = dict.fromkeys(["Failed", "NoStorage", "TooManyValues", "NestedTooDeeply"], str)
        return self.variant(**causes, Kind=self.text, FusedAway=str, HoldsNothing=self.text)

    def slots(self):
        variants = (dict, self.uint, self.int, self.float, self.text, self.text, self.tensor, self.unread)
        return self.list(lambda: (self.text(), self.choice(*variants)))

    def site(self):
        return self.uint(), self.text(), self.text(), self.text(), self.optional(lambda: (self.text(), self.uint()))

    def row_run(self):
        return self.optional(self.text), self.uint(), self.optional(self.uint), self.list(self.int), self.list(self.int)

    def role(self):
        return ROLES[self.uint()]

    def pair(self):
        return self.uint(), self.uint()

    def axes(self):
        return ["inputs", "outputs"][self.uint()], self.uint(), self.list(lambda: AXES[self.uint()])

    def stated(self):
        call, edges = self.uint(), self.list(lambda: (self.uint(), self.uint(), self.uint()))
        return call, edges, self.list(self.axes), self.optional(self.role)

    def state(self):
        access, name, request = ["read", "written"][self.uint()], self.text(), self.optional(self.text)
        return access, name, request, self.optional(self.pair), self.optional(self.uint), self.uint()

    def origin(self):
        return self.uint(), self.uint(), self.text(), self.uint()

    def objection(self):
        where = self.uint(), self.list(self.pair), self.list(self.pair), self.uint(), self.optional(self.origin)
        return *where, self.variant(Unknown=str, Zeros=str, Foreign=lambda: (self.origin(), self.pair(), self.uint()))

    def cause(self):
        return self.variant(
            State=self.objection,
            Nonsense=self.pair,
            Loop=lambda: (*self.pair(), self.uint()),
            NanLogits=self.uint,
            UnlikelyPrompt=lambda: (self.float(), self.float()),
            DraftsRejected=lambda: (self.float(), self.float()),
        )

    def story(self):
        return *self.pair(), self.optional(self.text), self.list(self.int), self.list(self.int), *self.pair()

    def step_record(self):
        return self.variant(
            Enter=lambda: (self.uint(), self.optional(self.uint), self.uint(), self.site(), self.slots()),
            Exit=lambda: (self.uint(), self.optional(self.text), self.slots(), self.uint()),
            Rows=lambda: self.list(self.row_run),
            Stated=self.stated,
            Key=self.float,
            State=self.state,
        )

    def run_record(self):
        return self.variant(
            Weight=lambda: (self.text(), self.text(), self.uint(), self.tensor()),
            Gap=lambda: (self.uint(), self.uint(), self.uint()),
            Setting=lambda: (self.text(), self.text()),
            End=lambda: self.optional(self.text),
            Table=lambda: (self.text(), self.uint(), self.optional(self.uint)),
            Discard=self.uint,
            Idle=self.uint,
            ClassRole=lambda: (self.text(), self.role()),
            Mesh=lambda: {kind: self.pair() for kind in PARALLELISM},
            WeightsFrom=self.uint,
            Alarm=lambda: (self.uint(), self.optional(self.text), self.cause(), self.optional(self.story)),
            Watched=lambda: [self.uint() for _ in range(6)],
        )


def read_tensors(folder):
    """Every tensor of one rank, weights included, in the order of the index."""
    return read(folder)[1]


def read(folder):
    """The fields of one rank's records by their kind, and its tensors."""
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format"] == "probe-dump" and manifest["version"] in (1, 2)
    index, found, tensors = (folder / "index.bin").read_bytes(), defaultdict(list), []
    while index:
        magic, _, stored, raw, body_crc, header_crc = struct.unpack_from("<4sQIIII", index)
        body = index[28 : 28 + stored]
        assert (zlib.crc32(index[:24]), zlib.crc32(body)) == (header_crc, body_crc)
        records = Records(lz4.block.decompress(body, raw), folder)
        while records.at < raw:
            kind, fields = {b"PRBS": records.step_record, b"PRBR": records.run_record}[magic]()
            found[kind].append(fields)
        index, tensors = index[28 + stored :], tensors + records.tensors
    return found, tensors


def mix(seed):
    z = (seed + 0x9E3779B97F4A7C15) % 2**64
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
    return z ^ z >> 31


def sketch_of(rows, groups):
    """For a matrix of ordinary values."""
    sketch = np.zeros((groups, 1 + min(64, rows.shape[1])))
    for (row, column), value in np.ndenumerate(rows):
        fold, group = divmod(row, groups)
        negations = (mix(column // 64) >> column % 64 & 1) + (mix(2**64 - 1 - fold) & 1 if fold else 0)
        sketch[group, 1 + column % 64] += value * (-1) ** negations
        sketch[group, 0] += value**2
    sketch[:, 0] **= 0.5
    return sketch


def channel_sketch_of(pixels):
    sketch = np.zeros((pixels.shape[1], 9))
    sketch[:, 0] = np.linalg.norm(pixels, axis=0)
    for row, values in enumerate(pixels):
        fold, bucket = divmod(row, 8)
        sketch[:, 1 + bucket] += values * (-1) ** (mix(2**64 - 1 - fold) & 1 if fold else 0)
    return sketch


def block_sums_of(rows):
    """For a matrix whose width is a multiple of 32."""
    signs = [(-1) ** (0x9A314C4C >> channel & 1) for channel in range(32)]
    return rows.reshape(len(rows), -1, 32) @ signs
