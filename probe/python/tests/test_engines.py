"""TEI, SGLang and a vLLM worker's end, by stand-ins that follow their source; and what is said of a run of nothing."""

import signal
import sys

import pytest
from precision_probe import compare, open_dump
from test_alignment import PROMPTS, culprit, generate
from test_run import TEI_SERVER, launch


def test_tei_is_killed_after_a_whole_step_and_its_own_calls_are_left_out(tmp_path, probe):
    (tmp_path / "text_embeddings_server").mkdir()
    (tmp_path / "text_embeddings_server" / "server.py").write_text(TEI_SERVER)
    source = """
        import asyncio, os, time, types
        from text_embeddings_server.server import EmbeddingService
        from precision_probe._messages import say
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        for ids in ([0], [0] * 8, [1, 2, 3], [0]):
            request = types.SimpleNamespace(input_ids=ids, cu_seq_lengths=[0, len(ids)])
            asyncio.run(EmbeddingService().Embed(request, None))
        say("a warning")
        from precision_probe._engines import tei
        tei._session_of_process().flush()
        os.kill(os.getpid(), 9)
    """
    said = launch(tmp_path, source).stderr
    assert "recorded step 0 " in said and "probe: a warning" in said and "breaks off" not in said
    assert probe("check", "dump").status == 0


VLLM_WORKER = """
    import os, time
    from types import SimpleNamespace
    import torch
    from precision_probe import open_dump
    from precision_probe._engines import new_session, vllm
    from toys import IDS, Stack
    sys.modules["vllm.v1.worker.worker_base"] = SimpleNamespace()

    class Worker:
        model, model_runner, is_doomed = Stack(), SimpleNamespace(), False
        vllm_config = SimpleNamespace(parallel_config=SimpleNamespace())
        def get_model(self):
            return self.model
        def load_model(self):
            pass
        def execute_model(self, scheduled):
            if self.is_doomed:
                os.kill(os.getpid(), 9)
            if scheduled.total_num_scheduled_tokens:
                self.model(IDS)
            return SimpleNamespace()

    def step(new=(), finished=()):
        requests = [SimpleNamespace(req_id=name, prompt_token_ids=[1], num_computed_tokens=0) for name in new]
        worker.execute_model(SimpleNamespace(
            scheduled_new_reqs=requests, finished_req_ids=finished, total_num_scheduled_tokens=len(new),
            num_scheduled_tokens=dict.fromkeys(new, 1),
            scheduled_cached_reqs=SimpleNamespace(req_ids=[], num_computed_tokens=[]),
        ))

    def is_written(op):
        if not os.path.exists("dump/rank0/manifest.json"):
            return False
        dump = open_dump("dump")
        return dump.steps and any(entry.op == op for entry in dump.entries())

    worker, session = Worker(), new_session()
    vllm._Worker(worker, session)
    worker.load_model()
    step(new=["a", "b"])
    step(finished={finished})
    # The queue keeps its order, so once this is on the disk, all before it is.
    session.tap.save(0, "last", torch.ones(1))
    while not is_written("last"):
        time.sleep(0.01)
    worker.is_doomed = True
    step(new={next_requests})
"""


@pytest.mark.parametrize(
    ("finished", "next_requests", "is_whole"),
    [(["a", "b"], [], True), (["a"], [], False), (["a", "b"], ["c"], False)],
    ids=["idle", "with a request unfinished", "before the first call of its next step"],
)
def test_a_vllm_worker_that_is_killed_has_a_whole_dump_only_if_it_was_idle(
    tmp_path, probe, finished, next_requests, is_whole
):
    done = launch(tmp_path, VLLM_WORKER.format(finished=finished, next_requests=next_requests))
    assert done.returncode == 128 + signal.SIGKILL, done.stderr
    assert "recorded step" in done.stderr and ("breaks off" not in done.stderr) == is_whole
    assert (probe("check", "dump").status == 0) == is_whole


SGLANG_RUNNER = """
import dataclasses, types
import torch
from toy_engine import Engine, Group

@dataclasses.dataclass
class ForwardBatch:
    forward_mode: object
    rids: list
    input_ids: torch.Tensor
    positions: torch.Tensor
    seq_lens_cpu: torch.Tensor
    extend_seq_lens_cpu: list = None
    extend_prefix_lens_cpu: list = None

class ForCausalLM(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.model = Engine(torch.float32, Group(1), 0)
        self.logits_processor = self.model._modules.pop("vocab")
        self.model.forward = lambda ids, positions, batch: Engine.forward(self.model, ids, positions)

    def forward(self, ids, positions, batch):
        ends = torch.tensor(batch.extend_seq_lens_cpu or [1] * len(batch.rids)).cumsum(0) - 1
        return self.logits_processor(self.model(ids, positions, batch)[ends])

class ModelRunner:
    is_draft_worker = False

    def initialize(self):
        self.model = ForCausalLM()

    def forward(self, forward_batch):
        return self.model.forward(forward_batch.input_ids, forward_batch.positions, forward_batch)

    def sample(self, logits, forward_batch):
        return logits.argmax(-1)
"""

SGLANG_SCHEDULER = """
    import torch, types
    from sglang.srt.model_executor.model_runner import ForwardBatch, ModelRunner
    from toys import change_output
    runner, texts, done = ModelRunner(), PROMPTS, [0] * len(PROMPTS)
    runner.initialize()
    if FAULTY:
        change_output(runner.model.model.blocks[1].ffn.both, lambda out: 2 * out)
    for step in range(3):
        prefixes = [tuple(text[: end + 1]) for text, first in zip(texts, done) for end in range(first, len(text))]
        runner.model.model.batch[:] = prefixes
        mode = types.SimpleNamespace(is_idle=lambda: False, is_decode=lambda: step > 0)
        ids, positions = torch.tensor([it[-1] for it in prefixes]), torch.tensor([len(it) - 1 for it in prefixes])
        lengths = [len(text) for text in texts]
        extended = (lengths, done) if step == 0 else ()
        batch = ForwardBatch(mode, ["a", "b", "c"], ids, positions, torch.tensor(lengths), *extended)
        sampled, done = runner.sample(runner.forward(batch), batch).tolist(), lengths
        texts = [[*text, token] for text, token in zip(texts, sampled)]
"""


@pytest.mark.parametrize("faulty", [False, True])
def test_sglang_against_transformers(tmp_path, faulty):
    (package := tmp_path / "sglang" / "srt" / "model_executor").mkdir(parents=True)
    (package / "model_runner.py").write_text(SGLANG_RUNNER)
    done = launch(tmp_path, f"    PROMPTS, FAULTY = {PROMPTS}, {faulty}{SGLANG_SCHEDULER}")
    assert "recorded steps 0-2" in done.stderr, done.stderr
    assert not any("seq_lens" in entry.slot for entry in open_dump(tmp_path / "dump").entries())
    report = compare(tmp_path / "dump", generate(tmp_path / "golden"))
    assert culprit(report) == "model.blocks.1.ffn.both" if faulty else report, report


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ([sys.executable, "-c", "raise SystemExit(4)"], "failed with status 4"),
        ([sys.executable, "-c", "import json"], "no model of a runtime that probe knows"),
        ([sys.executable, "-S", "-c", "pass"], "lacks the package"),
        (["true"], "true is no runtime that probe knows"),
        (["sh", "-c", "sleep 2 >/dev/null 2>&1 &"], "has left a process running"),
    ],
)
def test_why_nothing_was_recorded(probe, words, reason):
    assert reason in probe("run", "--dump-path", "dump", "--", *words).err
