"""Runs llama-server on a GGUF file, for this process alone, and asks it for vectors and scores."""

import json
import secrets
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from gguf import Keys, PoolingType
from torch import Tensor

from hfquant.errors import HfquantError
from hfquant.targets.gguf.file.contents import Metadata, setting
from hfquant.targets.gguf.runtime import llama_cpp
from hfquant.targets.gguf.runtime.llama_cpp import SERVER

HOST = "127.0.0.1"
TEXTS_AT_ONCE = 64


def pooled_options(metadata: Metadata, length: int) -> list[str]:
    """The options with which the server takes an embedder's or a reranker's texts of up to `length` tokens.

    A text must fit one batch. The server keeps one place of a decoder's context free, and cuts that context to the
    file's, so a decoder gets one place more than the file declares.
    """
    pooling = setting(metadata, Keys.LLM.POOLING_TYPE)
    options = [
        "--reranking" if pooling == PoolingType.RANK else "--embeddings",
        *([] if pooling else ["--pooling", "mean"]),
    ]
    if setting(metadata, Keys.Attention.CAUSAL) is False:
        return [*options, "-c", str(length), "-b", str(length), "-ub", str(length)]
    key = Keys.LLM.CONTEXT_LENGTH.format(arch=setting(metadata, Keys.General.ARCHITECTURE))
    sizes = ["-c", str(length + 1), "-b", str(length), "-ub", str(length)]
    return [*options, *sizes, "--override-kv", f"{key}=int:{length + 1}"]


@dataclass(frozen=True)
class Server:
    model: Path
    port: int
    key: str
    log: IO[bytes]

    def embeddings(self, texts: Sequence[str]) -> Tensor:
        """Returns the texts' vectors, as [texts, width]."""
        groups = (texts[first : first + TEXTS_AT_ONCE] for first in range(0, len(texts), TEXTS_AT_ONCE))
        found = (_in_order(self.post("/v1/embeddings", {"input": group})["data"]) for group in groups)
        return _numbers([one["embedding"] for group in found for one in group]).float()

    def scores(self, query: str, documents: Sequence[str]) -> Tensor:
        found = self.post("/v1/rerank", {"query": query, "documents": documents})["results"]
        return _numbers([one["relevance_score"] for one in _in_order(found)])

    def post(self, path: str, body: object) -> Any:
        try:
            status, reply = self.request("POST", path, json.dumps(body))
        except (OSError, HTTPException) as error:
            raise self.failure(f"gave no answer ({error})") from None
        if status != 200:
            raise self.failure(f"answered {reply[:200].decode(errors='replace')}")
        return json.loads(reply)

    def request(self, method: str, path: str, body: str | None = None) -> tuple[int, bytes]:
        with closing(HTTPConnection(HOST, self.port, timeout=llama_cpp.time_limit(self.model))) as connection:
            connection.request(method, path, body, {"Authorization": f"Bearer {self.key}"})
            response = connection.getresponse()
            return response.status, response.read()

    def failure(self, what: str) -> HfquantError:
        self.log.seek(0)
        return llama_cpp.failure(SERVER, self.model, what, self.log.read().decode(errors="replace"))


@contextmanager
def serving(model: Path, options: Sequence[object]) -> Iterator[Server]:
    """Yields a server that has loaded the model. It listens only on this machine, and only to a key of its own."""
    with socket.create_server((HOST, 0)) as free:
        port = free.getsockname()[1]
    arguments = [
        *llama_cpp.model_options(model),
        "--host",
        HOST,
        "--port",
        port,
        "--no-warmup",
        "--cache-ram",
        0,
        *options,
    ]
    with tempfile.TemporaryFile("a+b") as log:
        server = Server(model, port, secrets.token_hex(), log)
        environment = llama_cpp.environment() | {"LLAMA_API_KEY": server.key}
        try:
            process = subprocess.Popen(
                llama_cpp.command(SERVER, arguments),
                cwd=model.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        except OSError as error:
            raise HfquantError(f"{SERVER} is on PATH, but cannot be run: {error.strerror}. Reinstall it.") from None
        try:
            _wait_until_loaded(server, process)
            yield server
        finally:
            process.kill()
            process.wait()


def _wait_until_loaded(server: Server, process: "subprocess.Popen[bytes]") -> None:
    deadline = time.monotonic() + llama_cpp.time_limit(server.model)
    while process.poll() is None:
        with suppress(OSError, HTTPException):
            if server.request("GET", "/health")[0] == 200:
                return
        if time.monotonic() > deadline:
            raise server.failure("did not finish loading")
        time.sleep(0.02)
    raise server.failure(f"exited with status {process.returncode}")


def _numbers(values: list[Any]) -> Tensor:
    """JSON has null for a value that is not finite, which numpy reads as NaN."""
    return torch.from_numpy(np.array(values, dtype=np.float64))


def _in_order(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(results, key=lambda result: result["index"])
