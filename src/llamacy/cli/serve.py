"""Serve a model over OpenAI's HTTP API."""

import argparse
import ipaddress
import os
import signal
import socket
import sys

from llamacy._support import arguments as checks
from llamacy._support.extras import optional_module
from llamacy.cli.options import (
    add_device_options,
    add_draft_option,
    add_model_options,
    add_text_options,
    add_thread_option,
    chat_default,
    find_lora_and_draft,
    model_source,
    open_draft,
    open_model,
    prefer_chat_model,
)
from llamacy.runtime.lora import LoRA
from llamacy.tasks.engine import Engine


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add_model_options(parser, chat_default("--lora or a --draft model"))
    add_device_options(parser)
    add_thread_option(parser)
    add_draft_option(parser)
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=int, default=8080, help="0 takes any free one (default: %(default)s)")
    add("--api-key", help="what clients must send as their key (default: $LLAMACY_API_KEY)")
    add("--name", help="the model's name in replies (default: the last part of its source)")
    add("-c", "--n-ctx", type=int, help="the most tokens in the cache, over all requests")
    add("--n-seq-max", type=int, default=64, help="replies made at once (default: %(default)s)")
    add("--max-requests", type=int, default=512, help="running or waiting (default: %(default)s)")
    add("--lora", metavar="PATH", help="an adapter for replies: a GGUF file or a PEFT folder")
    add_text_options(parser)


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    address = host, checks.integer("--port", port, 0, 65535)
    listener = socket.create_server(address, family=family, backlog=2048)
    # Connections inherit this, so that a token is sent as soon as it is made.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def execute(arguments: argparse.Namespace) -> None:
    uvicorn = optional_module("uvicorn", "serve")
    optional_module("fastapi", "serve")
    from llamacy.server.app import make_app
    from llamacy.server.guard import Policy
    from llamacy.server.served import Served

    key = os.environ.get("LLAMACY_API_KEY") if arguments.api_key is None else arguments.api_key
    if key == "":
        raise ValueError("the API key is empty")
    max_requests = checks.integer("--max-requests", arguments.max_requests, 1)
    find_lora_and_draft(arguments)
    prefer_chat_model(arguments)
    source, _ = model_source(arguments.model, None)
    name = arguments.name or os.path.basename(os.path.abspath(source)).removesuffix(".gguf")
    # The port is taken first, so that one in use is found before a long load.
    with _listen(arguments.host, arguments.port) as listener, open_model(arguments) as model:
        host, port = listener.getsockname()[:2]
        is_local = ipaddress.ip_address(host).is_loopback
        if not (is_local or key):
            print(
                "llamacy: anyone who can reach this port may use it; see --api-key", file=sys.stderr
            )
        lora = LoRA.load(model, arguments.lora) if arguments.lora else None
        draft = open_draft(arguments, model)
        options = {"n_ctx": arguments.n_ctx, "n_seq_max": arguments.n_seq_max}
        with Engine(
            model, n_threads=arguments.threads, kv_type=arguments.kv_type, **options
        ) as engine:
            served = Served(engine, name, model.sampling, lora, arguments.parse_special, draft)
            app = make_app(served, Policy(key, is_local, max_requests))
            server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
            # uvicorn lets replies finish, and then raises the signal again for this handler.
            signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(0))
            shown = f"[{host}]" if ":" in host else host
            print(f"Serving {name} at http://{shown}:{port}/v1", file=sys.stderr, flush=True)
            server.run([listener])
