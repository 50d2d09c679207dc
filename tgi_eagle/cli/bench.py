"""`tgi-eagle bench`: what speculation gains on a file of requests."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from tgi_eagle.bench.settings import BenchSettings
from tgi_eagle.cli import flags
from tgi_eagle.cli.capture import DATA_HELP
from tgi_eagle.core.errors import SetupError
from tgi_eagle.core.logs import configure_logging
from tgi_eagle.core.options import USUAL_SPECULATE, ModelOptions


def _counts(meaning: str) -> Any:
    return Annotated[
        Any, Option(help=meaning, parser=flags.numbers, metavar="N,N,...", show_default=False)
    ]


def _switch(name: str, meaning: str) -> Any:
    return Annotated[bool, Option(name, help=meaning)]


_SETTINGS: flags.Flags = {
    "data": Annotated[
        Path | None, Option(help=DATA_HELP, show_default="held-out pictures, or text prompts")
    ],
    "limit": Annotated[int | None, Option(min=1, help="Use only the first rows.")],
    "max_new_tokens": Annotated[int, Option(min=2)],
    "temperature": Annotated[float, Option(min=0, callback=flags.finite, help="0 is greedy.")],
    "streams": _counts("Requests at once; each number is a case. One by default."),
    "context": _counts("Pad the prompts to this many tokens; each number is a case."),
    "rounds": Annotated[int, Option(min=1, help="Passes over the requests, for a spread.")],
    "ignore_eos": _switch("--ignore-eos", "Make every answer --max-new-tokens long."),
    "cached": _switch("--cached", "Have each prompt in the caches, to time decoding alone."),
    "server": Annotated[
        list[str] | None,
        Option(
            metavar="NAME=URL",
            help="Time a running OpenAI-style server as well; may repeat. "
            "Its key is read from TGI_EAGLE_API_KEY_<NAME>.",
        ),
    ],
    "pause": _switch("--pause", "Time how long a text stream stalls while a picture is read."),
    "pause_tokens": Annotated[int, Option(min=2, help="The most tokens of that text stream.")],
    "transformers": _switch("--transformers", "Time transformers' generate as well."),
    "llama_cpp": Annotated[
        str, Option(help="And llama.cpp, at f16, bf16, q8_0 or q4_0, with commas between.")
    ],
    "serving": _switch("--serving", "And the engine without HTTP, and second questions."),
    "out": Annotated[Path | None, Option(help="A folder for bench.json and bench.svg.")],
}


def _sizes(text: str) -> list[int | None]:
    sizes = list(dict.fromkeys(map(flags.tree_size, text.split(","))))
    if 0 in sizes:
        raise BadParameter("plain decoding is always timed.")
    return sizes


def _bench_synthetic(shape: str, sizes: list[int | None], options: ModelOptions) -> None:
    from tgi_eagle.backends import create_backend
    from tgi_eagle.bench.kernels import time_kernels
    from tgi_eagle.bench.random_models import SHAPES
    from tgi_eagle.bench.synthetic import bench_synthetic, time_host_steps

    if shape == "kernels":
        print(time_kernels(options))
        return
    if shape == "host":
        print(time_host_steps(), end="")
        return
    nodes = tuple(dict.fromkeys(size or USUAL_SPECULATE for size in sizes))
    backend = create_backend(options.backend, options)
    options = replace(options, model_id=shape, max_image_edge=None)  # not the default model's
    for line in bench_synthetic(SHAPES[shape], backend, options, nodes):
        print(line, flush=True)


@flags.model_options(flags.TARGET, flags.RANKS, flags.DRAFT, flags.GPU)
@flags.gathered("settings", BenchSettings, _SETTINGS)
def bench(
    options: ModelOptions,
    settings: BenchSettings,
    speculate: Annotated[
        Any,
        Option(
            envvar="SPECULATE", parser=_sizes, metavar="N|auto,...", help="Each is a contender."
        ),
    ] = "auto",
    synthetic: Annotated[
        Literal["8b", "135m", "qwen2.5-vl-7b", "gemma3-4b", "kernels", "host"] | None,
        Option(help="Instead, time steps, the CPU's kernels or a GPU's host, on random weights."),
    ] = None,
    batch: Annotated[
        bool, Option("--batch", help="Instead, time generate_batch against one chat after another.")
    ] = False,
) -> None:
    """Replay requests over HTTP, with speculation and without, in turns."""
    configure_logging(verbose=False)
    if synthetic:
        is_plain = options == ModelOptions(options.model_id, max_image_edge=options.max_image_edge)
        if synthetic == "host" and (speculate != [None] or not is_plain):
            raise SetupError("--synthetic host takes no other option")
        if settings != BenchSettings() or batch or options.draft or options.num_shard > 1:
            raise SetupError(
                "--synthetic takes only --speculate, --backend, --dtype, --quantize "
                "and the GPU's flags"
            )
        _bench_synthetic(synthetic, speculate, options)
    elif batch:
        has_cases = settings.streams != (1,) or settings.context or len(speculate) > 1
        has_others = settings.offline_contenders or settings.server
        if has_cases or has_others or settings.cached or settings.pause or options.num_shard > 1:
            raise SetupError(
                "--batch takes one --speculate, and none of --streams, --context, --cached, "
                "--server, --pause, --transformers, --llama-cpp, --serving and --num-shard"
            )
        from tgi_eagle.bench.throughput import bench_throughput

        bench_throughput(replace(options, speculate=speculate[0]), settings)
    else:
        from tgi_eagle.bench.serving import bench_serving

        requests = max(settings.streams) + 1  # --pause adds a picture
        bench_serving(replace(options, max_concurrent_requests=requests), settings, speculate)
