"""What the router and the shard must agree on beyond their messages."""

from collections.abc import Sequence
from dataclasses import dataclass

# Metadata keys, which proto/eagle.proto describes.
OPTIONS_KEY = "eagle-options-bin"
REPORTS_KEY = "eagle-reports-bin"

REVISION = 3  # of proto/eagle.proto
VIDEO_REVISION = 2

VIDEO_MIMETYPE = "video/x-eagle"  # of an image chunk that holds eagle.proto's Video
MAX_VIDEO_FPS = 1000.0

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", 2**31 - 1),
    ("grpc.max_send_message_length", 2**31 - 1),
    ("grpc.max_metadata_size", 16 << 20),  # options may hold a prompt's token ids
)


def socket_path(uds_path: str, rank: int = 0) -> str:
    return f"{uds_path}-{rank}"


@dataclass(frozen=True)
class Program:
    """A shard to start. It takes `--uds-path PATH`, and exits when its standard input closes.

    It then removes the `--scratch-folder PATH` too, since a router that was killed cannot.
    """

    command: Sequence[str]
    ranks: int = 1
