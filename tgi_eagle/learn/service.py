"""`--learn` as a shard sees it: the store, the learner's supervision and the promotions."""

import logging
import math
import pickle
import secrets
import threading
from collections import deque
from contextlib import suppress
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from tgi_eagle.core.errors import RankLostError, SetupError, one_line
from tgi_eagle.core.options import LOOKUP, ModelOptions
from tgi_eagle.drafts.config import DraftConfig
from tgi_eagle.drafts.draft import Draft
from tgi_eagle.engine.builder import resolved
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.observer import CommitObserver
from tgi_eagle.learn.first_draft import learnable, new_config
from tgi_eagle.learn.folder import LearningFolder
from tgi_eagle.learn.memory import fits_in
from tgi_eagle.learn.memory import reserved_bytes as reserved_bytes
from tgi_eagle.learn.messages import Incumbent, Job, Judged, Problem, Training
from tgi_eagle.learn.origin import check_target, choose_start, learnt_name, origin_of
from tgi_eagle.learn.process import LearnerProcess
from tgi_eagle.learn.promotion import Promoter, Submit, Swap, owned
from tgi_eagle.learn.recorder import TrafficRecorder
from tgi_eagle.learn.schedule import Schedule
from tgi_eagle.learn.status import LearnerState, LearningStatus
from tgi_eagle.learn.traffic import TrafficStore
from tgi_eagle.loading.target import Target

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0
_FIRST_RESTART_SECONDS, _LAST_RESTART_SECONDS = 1.0, 600.0
_CLOSE_SECONDS = 5.0


class Learning:
    """Call `starting_options`, `observe` and `start` in turn. The rest is safe across threads."""

    def __init__(self, options: ModelOptions, schedule: Schedule | None = None) -> None:
        """`options` are as the user gave them, so that a default draft does not count as named."""
        assert options.learn is not None
        self._options, self._schedule = options, schedule or Schedule()
        self._folder = LearningFolder(Path(options.learn).expanduser().resolve())
        self._start = choose_start(options, self._folder)
        self._resolved = resolved(self._start.options)
        self._store: TrafficStore | None = None
        self._recorder: TrafficRecorder | None = None
        self._loaded: Draft | None = None  # from `observe` until `start`
        self._gpu_bytes = 0
        self._process: LearnerProcess | None = None
        self._promoter: Promoter | None = None
        self._thread: threading.Thread | None = None
        self._state: LearnerState = "waiting"
        self._swapped: deque[Draft] = deque(maxlen=1)  # the user's newest, until it is followed
        self._wake = threading.Event()
        self._is_closed = False

    def starting_options(self) -> ModelOptions:
        """They name the draft in the folder, if that is the one to serve."""
        return self._start.options

    def observe(self, target: Target, draft: Draft | None) -> CommitObserver:
        options = self._options
        check_target(self._folder, target)
        if (draft := learnable(draft)) is not None:
            self._loaded = owned(draft)
        config = new_config(target) if draft is None else draft.config
        layers = config.aux_layer_ids
        self._gpu_bytes = reserved_bytes(options, target, draft)
        max_bytes, max_seconds = int(options.learn_max_gib * 2**30), options.learn_max_days * 86400
        self._store = TrafficStore(self._folder.traffic, target, layers, max_bytes, max_seconds)
        self._begin_with(config, is_new=draft is None)
        self._recorder = TrafficRecorder(target, self._store)
        self._process = LearnerProcess(target.backend.is_async)
        logger.warning(
            "--learn stores users' prompts and answers in %s, for up to %g days and %g GiB. "
            "Through `tgi-eagle serve`, a request opts out with `store: false`",
            self._folder.traffic,
            options.learn_max_days,
            options.learn_max_gib,
        )
        return self._recorder

    def start(self, engine: Engine, swap: Swap, submit: Submit) -> None:
        promoter = Promoter(engine, swap, submit, self._folder, learnt_name(self._options))
        promoter.incumbent = Incumbent(
            self._loaded, engine.draft_name == LOOKUP, self._start.origin
        )
        if (record := self._start.record) is not None:
            promoter.record = record
            promoter.incumbent = promoter.incumbent._replace(
                learnt_tokens=record.learnt_tokens, files=record.files
            )
        self._promoter, self._loaded = promoter, None
        self._thread = threading.Thread(
            target=self._supervise, args=[engine.target], name="learner supervisor", daemon=True
        )
        self._thread.start()

    def on_activity(self, is_busy: bool) -> None:
        if self._process is not None:
            self._process.on_activity(is_busy)

    def on_swap(self, draft: Draft) -> None:
        """The user's watched `--draft` has been swapped in, so learning starts over from it."""
        self._swapped.append(owned(draft))
        self._wake.set()
        if self._process is not None:
            self._process.kill()

    @property
    def learner_pid(self) -> int | None:
        return None if self._process is None else self._process.pid

    def status(self) -> LearningStatus:
        state, promoter = self._state, self._promoter
        status = LearningStatus(state, *(() if self._store is None else self._store.counts))
        # A learner that is never let run cannot say that it has work.
        may_have_work = (
            state == "waiting" and status.stored_tokens >= self._schedule.least_new_tokens
        )
        if (state == "training" or may_have_work) and self._process and self._process.is_paused:
            status = replace(status, state="paused")
        if promoter is None:
            return status
        status = replace(status, candidates=promoter.candidates, promotions=promoter.promotions)
        if (record := promoter.record) is None:
            return status
        return replace(
            status,
            learnt_tokens=record.learnt_tokens,
            held_out_tokens_per_step=record.score.tokens_per_step,
        )

    def close(self) -> None:
        self._is_closed = True
        self._wake.set()
        if self._process is not None:
            self._process.close()
        if self._thread is not None:
            self._thread.join(_CLOSE_SECONDS)
        if self._recorder is not None:
            self._recorder.close()
        if self._store is not None:
            self._store.close()

    def _supervise(self, target: Target) -> None:
        assert self._process is not None and self._promoter is not None
        delay = _FIRST_RESTART_SECONDS
        while not self._is_closed:
            judged = self._promoter.candidates
            try:
                self._follow_swap(target)
                self._folder.remove_candidate()  # it was compared with what served then
                with self._process.running() as learner, suppress(EOFError, ConnectionError):
                    self._state = "waiting"
                    # Not `send`, for which PyTorch would move the tensors to shared memory.
                    learner.send_bytes(pickle.dumps(self._job(target)))
                    self._attend(learner)
                cause = self._process.ending
            except RankLostError:  # which ends the shard
                return
            except Exception as error:  # no process could be started, say
                cause = one_line(error)
            finally:
                self._state = "stopped"
            self._wake.clear()
            if self._is_closed or self._swapped:
                continue
            if self._promoter.candidates > judged:
                delay = _FIRST_RESTART_SECONDS
            logger.warning(
                "The learner has ended (%s). Serving goes on, and it starts again in %.0f s",
                cause,
                delay,
            )
            self._wake.wait(delay)
            delay = min(2 * delay, _LAST_RESTART_SECONDS)

    def _job(self, target: Target) -> Job:
        assert self._store is not None and self._promoter is not None
        # By its folder, so that a Hub model that has moved on since is not mixed with this one.
        model = str(target.checkpoint.folder)
        options = replace(
            self._resolved, model_id=model, revision=None, backend=target.backend.name
        )
        return Job(
            options=options,
            model_name=target.model_id,
            folder=self._folder.path,
            aux_layer_ids=self._store.aux_layer_ids,
            incumbent=self._promoter.incumbent,
            costs=self._promoter.costs,
            schedule=self._schedule,
            gpu_bytes=self._gpu_bytes,
        )

    def _attend(self, learner: Connection) -> None:
        assert self._promoter is not None
        while not (self._is_closed or self._swapped):
            message = learner.recv() if learner.poll(_POLL_SECONDS) else None
            if isinstance(message, Training):
                self._state = "training" if message.is_training else "waiting"
            elif isinstance(message, Problem):
                logger.warning("%s", message.text)
            elif not self._swapped:
                # Also unasked, since the learner may be stopped before it can say so.
                self._promoter.consider_candidate()
                if isinstance(message, Judged):
                    learner.send(self._promoter.incumbent.files)

    def _follow_swap(self, target: Target) -> None:
        assert self._store is not None and self._promoter is not None
        if not self._swapped:
            return
        draft = self._swapped.pop()
        config, layers = draft.config, self._store.aux_layer_ids
        if obstacle := self._obstacle(draft):
            logger.warning("Learning cannot go on from the new draft: %s", obstacle)
            config = new_config(target, layers)
        self._begin_with(config, is_new=bool(obstacle))
        try:
            origin = origin_of(self._options)
        except (OSError, SetupError):  # its files are changing again, so no restart will match
            origin = secrets.token_hex(8)
        incumbent = Incumbent(None if obstacle else draft, is_lookup=False, origin=origin)
        self._promoter.follow_swap(incumbent, draft, str(self._options.draft))

    def _obstacle(self, draft: Draft) -> str | None:
        assert self._store is not None
        if learnable(draft) is None:
            return f"it is of kind {draft.config.kind}"
        if draft.config.aux_layer_ids != self._store.aux_layer_ids:
            return "it reads other aux layers than are stored, until the server is restarted"
        if self._gpu_bytes and not fits_in(self._gpu_bytes, draft.config):
            return "that takes more GPU memory than is set aside, until the server is restarted"
        return None

    def _begin_with(self, config: DraftConfig, is_new: bool) -> None:
        assert self._store is not None
        self._store.leave_room_for(sum(map(math.prod, config.tensor_shapes().values())))
        if is_new:
            logger.info("Learning a new %s draft", config.kind)
        else:
            logger.info("Learning goes on from the %s draft that serves", config.kind)
