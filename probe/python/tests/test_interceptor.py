"""The one wrapper around a framework's module calls."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

from precision_probe._recording.calls import Interceptor


def test_two_threads_that_start_recording_at_once_wrap_the_call_once():
    class Module:
        def __call__(self):
            pass

    wrappers, both_inside = [], threading.Barrier(2)

    def hide(code):
        wrappers.append(code)
        with contextlib.suppress(threading.BrokenBarrierError):
            both_inside.wait(0.2)

    interceptor = Interceptor(Module, lambda: False, hide)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: interceptor.install(), range(2)))
    assert len(wrappers) == 1
    interceptor.uninstall()
    interceptor.uninstall()
