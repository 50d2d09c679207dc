"""`tgi-eagle serve`: the router and its shard."""

import asyncio
import logging
from dataclasses import replace
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import Annotated, Any, Literal

from typer import Option

from router_adapter.settings import Settings, TokenLimits
from tgi_eagle.cli import flags
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.logs import LogLevel, configure_logging, set_log_level
from tgi_eagle.core.memory import unmap_large_blocks
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.shipped import with_default_model
from tgi_eagle.shard.main import shard_program

logger = logging.getLogger(__name__)


def _limit(variable: str, meaning: str, least: int = 1, most: int = 2**31 - 1) -> Any:
    return Option(envvar=variable, min=least, max=most, help=meaning, rich_help_panel="Limits")


def _access(variable: str, meaning: str, **options: Any) -> Any:
    return Option(envvar=variable, help=meaning, rich_help_panel="Access", **options)


@flags.model_options(flags.TARGET, flags.RANKS, flags.DRAFT, flags.TREE, flags.GPU, flags.SERVING)
def serve(
    options: ModelOptions,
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
    served_model_name: Annotated[
        list[str] | None,
        Option(
            envvar="TGI_EAGLE_SERVED_MODEL_NAME",
            help="The model's name on OpenAI's routes; may repeat.",
            show_default="--model-id",
        ),
    ] = None,
    generation_config: Annotated[
        Literal["none", "auto"],
        Option(
            envvar="TGI_EAGLE_GENERATION_CONFIG",
            help="auto takes the sampling defaults of OpenAI's routes from the checkpoint.",
        ),
    ] = Settings.generation_config,
    # Not from TGI's LOG_LEVEL, which holds filters for Rust's modules.
    log_level: Annotated[
        LogLevel,
        Option(
            envvar="TGI_EAGLE_LOG_LEVEL",
            case_sensitive=False,
            help="info has a line for each request; warning only for those that fail.",
        ),
    ] = "info",
    graceful_termination_timeout: Annotated[
        int, _limit("GRACEFUL_TERMINATION_TIMEOUT", "Seconds to drain for, after a signal.")
    ] = Settings.graceful_termination_timeout,
    max_input_tokens: Annotated[int | None, _limit("MAX_INPUT_TOKENS", "Of one prompt.")] = None,
    max_total_tokens: Annotated[
        int | None, _limit("MAX_TOTAL_TOKENS", "Of one prompt and its answer.", 2)
    ] = None,
    max_batch_prefill_tokens: Annotated[
        int | None, _limit("MAX_BATCH_PREFILL_TOKENS", "Prompt tokens a step.")
    ] = None,
    max_concurrent_requests: Annotated[
        int, _limit("MAX_CONCURRENT_REQUESTS", "Queued or running; more get status 429.")
    ] = Settings.max_concurrent_requests,
    max_best_of: Annotated[
        int, _limit("MAX_BEST_OF", "Choices of one prompt, by `best_of` or `n`.")
    ] = Settings.max_best_of,
    max_client_batch_size: Annotated[
        int, _limit("MAX_CLIENT_BATCH_SIZE", "Prompts in one request.")
    ] = Settings.max_client_batch_size,
    max_stop_sequences: Annotated[
        int, _limit("MAX_STOP_SEQUENCES", "Of one request.", 0)
    ] = Settings.max_stop_sequences,
    max_top_n_tokens: Annotated[
        int, _limit("MAX_TOP_N_TOKENS", "Alternatives shown for a token.", 0)
    ] = Settings.max_top_n_tokens,
    payload_limit: Annotated[
        int, _limit("PAYLOAD_LIMIT", "Bytes of a body, and of the images that it links to.")
    ] = Settings.payload_limit,
    max_bytes_in_flight: Annotated[
        int,
        _limit(
            "TGI_EAGLE_MAX_BYTES_IN_FLIGHT",
            "Of all bodies and linked images in memory; never below two payloads.",
            most=2**63 - 1,
        ),
    ] = Settings.max_bytes_in_flight,
    validation_workers: Annotated[
        int, _limit("VALIDATION_WORKERS", "Requests that are preprocessed at once.", most=16)
    ] = Settings.validation_workers,
    stream_interval_ms: Annotated[
        int,
        _limit(
            "TGI_EAGLE_STREAM_INTERVAL_MS", "Steps that fit in this are sent together.", 0, 1000
        ),
    ] = Settings.stream_interval_ms,
    api_key: Annotated[str | None, _access("API_KEY", "Require this bearer token.")] = None,
    cors_allow_origin: Annotated[
        list[str] | None, _access("CORS_ALLOW_ORIGIN", "Let its pages call us; may repeat.")
    ] = None,
    allow_image_network: Annotated[
        list[str] | None,
        _access("TGI_EAGLE_ALLOW_IMAGE_NETWORK", "A private CIDR to fetch from; may repeat."),
    ] = None,
    image_fetch_seconds: Annotated[
        int, _access("TGI_EAGLE_IMAGE_FETCH_SECONDS", "To fetch images; 0 refuses URLs.", min=0)
    ] = Settings.image_fetch_seconds,
    disable_grammar_support: Annotated[
        bool,
        Option(
            "--disable-grammar-support",
            envvar="DISABLE_GRAMMAR_SUPPORT",
            help="Refuse grammars and tools.",
            rich_help_panel="Access",
        ),
    ] = False,
) -> None:
    """Serve a model over HTTP, on TGI's routes and OpenAI's."""
    from router_adapter import server

    configure_logging(verbose=True)
    set_log_level(log_level)
    unmap_large_blocks()
    if not all(name.strip() for name in served_model_name or ()):
        raise SetupError("--served-model-name is empty")
    if api_key is not None and not api_key.strip():
        raise SetupError("--api-key is empty")
    if shard_address:
        usual = with_default_model(ModelOptions(max_step_seconds=options.max_step_seconds))
        if given := [
            name for name, value in vars(options).items() if value != getattr(usual, name)
        ]:
            raise SetupError(
                f"with --shard-address, give --{given[0].replace('_', '-')} to the shard"
            )
    limits = TokenLimits(max_input_tokens, max_total_tokens, max_batch_prefill_tokens)
    settings = Settings(
        max_concurrent_requests=max_concurrent_requests,
        max_best_of=max_best_of,
        max_client_batch_size=max_client_batch_size,
        max_stop_sequences=max_stop_sequences,
        max_top_n_tokens=max_top_n_tokens,
        payload_limit=payload_limit,
        max_bytes_in_flight=max_bytes_in_flight,
        validation_workers=validation_workers,
        stream_interval_ms=stream_interval_ms,
        disable_grammar_support=disable_grammar_support,
        api_key=api_key,
        cors_allow_origin=cors_allow_origin or (),
        image_fetch_seconds=image_fetch_seconds,
        allow_image_network=[*map(_network, allow_image_network or ())],
        max_step_seconds=options.max_step_seconds,
        graceful_termination_timeout=graceful_termination_timeout,
        served_model_name=served_model_name or (),
        generation_config=generation_config,
    )
    with server.bind(hostname, port) as listener:  # first, so that a taken port costs no model load
        url = (
            f"http://{f'[{hostname}]' if ':' in hostname else hostname}:{listener.getsockname()[1]}"
        )

        def announce(model_id: str) -> None:
            logger.info("Serving %s at %s; try it at %s/playground", model_id, url, url)

        shard = shard_address or shard_program(replace(options, fills_memory=True), log_level)
        asyncio.run(server.serve(shard, limits, settings, listener, announce))


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text)
    except ValueError as error:
        raise SetupError(f"--allow-image-network: {error}") from error
