"""The part of `/info` that changes while the server runs."""

from router_adapter.routes.bodies import Json
from tgi_eagle.wire import eagle_pb2 as eagle


def draft_info(status: eagle.StatusResponse) -> Json:
    return {
        "speculate": status.speculate,
        "draft": status.draft or None,
        "draft_swaps": status.draft_swaps,
        "draft_refusals": status.draft_refusals,
        "learning": _learning(status.learning) if status.HasField("learning") else None,
        "draft_history": [_point(point) for point in status.draft_history],
    }


def _learning(learning: eagle.Learning) -> Json:
    return {field.name: getattr(learning, field.name) for field in learning.DESCRIPTOR.fields}


def _point(point: eagle.DraftPoint) -> Json:
    return {
        "time": round(point.time, 3),
        "draft": point.draft,
        "swaps": point.swaps,
        "learnt_tokens": point.learnt_tokens,
        "steps": point.steps,
        "tokens_per_step": round(1 + point.accepted / point.steps, 4) if point.steps else None,
    }
