"""An unmodified llama.cpp against Transformers."""

import concurrent.futures
import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import precision_probe
import pytest
import torch
import transformers

from portlab.conversion import convert, numbers_of, weights_of

SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"
TEXTS = ["The tide had turned by noon, and the boats that lay in the mud began to", "Two and two make four, and three"]
NEW_TOKENS = 3


@pytest.fixture(autouse=True)
def llama_cpp():
    assert shutil.which("llama-server"), "these tests need llama.cpp on the PATH; with micromamba, test.sh installs it"


def smol():
    """Its first layers, which is enough to pair every kind of module."""
    return transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32, num_hidden_layers=6)


def mixture():
    sizes = {"vocab_size": 49152, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=3, initializer_range=0.05, **sizes, **experts)
    return transformers.Qwen3MoeForCausalLM(config).eval()


def record_golden(model, tokenizer, path, texts=TEXTS[:1]):
    with precision_probe.record(model, path):
        for text in texts:
            inputs = transformers.AutoTokenizer.from_pretrained(tokenizer)(text, return_tensors="pt")
            model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)


def completion(file, *flags):
    return ["llama-completion", "-m", file, "-p", TEXTS[0], "-n", NEW_TOKENS, "--temp", 0, "-c", 256, "-no-cnv", *flags]


def compared(probe, file, *flags):
    probe("run", "--dump-path", file.stem, "--", *completion(file, *flags))
    return probe("compare", file.stem, "golden")


@pytest.mark.parametrize(
    ("make", "tokenizer", "weight", "place"),
    [
        (smol, SMOL, "blk.4.ffn_up.weight", "model.layers.4.mlp.up_proj"),
        (
            lambda: transformers.AutoModelForCausalLM.from_pretrained(GPT2),
            GPT2,
            "blk.3.attn_output.weight",
            "transformer.h.3.attn.c_proj",
        ),
        (mixture, SMOL, "blk.1.ffn_down_exps.weight", "model.layers.1.mlp"),
    ],
)
def test_a_right_file_matches_and_a_wrong_weight_is_named(tmp_path, probe, make, tokenizer, weight, place):
    model = make()
    record_golden(model, tokenizer, tmp_path / "golden")
    for kind, flags in [("F16", ()), ("F32", ("--flash-attn", "off", "--ubatch-size", 8))]:
        ran = compared(probe, convert(model, tmp_path / f"{kind}.gguf", kind, tokenizer), *flags)
        assert ran.status == 0 and ran.json["coverage"]["compared"] > 100, ran.out
    weights = weights_of(model)
    weights[weight] = 1.1 * weights[weight]
    ran = compared(probe, convert(model, tmp_path / "wrong.gguf", "F16", tokenizer, weights))
    assert ran.status == 1 and ran.json["first_divergence"]["golden_module"].startswith(place), ran.out


def test_recording_changes_no_word_and_follows_the_options(tmp_path, probe):
    command = completion(convert(smol(), tmp_path / "m.gguf", "Q8_0", SMOL))
    plain = subprocess.run(list(map(str, command)), capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert probe("run", "--dump-path", "all", "--", *command).out == plain.stdout
    probe("run", "--dump-path", "some", "--step", "1", "--modules", "blk.2.ffn", "--", *command)
    entries = list(precision_probe.open_dump(tmp_path / "some").entries())
    assert {entry.step for entry in entries} == {1}
    assert "blk.2.ffn.ffn_up" in str(entries) and "blk.3" not in str(entries)


def test_a_static_build_is_named_and_runs_on(tmp_path, probe):
    shutil.copy(shutil.which("echo"), tmp_path / "llama-cli")
    ran = probe("run", "--dump-path", "none", "--", "./llama-cli", "hello")
    assert ran.out == "hello\n" and "-DBUILD_SHARED_LIBS=ON" in ran.err


def test_a_build_with_other_structs_is_named_and_runs_on(tmp_path, probe):
    source = """
        static char tensor[4096];
        void *ggml_init() { return tensor; } void ggml_free() {} void *ggml_new_tensor_2d() { return tensor; }
        void *ggml_mul_mat() { return tensor; } void *ggml_transpose() { return tensor; }
        void *ggml_set_name() { return tensor; } void *ggml_get_data() { return 0; }
        struct batch { void *fields[7]; };
        int llama_decode(void *context, struct batch batch) { return 7; }
    """
    main = "struct batch { void *f[7]; }; int llama_decode(void *, struct batch);"
    main += "int main() { return llama_decode(0, (struct batch){0}); }"
    for text, flags in [(source, "-shared -fPIC -o libllama.so"), (main, f"-o app -L. -lllama -Wl,-rpath,{tmp_path}")]:
        subprocess.run(["cc", "-xc", "-", *flags.split()], input=text, text=True, cwd=tmp_path, check=True)
    ran = probe("run", "--dump-path", "none", "--", "./app")
    assert ran.status == 7 and "has structs or functions that probe does not know" in ran.err


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def server(file, port):
    return ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", port, "-c", 4096, "-np", 2, "-t", 1]


def serve_two_at_once(file, dump):
    port = free_port()
    command = [sys.executable, "-m", "precision_probe", "run", "--dump-path", dump, "--", *server(file, port)]

    def ask(text):
        request = json.dumps({"prompt": text, "n_predict": NEW_TOKENS, "temperature": 0}).encode()
        urllib.request.urlopen(f"http://127.0.0.1:{port}/completion", request).read()

    with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
        try:
            for _ in range(300):
                with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.1)
            with concurrent.futures.ThreadPoolExecutor() as pool:
                list(pool.map(ask, TEXTS))
        finally:
            process.send_signal(signal.SIGTERM)


def test_a_server_with_two_requests_at_once(tmp_path, probe):
    model = smol()
    record_golden(model, SMOL, tmp_path / "golden", TEXTS)
    serve_two_at_once(convert(model, tmp_path / "right.gguf", "F16", SMOL), tmp_path / "right")
    ran = probe("compare", "right", "golden")
    assert ran.status == 0 and "of 2 requests" in ran.out, ran.out
    numbers = {**numbers_of(model), "rope.freq_base": 10_000.0}
    serve_two_at_once(convert(model, tmp_path / "wrong.gguf", "F16", SMOL, numbers=numbers), tmp_path / "wrong")
    ran = probe("compare", "wrong", "golden")
    assert ran.status == 1 and ran.json["first_divergence"]["golden_module"] == "model.layers.0.self_attn", ran.out


def test_two_servers_are_diagnosed_from_their_command_lines(tmp_path, probe):
    model = smol()
    weights = weights_of(model)
    weights["blk.2.attn_v.weight"] = weights["blk.1.attn_v.weight"]
    files = [convert(model, tmp_path / f"{name}.gguf", "F16", SMOL, own) for name, own in [("a", weights), ("b", None)]]
    target, golden = (" ".join(map(str, server(file, free_port()))) for file in files)
    (tmp_path / "prompts.txt").write_text("\n".join(TEXTS))
    ran = probe("diagnose", "--target", target, "--golden", golden, "--prompts", "prompts.txt")
    assert ran.status == 1 and ran.json["first_divergence"]["module"] == "blk.2.attn.attn_v", ran.out + ran.err
