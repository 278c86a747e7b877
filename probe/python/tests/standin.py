"""A stand-in for an accelerator: work waits in a stream until the test runs it, and any sync is an error."""

from collections import deque

import torch

SYNCS = {"item", "tolist", "cpu", "numpy", "to", "nonzero", "__bool__", "__int__", "__float__", "__index__"}


class Stream:
    def __init__(self):
        self.waiting = deque()
        self.paused = True

    def submit(self, work):
        self.waiting.append(work)
        if not self.paused:
            self.run()

    def run(self):
        self.paused = False
        while self.waiting:
            self.waiting.popleft()()


class Event:
    done = False

    def record(self, stream):
        stream.submit(lambda: setattr(self, "done", True))

    def query(self):
        return self.done


class Backend:
    """Takes the place of `torch.npu`. Its `synchronize` is an error unless a test allows it."""

    Event = Event

    def __init__(self):
        self.stream = Stream()
        self.capturing = False
        self.may_synchronize = False

    def synchronize(self):
        assert self.may_synchronize
        self.stream.run()
        self.stream.paused = True

    def current_stream(self, device):
        return self.stream

    def is_current_stream_capturing(self):
        return self.capturing


class Device:
    type = "npu"

    def __str__(self):
        return "npu:0"


class OnDevice(torch.Tensor):
    """Copies to the host, and `add_`, go through the stream; other ops run at once."""

    device = Device()
    is_cpu = False

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        name = getattr(function, "__name__", "")
        assert name not in SYNCS, f"{name} would synchronize"
        to_host = name == "copy_" and not isinstance(args[0], cls)
        assert name != "copy_" or kwargs == {"non_blocking": True}
        if to_host or name == "add_":
            plain = [arg.as_subclass(torch.Tensor) if isinstance(arg, cls) else arg for arg in args]
            torch.npu.stream.submit(lambda: function(*plain))
            return args[0]
        return super().__torch_function__(function, types, args, kwargs)
