"""What a benchmark is asked to measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from tgi_eagle.bench.server_address import ServerAddress
from tgi_eagle.core.errors import SetupError

MAX_STREAMS = 1024

_LLAMA_CPP_KINDS = ("f16", "bf16", "q8_0", "q4_0")


@dataclass(frozen=True)
class BenchSettings:
    data: Path | None = None
    limit: int | None = None
    max_new_tokens: int = 128
    temperature: float = 0.0
    streams: tuple[int, ...] = (1,)
    context: tuple[int, ...] = ()
    rounds: int = 1
    cached: bool = False
    transformers: bool = False
    llama_cpp: str = ""
    serving: bool = False
    out: Path | None = None
    server: Sequence[str] | None = None  # each NAME=URL
    ignore_eos: bool = False
    pause: bool = False
    pause_tokens: int = 1024

    @property
    def servers(self) -> list[ServerAddress]:
        return [ServerAddress.parse(text) for text in self.server or ()]

    @property
    def offline_contenders(self) -> list[str]:
        """The names of those that run without a server."""
        names = ["transformers"] if self.transformers else []
        names += [f"llama.cpp {kind}" for kind in self.llama_cpp.split(",") if kind]
        if self.serving:
            names.append("engine alone")
        return names

    def check(self) -> None:
        if not all(1 <= streams <= MAX_STREAMS for streams in self.streams):
            raise SetupError(f"--streams must be from 1 to {MAX_STREAMS}")
        names = ["plain", "transformers", *(server.name for server in self.servers)]
        if len(set(names)) < len(names):
            raise SetupError("each --server needs a name of its own, and not plain or transformers")
        if self.pause and self.cached:
            raise SetupError("--pause times pictures that are new, so it cannot go with --cached")
        offline = self.offline_contenders
        if offline and (self.temperature or self.cached or 1 not in self.streams):
            raise SetupError(f"{offline[0]} is timed on one greedy stream only, without --cached")
        if self.llama_cpp and not set(self.llama_cpp.split(",")) <= set(_LLAMA_CPP_KINDS):
            raise SetupError(f"--llama-cpp takes {', '.join(_LLAMA_CPP_KINDS)}")
        if self.llama_cpp and not (find_spec("llama_cpp") and find_spec("gguf")):
            raise SetupError("--llama-cpp needs `pip install 'tgi-eagle[bench]'`")
