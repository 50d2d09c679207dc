"""Where a running shard's new drafts come from, and the memory that is set aside for them."""

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import SetAside
from tgi_eagle.loading.target import Target
from tgi_eagle.shard.draft_swapper import DraftSwapper, weight_bytes
from tgi_eagle.shard.draft_watcher import DraftWatcher
from tgi_eagle.shard.engine_loop import EngineLoop

_WEIGHTS_MARGIN = 1.25  # a draft that is trained again may have a larger vocabulary


class DraftUpdates:
    def __init__(self, given: ModelOptions, options: ModelOptions) -> None:
        """`given` are the user's, and `options` are those once they are resolved."""
        self._options = options
        self._watcher = DraftWatcher.if_local(given)

    def set_aside(self, target: Target, draft: Draft | None) -> SetAside:
        if self._watcher is None or draft is None:
            return SetAside()
        loaded = weight_bytes(draft.config, target, draft)
        most = int(_WEIGHTS_MARGIN * loaded)
        return SetAside(draft_weight_bytes=most, device_bytes=2 * most - loaded)

    def start(self, engine: Engine, loop: EngineLoop) -> None:
        swapper = DraftSwapper(engine, loop, self._options)
        if self._watcher is not None:
            self._watcher.start(engine, swapper.swap)

    def close(self) -> None:
        """While the engine's thread still runs, since a swap may be waiting for it."""
        if self._watcher is not None:
            self._watcher.close()
