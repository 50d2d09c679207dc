"""What an operator may set in the router. The names are those of the flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Literal

from tgi_eagle.wire.transport import Program

ShardSource = Program | str  # or the HOST:PORT of one that is running


@dataclass(frozen=True)
class TokenLimits:
    """Agreed with the shard at warm-up. None leaves the choice to the shard."""

    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None


@dataclass(frozen=True)
class Settings:
    max_concurrent_requests: int = 128
    max_best_of: int = 8
    max_client_batch_size: int = 16
    max_stop_sequences: int = 16
    max_top_n_tokens: int = 20
    payload_limit: int = 32 << 20
    max_bytes_in_flight: int = 128 << 20
    validation_workers: int = 4
    stream_interval_ms: int | None = None  # None: by the shard's device
    disable_grammar_support: bool = False
    api_key: str | None = None
    cors_allow_origin: Sequence[str] = ()
    image_fetch_seconds: int = 10  # 0: URLs are refused
    allow_image_network: Sequence[IPv4Network | IPv6Network] = ()
    max_step_seconds: int = 600
    graceful_termination_timeout: int = 90
    served_model_name: Sequence[str] = ()
    generation_config: Literal["none", "auto"] = "none"
