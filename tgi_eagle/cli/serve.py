"""`tgi-eagle serve`: the router and its shard."""

import asyncio
import logging
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Literal

from typer import Option

from router_adapter.settings import USUAL_BYTES, VIDEO_BYTES, Settings, TokenLimits
from tgi_eagle.cli import flags
from tgi_eagle.cli.learning_flags import LEARNING
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.logs import LogLevel, configure_logging, set_log_level
from tgi_eagle.core.memory import unmap_large_blocks
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.shipped import with_default_model
from tgi_eagle.shard.main import shard_program

logger = logging.getLogger(__name__)


def _limit(
    kind: Any, variable: str, meaning: str, least: int = 1, most: int = 2**31 - 1, **options: Any
) -> Any:
    return flags.flag("Limits", kind, variable, meaning, min=least, max=most, **options)


def _by_model(usual: int, with_videos: int) -> str:
    return f"{usual >> 20} MiB, or {with_videos >> 20} if the model takes videos"


_TOKEN_LIMITS: flags.Flags = {
    "max_input_tokens": _limit(int | None, "MAX_INPUT_TOKENS", "Of one prompt."),
    "max_total_tokens": _limit(
        int | None, "MAX_TOTAL_TOKENS", "Of one prompt and its answer.", least=2
    ),
    "max_batch_prefill_tokens": _limit(
        int | None, "MAX_BATCH_PREFILL_TOKENS", "Prompt tokens a step."
    ),
}
_SETTINGS: flags.Flags = {
    "served_model_name": flags.flag(
        None,
        list[str],
        "TGI_EAGLE_SERVED_MODEL_NAME",
        "The model's name on OpenAI's routes; may repeat.",
        show_default="--model-id",
    ),
    "generation_config": flags.flag(
        None,
        Literal["none", "auto"],
        "TGI_EAGLE_GENERATION_CONFIG",
        "auto takes the sampling defaults of OpenAI's routes from the checkpoint.",
    ),
    "graceful_termination_timeout": _limit(
        int, "GRACEFUL_TERMINATION_TIMEOUT", "Seconds to drain for, after a signal."
    ),
    "max_concurrent_requests": _limit(
        int, "MAX_CONCURRENT_REQUESTS", "Queued or running; more get status 429."
    ),
    "max_best_of": _limit(int, "MAX_BEST_OF", "Choices of one prompt, by `best_of` or `n`."),
    "max_client_batch_size": _limit(int, "MAX_CLIENT_BATCH_SIZE", "Prompts in one request."),
    "max_stop_sequences": _limit(int, "MAX_STOP_SEQUENCES", "Of one request.", least=0),
    "max_top_n_tokens": _limit(int, "MAX_TOP_N_TOKENS", "Alternatives shown for a token.", least=0),
    "payload_limit": _limit(
        int | None,
        "PAYLOAD_LIMIT",
        "Bytes of a body, and of the images and videos that it links to.",
        show_default=_by_model(USUAL_BYTES.payload, VIDEO_BYTES.payload),
    ),
    "max_bytes_in_flight": _limit(
        int | None,
        "TGI_EAGLE_MAX_BYTES_IN_FLIGHT",
        "Of all bodies and linked files in memory; never below two payloads.",
        most=2**63 - 1,
        show_default=_by_model(USUAL_BYTES.in_flight, VIDEO_BYTES.in_flight),
    ),
    "validation_workers": _limit(
        int, "VALIDATION_WORKERS", "Requests that are preprocessed at once.", most=16
    ),
    "stream_interval_ms": flags.flag(
        "Limits",
        int | None,
        "TGI_EAGLE_STREAM_INTERVAL_MS",
        "Steps that fit in this are sent together.",
        min=0,
        max=1000,
        show_default="0 on a GPU, 100 on a CPU",
    ),
    "api_key": flags.flag("Access", str | None, "API_KEY", "Require this bearer token."),
    "cors_allow_origin": flags.flag(
        "Access",
        list[str],
        "CORS_ALLOW_ORIGIN",
        "Let its pages call us; may repeat.",
        show_default=False,
    ),
    "image_fetch_seconds": flags.flag(
        "Access",
        int,
        "TGI_EAGLE_IMAGE_FETCH_SECONDS",
        "To fetch images and videos; 0 refuses URLs.",
        min=0,
    ),
    "disable_grammar_support": Annotated[
        bool,
        Option(
            "--disable-grammar-support",
            envvar="DISABLE_GRAMMAR_SUPPORT",
            help="Refuse grammars and tools.",
            rich_help_panel="Access",
        ),
    ],
}


@flags.model_options(
    flags.TARGET, flags.RANKS, flags.DRAFT, flags.TREE, LEARNING, flags.GPU, flags.SERVING
)
@flags.gathered("settings", Settings, _SETTINGS)
@flags.gathered("limits", TokenLimits, _TOKEN_LIMITS)
def serve(
    options: ModelOptions,
    settings: Settings,
    limits: TokenLimits,
    # Not from TGI's HOSTNAME: shells and containers set that to the machine's own name.
    hostname: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(envvar="PORT", min=0, max=65535, help="0 picks one.")] = 3000,
    shard_address: Annotated[
        str | None,
        Option(
            envvar="TGI_EAGLE_SHARD_ADDRESS",
            help="HOST:PORT of a running shard, instead of starting one.",
        ),
    ] = None,
    # Not from TGI's LOG_LEVEL, which holds filters for Rust's modules.
    log_level: Annotated[
        LogLevel,
        Option(
            envvar="TGI_EAGLE_LOG_LEVEL",
            case_sensitive=False,
            help="info has a line for each request; warning only for those that fail.",
        ),
    ] = "info",
    allow_image_network: Annotated[
        list[str] | None,
        Option(
            envvar="TGI_EAGLE_ALLOW_IMAGE_NETWORK",
            help="A private CIDR to fetch from; may repeat.",
            rich_help_panel="Access",
        ),
    ] = None,
) -> None:
    """Serve a model over HTTP, on TGI's routes and OpenAI's."""
    from router_adapter import server

    configure_logging(verbose=True)
    set_log_level(log_level)
    unmap_large_blocks()
    if not all(name.strip() for name in settings.served_model_name):
        raise SetupError("--served-model-name is empty")
    if settings.api_key is not None and not settings.api_key.strip():
        raise SetupError("--api-key is empty")
    if shard_address:
        _refuse_shard_flags(options)
    settings = replace(
        settings,
        allow_image_network=[_network(text) for text in allow_image_network or ()],
        max_step_seconds=options.max_step_seconds,
    )
    with server.bind(hostname, port) as listener:  # first, so that a taken port costs no model load
        host = f"[{hostname}]" if ":" in hostname else hostname
        url = f"http://{host}:{listener.getsockname()[1]}"

        def announce(model_id: str) -> None:
            logger.info("Serving %s at %s; try it at %s/playground", model_id, url, url)

        requests = settings.max_concurrent_requests
        options = replace(options, fills_memory=True, max_concurrent_requests=requests)
        shard = shard_address or shard_program(options, log_level)
        asyncio.run(server.serve(shard, limits, settings, listener, announce))


def _refuse_shard_flags(options: ModelOptions) -> None:
    defaults = with_default_model(ModelOptions(max_step_seconds=options.max_step_seconds))
    for name, value in vars(options).items():
        if value != getattr(defaults, name):
            raise SetupError(f"with --shard-address, give --{name.replace('_', '-')} to the shard")


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text)
    except ValueError as error:
        raise SetupError(f"--allow-image-network: {error}") from error
