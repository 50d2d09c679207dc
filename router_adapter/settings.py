"""What an operator may set in the router. The names are those of the flags."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network
from typing import Literal, NamedTuple

from tgi_eagle.wire.transport import Program

ShardSource = Program | str  # or the HOST:PORT of one that is running


class ByteLimits(NamedTuple):
    payload: int
    in_flight: int


USUAL_BYTES = ByteLimits(32 << 20, 128 << 20)
VIDEO_BYTES = ByteLimits(128 << 20, 384 << 20)  # a phone records 1 to 2 MB a second at 1080p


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
    payload_limit: int | None = None  # None: by the model, as below
    max_bytes_in_flight: int | None = None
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

    def byte_limits(self, takes_videos: bool) -> ByteLimits:
        defaults = VIDEO_BYTES if takes_videos else USUAL_BYTES
        payload = self.payload_limit or defaults.payload
        # A body and the files that it links to must fit, if they are alone.
        return ByteLimits(payload, max(self.max_bytes_in_flight or defaults.in_flight, 2 * payload))
