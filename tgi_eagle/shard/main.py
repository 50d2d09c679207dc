"""The shard process. Our router starts it through `main`, which is not a command for users."""

import argparse
import json
import logging
import os
import shutil
import signal
import sys
import threading
from concurrent.futures import wait
from contextlib import closing, suppress
from dataclasses import asdict

from tgi_eagle.core.errors import one_line_errors
from tgi_eagle.core.logs import LogLevel, configure_logging, set_log_level
from tgi_eagle.core.memory import share_one_heap
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.ranks import tensor_parallel_leader
from tgi_eagle.wire.transport import Program

logger = logging.getLogger(__name__)

_SIGNAL_SECONDS = 0.2
_TEXT_ONLY_IN_TGI = ("qwen3_vl", "smolvlm")  # by `model_type`, as of TGI 3.3


def shard_program(options: ModelOptions, log_level: LogLevel = "warning") -> Program:
    entry = "from tgi_eagle.shard.main import main; main()"
    command = [sys.executable, "-P", "-c", entry, json.dumps(asdict(options)), log_level]
    return Program(command, options.num_shard)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("options", type=lambda text: ModelOptions(**json.loads(text)))
    parser.add_argument("log_level")
    parser.add_argument("--scratch-folder", required=True)
    parser.add_argument("--uds-path", required=True)
    arguments = parser.parse_args()
    configure_logging(verbose=False)
    set_log_level(arguments.log_level)
    threading.Thread(target=_end_with_parent, args=[arguments.scratch_folder], daemon=True).start()

    with one_line_errors():
        run_shard(arguments.options, arguments.uds_path)


def run_shard(
    options: ModelOptions,
    uds_path: str,
    metrics_address: tuple[str, int] | None = None,
    tcp_address: str | None = None,
    is_behind_tgi: bool = False,
) -> None:
    """Loads the model, and serves it until SIGTERM or SIGINT."""
    share_one_heap()  # before the libraries start their threads
    from tgi_eagle.engine.builder import load_engine, resolved
    from tgi_eagle.shard.draft_updates import DraftUpdates
    from tgi_eagle.shard.metrics import serve_metrics
    from tgi_eagle.shard.server import marked_ready, serving

    # With --learn, the first rank may find a draft that the others need not know of.
    given, options = options, resolved(options.without_draft() if options.learn else options)
    with (
        tensor_parallel_leader(options, lambda rank: marked_ready(uds_path, rank)) as ranks,
        closing(DraftUpdates(given)) as updates,
    ):
        options = updates.options
        engine = load_engine(options, ranks.shards, updates.observe, updates.set_aside)
        if is_behind_tgi and (family := engine.target.config.model_type) in _TEXT_ONLY_IN_TGI:
            logger.warning(
                "TGI's router does not know %s, so it sends an image's URL as text and the model "
                "sees no image. For images, use `tgi-eagle serve`",
                family,
            )
        if metrics_address is not None:
            port = serve_metrics(engine, *metrics_address, updates.learning_status)
            logger.info("Metrics are on %s port %d", metrics_address[0], port)
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with (
            suppress(KeyboardInterrupt),
            serving(engine, uds_path, options, tcp_address, updates) as breakdown,
        ):
            logger.info("Ready, with a cache of %d tokens", engine.kv_cache.pool.capacity)
            # Python runs a handler on this thread, and does not wake it if another got the signal.
            while not breakdown.done():
                wait([breakdown], _SIGNAL_SECONDS)
            raise breakdown.result()


def _end_with_parent(scratch_folder: str) -> None:
    """Standard input closes however the router ends, even by SIGKILL."""
    while os.read(sys.stdin.fileno(), 4096):
        pass
    shutil.rmtree(scratch_folder, ignore_errors=True)  # another rank may have been first
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
