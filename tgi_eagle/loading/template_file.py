"""Finds a checkpoint's chat template, and tries it at start-up."""

import logging
import re
from pathlib import Path
from typing import Any

from tgi_eagle.core.errors import SetupError, TemplateError
from tgi_eagle.inputs.chat import Message
from tgi_eagle.inputs.processor import InputProcessor
from tgi_eagle.loading.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_PROBE_TEXT = "What is\nthis?"  # a template that prints the list of parts escapes the newline


def read_chat_template(checkpoint: Checkpoint, tokenizer: Any) -> tuple[Path, str | None]:
    """The processor's template, which in older checkpoints is not the tokenizer's, and its file."""
    name, template = "tokenizer_config.json", tokenizer.chat_template
    if checkpoint.has("chat_template.jinja"):
        name = "chat_template.jinja"
    elif checkpoint.has("chat_template.json"):
        name = "chat_template.json"
        template = checkpoint.read_json(name).get("chat_template")
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str | None):
        raise SetupError(f"{checkpoint.folder / name}: chat_template must be a string")
    # transformers would put an editor's byte-order mark into every prompt.
    return checkpoint.folder / name, template and template.removeprefix("\ufeff")


def check_chat_template(input_processor: InputProcessor, path: Path) -> None:
    """Or the server would start healthy, and then fail every chat."""
    if re.search(
        r"[^-]%}(?!\n{0,2}\Z)\s+\Z", input_processor.template.source
    ):  # Jinja drops two newlines
        logger.warning("%s ends with blank space, which will end every prompt; delete it", path)
    text_problem = _template_problem(input_processor, [_PROBE_TEXT])
    if not input_processor.takes_images:
        if text_problem:  # it may want a system message, and raw prompts need no template
            logger.warning("%s cannot render a plain chat: %s", path, text_problem)
    elif problem := _template_problem(input_processor, [b"a picture", _PROBE_TEXT]):
        message = (
            f"{path} cannot render a chat with a picture ({problem}). If it is a text-only "
            "template, save the original vision model's in this folder as chat_template.jinja"
        )
        if text_problem:
            raise SetupError(message)
        logger.warning("%s", message)


def _template_problem(input_processor: InputProcessor, parts: list[str | bytes]) -> str | None:
    try:
        rendered = input_processor.template.render([Message("user", parts)])
    except TemplateError as error:
        return str(error)
    if not any(isinstance(part, str) and _PROBE_TEXT in part for part in rendered):
        return "the message's text does not appear in the prompt"
    return None
