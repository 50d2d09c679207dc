"""`text-generation-server`: the two commands that TGI's launcher calls."""

import logging
import os
from dataclasses import replace
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from tgi_eagle.cli import flags
from tgi_eagle.cli.learning_flags import LEARNING
from tgi_eagle.core.errors import SetupError, one_line_errors
from tgi_eagle.core.logs import configure_logging, log_as_json
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.shard.main import run_shard

logger = logging.getLogger(__name__)

# The launcher hands these of its flags over as variables.
_REFUSED_VARIABLES = {
    "ROPE_SCALING": "--rope-scaling",
    "ROPE_FACTOR": "--rope-factor",
    "WEIGHTS_CACHE_OVERRIDE": "--weights-cache-override",
}
# Its other values are checked against the checkpoint, from whose config it fills them in.
_REFUSED_QUANTIZE = ("exl2", "marlin", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4")

ModelId = Annotated[str, Argument(help="A Hub id or a folder.")]
LoggerLevel = Annotated[
    Literal["TRACE", "DEBUG", "INFO", "WARN", "WARNING", "ERROR", "OFF"], Option()
]
JsonOutput = Annotated[bool, Option("--json-output", help="Log in the launcher's format.")]
TrustRemoteCode = Annotated[
    bool, Option("--trust-remote-code", help="A permission that is never used.")
]
Refused = Annotated[str | None, Option(help="Not supported.")]

_MODEL_FLAGS = {
    **flags.TARGET,
    **flags.DRAFT,
    **flags.TREE,
    **LEARNING,
    **flags.GPU,
    **flags.SERVING,
}
del _MODEL_FLAGS["model_id"]  # an argument here
_MODEL_FLAGS["max_concurrent_requests"] = flags.flag(
    "GPU", int, "MAX_CONCURRENT_REQUESTS", "The router's; it sizes the CUDA graphs.", min=1
)

app = typer.Typer(
    help="tgi-eagle's shard, for TGI's launcher.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
@flags.gathered("options", ModelOptions, _MODEL_FLAGS)
def serve(
    options: ModelOptions,
    model_id: ModelId,
    uds_path: Annotated[str, Option(help="The socket is this, then -0.")] = (
        "/tmp/text-generation-server"
    ),
    metrics_port: Annotated[
        int | None,
        Option(envvar="TGI_EAGLE_METRICS_PORT", min=0, max=65535, help="Serve our metrics here."),
    ] = None,
    metrics_hostname: Annotated[str, Option(envvar="TGI_EAGLE_METRICS_HOSTNAME")] = "127.0.0.1",
    disable_custom_kernels: Annotated[
        bool,
        Option("--disable-custom-kernels", envvar="DISABLE_CUSTOM_KERNELS", help="Use PyTorch's."),
    ] = False,
    logger_level: LoggerLevel = "INFO",
    json_output: JsonOutput = False,
    trust_remote_code: TrustRemoteCode = False,
    max_input_tokens: Annotated[int | None, Option(help="The router enforces it.")] = None,
    otlp_service_name: Annotated[str | None, Option(help="Only names traces.")] = None,
    otlp_endpoint: Refused = None,
    sharded: Annotated[bool, Option("--sharded", help="Be rank RANK of WORLD_SIZE.")] = False,
    tcp_address: Annotated[
        str | None, Option(envvar="TGI_EAGLE_TCP_ADDRESS", help="Also listen on this HOST:PORT.")
    ] = None,
) -> None:
    """Serve generate.v3 on a Unix socket."""
    _prepare(logger_level, json_output)
    _refuse({"--otlp-endpoint": otlp_endpoint})
    if options.quantize in _REFUSED_QUANTIZE:
        _refuse({f"--quantize {options.quantize}": True})
    from tgi_eagle.core.ranks import world_size

    if world_size() > 1 and not sharded:
        raise SetupError(f"WORLD_SIZE is {world_size()}, so this needs --sharded")
    if disable_custom_kernels:
        if options.backend not in (None, "reference"):
            raise SetupError(f"--disable-custom-kernels rules out the {options.backend} backend")
        options = replace(options, backend="reference")
    # The launcher always names a service, and passes its `--cuda-graphs 0` on as no CUDA_GRAPHS.
    is_behind_tgi = otlp_service_name is not None
    if is_behind_tgi and options.cuda_graphs is None:
        options = replace(options, cuda_graphs=())
    if options.learn is not None and (is_behind_tgi or tcp_address is None):  # ours calls over TCP
        logger.warning(
            "TGI's router drops `store: false`, so no request can opt out: all prompts and answers "
            "are stored in %s. To let users opt out, use `tgi-eagle serve`",
            options.learn,
        )
    options = replace(options, model_id=model_id, num_shard=world_size(), fills_memory=True)
    metrics_address = None if metrics_port is None else (metrics_hostname, metrics_port)
    run_shard(options, uds_path, metrics_address, tcp_address, is_behind_tgi)


@app.command()
def download_weights(
    model_id: ModelId,
    revision: Annotated[str | None, Option(envvar="REVISION")] = None,
    extension: Annotated[Literal[".safetensors"], Option()] = ".safetensors",
    merge_lora: Annotated[
        bool, Option("--merge-lora", help="An adapter is then refused: none is merged.")
    ] = False,
    logger_level: LoggerLevel = "INFO",
    json_output: JsonOutput = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Fetch a model's files, if it is one that can be served."""
    _prepare(logger_level, json_output)
    from tgi_eagle.shard.download import download

    download(model_id, revision, may_be_adapter=not merge_lora)
    logger.info("The files of %s are in place", model_id)


def main() -> None:
    with one_line_errors():
        app()


def _prepare(level: str, json_output: bool) -> None:
    """Call it before huggingface_hub is imported, which reads its variables once."""
    if cache := os.getenv("HUGGINGFACE_HUB_CACHE"):
        os.environ["HF_HUB_CACHE"] = cache
    os.environ.pop("HF_HUB_ENABLE_HF_TRANSFER", None)  # always set, for a library that is gone
    configure_logging(verbose=True)
    levels = logging.getLevelNamesMapping() | {"TRACE": logging.DEBUG, "OFF": logging.CRITICAL}
    logging.getLogger("tgi_eagle").setLevel(levels[level])
    if json_output:
        log_as_json()
    _refuse({flag: os.getenv(variable) for variable, flag in _REFUSED_VARIABLES.items()})


def _refuse(given: dict[str, object]) -> None:
    if names := [flag for flag, value in given.items() if value]:
        raise SetupError(f"tgi-eagle does not support {' or '.join(names)}")
