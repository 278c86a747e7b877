"""A server with vLLM's API, whose tokens are bytes: python toy_server.py --port N [--quirk NAME ...]

Its logits are a hash of the text, or with --model those of a tiny Llama, which a recorder can see.
"""

import argparse
import json
import math
import random
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

VOCABULARY = range(32, 127)
CONTEXT = 1000


class Engine:
    def __init__(self, quirks, model=None):
        self.quirks, self.model, self.lock, self.served = set(quirks), model, threading.Lock(), []

    def tokenize(self, body):
        end = " " if "template" in self.quirks else "\n"
        text = body.get("prompt") or "".join(f"<{it['role']}>{end}{it['content']}" for it in body["messages"])
        shift = "vocabulary" in self.quirks
        return [1] * ("no_bos" not in self.quirks) + [byte % 127 + shift for byte in text.encode()]

    def detokenize(self, tokens):
        return "".join(chr(token - ("vocabulary" in self.quirks)) if token > 1 else "<s>" for token in tokens)

    def logits(self, tokens, is_hit):
        if self.model:
            return self.model(tokens)
        exact, noise = random.Random(hash(tuple(tokens))), random.Random()
        spoilt = {"all": True, "long": len(tokens) > 700, "hit": is_hit}
        size = 2.0 if any(spoilt.get(quirk) for quirk in self.quirks) else 0.03 * ("bf16" in self.quirks)
        size = 0.2 if "slight" in self.quirks else size
        noise.seed(hash((*tokens, 0)))
        return {token: exact.gauss(0, 2) + noise.gauss(0, size) for token in VOCABULARY}

    def complete(self, body):
        tokens = list(body["prompt"]) if isinstance(body.get("prompt"), list) else self.tokenize(body)
        start = (body.get("cache_salt"), tokens[:64])
        is_hit, length = len(tokens) > 64 and start in self.served, len(tokens)
        self.served.append(start)
        name = "token_id:{}".format if body.get("return_tokens_as_token_ids") else chr
        likeliest = []
        for _ in range(body["max_tokens"]):
            logits = self.logits(tokens, is_hit)
            total = math.log(sum(map(math.exp, logits.values())))
            best = sorted(logits, key=logits.get, reverse=True)[:10]
            likeliest.append({name(token): logits[token] - total for token in best})
            tokens.append(best[-1 if "sampler" in self.quirks else 0])
        logprobs = {"tokens": list(map(name, tokens[length:])), "top_logprobs": likeliest}
        logprobs = None if "no_logprobs" in self.quirks else logprobs
        return {"choices": [{"logprobs": logprobs}], "usage": {"prompt_tokens": length}}

    def answer(self, path, body):
        """The status and the reply."""
        is_plain = "plain" in self.quirks
        if path == "/v1/models":
            context = 400 if "short_context" in self.quirks else CONTEXT
            return 200, {"data": [{"id": "toy", "owned_by": "x" if is_plain else "vllm", "max_model_len": context}]}
        if path == "/tokenize" and not is_plain:
            return 200, {"tokens": self.tokenize(body)}
        if path == "/detokenize" and not is_plain:
            return 200, {"prompt": self.detokenize(body["tokens"])}
        if path != "/v1/completions":
            return 200 if path == "/health" else 404, {}
        if "hang" in self.quirks:
            print("stuck in a collective", flush=True)
            time.sleep(3600)
        if "nan" in self.quirks:
            return 400, {"error": {"message": "Out of range float values are not JSON compliant: nan"}}
        if "refuse" in self.quirks or ("short_context" in self.quirks and len(body["prompt"]) > 400):
            return 400, {"error": {"message": "the queue is full"}}
        with self.lock:
            return 200, self.complete(body)


def server(engine, port=0, key=None, redirect=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            given = self.headers.get("Authorization")
            if redirect:
                status, reply = 307, {}
            elif key and self.path != "/health" and given != f"Bearer {key}":
                status, reply = 401, {"error": f"{given} is not the key"}
            else:
                status, reply = engine.answer(self.path, body)
            self.send_response(status)
            self.send_header("Location", f"{redirect}{self.path}")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *_):
            pass

    return ThreadingHTTPServer(("127.0.0.1", port), Handler)


def tiny_model(gain):
    import torch
    from toys import tiny_llama

    torch.manual_seed(0)
    model = tiny_llama()
    site = model.model.layers[1].mlp.down_proj
    site.forward = lambda x: gain * torch.nn.functional.linear(x, site.weight)

    def logits(tokens):
        with torch.no_grad():
            ids = torch.tensor([tokens]) % model.config.vocab_size
            row = model(ids, logits_to_keep=1).logits[0, -1].tolist()
        return {token: 20 * row[token % len(row)] + token / 1000 for token in VOCABULARY}

    return logits


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("--quirk", action="append", default=[])
    parser.add_argument("--api-key")
    parser.add_argument("--model", type=float, metavar="GAIN")
    args = parser.parse_args()
    print("started with", sys.argv, flush=True)
    if "crash" in args.quirk:
        sys.exit("out of memory")
    if "never_up" in args.quirk:
        time.sleep(3600)
    server(Engine(args.quirk, args.model and tiny_model(args.model)), args.port, args.api_key).serve_forever()
