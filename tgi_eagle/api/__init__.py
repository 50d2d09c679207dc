"""The public Python API: the names below. Every other module is internal."""

from tgi_eagle.api.chats import Chat, Part, Turn
from tgi_eagle.api.model import Model, load
from tgi_eagle.api.options import Options
from tgi_eagle.api.outputs import Answer, Capture, Piece
from tgi_eagle.core.errors import RequestError, SetupError

__all__ = [
    "Answer",
    "Capture",
    "Chat",
    "Model",
    "Options",
    "Part",
    "Piece",
    "RequestError",
    "SetupError",
    "Turn",
    "load",
]
