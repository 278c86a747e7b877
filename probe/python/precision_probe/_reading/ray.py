"""Carries the jobs of `probe compare --ray` to a cluster's nodes. It knows nothing of what they hold.

The command talks to it over standard input and output, in frames that each start with a length of eight bytes. It
replies with the nodes' names. Then it reads a list of jobs and a message for each, and replies with each job's number
and answer as they come; and so on until its input ends.
"""

from __future__ import annotations

import json
import logging
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

_CONNECT_SECONDS = 10
_RETRIES = 5
"""For a job whose worker dies."""


class Failure(Exception):
    """Its text is for the user."""


class Job(NamedTuple):
    label: str
    nodes: Sequence[int]
    message: bytes


def answer(version: str, message: bytes) -> bytes:
    """Runs on a node."""
    from precision_probe import _native

    if version != _native.VERSION:
        raise RuntimeError(f"it has precision-probe {_native.VERSION}, and this machine has {version}")
    return _native.answer(message)


class Cluster:
    def __init__(self, address: str, version: str) -> None:
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        try:
            import ray
        except ImportError:
            raise Failure("--ray needs Ray here and on each node: pip install 'precision-probe[ray]'") from None
        try:
            # Ray itself would keep trying for minutes.
            if address != "auto":
                host, _, port = address.rpartition("//")[2].rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (OSError, ValueError, OverflowError) as error:
            raise Failure(f"no Ray cluster answers at {address}: {error}") from None
        except (RuntimeError, ray.exceptions.RayError) as error:
            raise Failure(f"the Ray cluster at {address} cannot be joined: {error}") from None
        nodes = [node for node in ray.nodes() if node["Alive"]]
        self.names = [f"{node['NodeManagerHostname']} (node {node['NodeID'][:8]})" for node in nodes]
        self._ray, self._version, self._ids = ray, version, [node["NodeID"] for node in nodes]
        # A serving cluster has reserved its CPUs. Each node gets one job at a time, which uses all its cores.
        self._task = ray.remote(num_cpus=0, max_retries=_RETRIES)(answer)
        self._lost: dict[int, str] = {}

    def run(self, jobs: Sequence[Job]) -> Iterator[tuple[int, bytes]]:
        """A lost node's jobs go to the others that hold the same ranks."""
        waiting, running = list(range(len(jobs))), dict[Any, tuple[int, int]]()
        while waiting or running:
            for node in {*range(len(self._ids))} - {*self._lost} - {node for _, node in running.values()}:
                number = next((number for number in waiting if node in jobs[number].nodes), None)
                if number is not None:
                    waiting.remove(number)
                    running[self._start(jobs[number], node)] = (number, node)
            if not running:
                node = jobs[waiting[0]].nodes[0]
                raise Failure(f"{self.names[node]} failed, and no other node can stand in: {self._lost[node]}")
            [done], _ = self._ray.wait(list(running))
            number, node = running.pop(done)
            try:
                yield number, self._ray.get(done)
            except self._ray.exceptions.RayError as error:
                self._lost[node] = str(getattr(error, "cause", None) or error).strip().partition("\n")[0]
                waiting.append(number)

    def _start(self, job: Job, node: int) -> Any:
        there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(self._ids[node], soft=False)
        task = self._task.options(name=f"probe {job.label}", scheduling_strategy=there)
        return task.remote(self._version, job.message)


def _receive(pipe: BinaryIO) -> bytes:
    return pipe.read(int.from_bytes(pipe.read(8), "little"))


def _send(pipe: BinaryIO, reply: dict[str, Any], *more: bytes) -> None:
    for frame in (json.dumps(reply).encode(), *more):
        pipe.writelines([len(frame).to_bytes(8, "little"), frame])
    pipe.flush()


def main(address: str, version: str) -> None:
    # Whatever Ray prints must stay out of the frames.
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        cluster = Cluster(address, version)
        _send(replies, {"nodes": cluster.names})
        while listed := _receive(requests):
            jobs = [Job(label, nodes, _receive(requests)) for label, nodes in json.loads(listed)]
            for number, result in cluster.run(jobs):
                _send(replies, {"answer": number}, result)
    except Failure as failure:
        _send(replies, {"error": str(failure)})
    except (BrokenPipeError, KeyboardInterrupt):
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
