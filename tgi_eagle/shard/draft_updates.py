"""Where a running shard's new drafts come from, and the memory that is set aside for them."""

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.engine.builder import resolved
from tgi_eagle.engine.draft_options import language_model_folder
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import NOTHING_ASIDE, SetAside
from tgi_eagle.engine.observer import CommitObserver
from tgi_eagle.learn.first_draft import new_config
from tgi_eagle.learn.service import Learning, reserved_bytes
from tgi_eagle.learn.status import LearningStatus
from tgi_eagle.loading.stored import open_model
from tgi_eagle.loading.target import Target
from tgi_eagle.shard.draft_swapper import DraftSwapper, small_model_bytes, weight_bytes
from tgi_eagle.shard.draft_watcher import DraftWatcher
from tgi_eagle.shard.engine_loop import EngineLoop

_WEIGHTS_MARGIN = 1.25  # a draft that is trained again may have a larger vocabulary


class DraftUpdates:
    """From a watched folder and from learning, if the options ask for either."""

    def __init__(self, given: ModelOptions) -> None:
        """`given` are the user's, not yet resolved."""
        self._watcher = DraftWatcher.if_local(given)
        self._learning = None if given.learn is None else Learning(given)
        if self._learning is not None:
            given = self._learning.starting_options()
        self.options = resolved(given)  # to load the engine with

    def observe(self, target: Target, draft: Draft | None) -> CommitObserver | None:
        return None if self._learning is None else self._learning.observe(target, draft)

    def set_aside(self, target: Target, draft: Draft | None) -> SetAside:
        if self._watcher is None and self._learning is None:
            return NOTHING_ASIDE
        loaded = slot_bytes = learnt = 0
        if draft is not None:
            loaded = weight_bytes(draft.config, target, draft)
        elif folder := language_model_folder(self.options):
            loaded = small_model_bytes(open_model(str(folder)), target)
        if self._learning is not None:  # it goes on from the loaded draft, or starts with this
            config = new_config(target)
            slot_bytes = config.cache_shape.slot_elements * target.backend.dtype.itemsize
            learnt = weight_bytes(config, target)
        most = int(_WEIGHTS_MARGIN * max(loaded, learnt))
        learner = reserved_bytes(self.options, target, draft)
        return SetAside(slot_bytes, most, device_bytes=2 * most - loaded + learner)

    def start(self, engine: Engine, loop: EngineLoop) -> None:
        swapper = DraftSwapper(engine, loop, self.options)
        if self._learning is not None:
            loop.on_activity = self._learning.on_activity
            self._learning.start(engine, swapper.swap, loop.submit)
        if self._watcher is not None:
            self._watcher.on_swap = None if self._learning is None else self._learning.on_swap
            self._watcher.start(engine, swapper)

    def learning_status(self) -> LearningStatus | None:
        return None if self._learning is None else self._learning.status()

    def close(self) -> None:
        """Best while the engine's thread runs, which a swap may be waiting for. It may repeat."""
        watcher, learning = self._watcher, self._learning
        self._watcher = self._learning = None
        if watcher is not None:
            watcher.close()
        if learning is not None:
            learning.close()
