"""vLLM's two fields that say which frames of a request's videos the model sees."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from router_adapter.errors import InvalidRequestError
from router_adapter.jobs import ContentPart, Job, VideoUrl
from router_adapter.routes.bodies import Body, Count
from router_adapter.routes.sampling import SamplingBody
from tgi_eagle.wire.transport import MAX_VIDEO_FPS


def _one_rate(value: Any) -> Any:
    """Qwen's examples list a rate for each video."""
    if not isinstance(value, list) or not value:
        return value
    if value.count(value[0]) < len(value):
        raise ValueError("all videos of a request must have the same rate")
    return value[0]


def _absent_if_unlimited(value: Any) -> Any:
    return None if value == -1 else value


Rate = Annotated[float, Field(gt=0, le=MAX_VIDEO_FPS)]


class _Kwargs(Body):
    """Any keyword may change what the model sees, so an unknown one is refused."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown(cls, data: Any) -> Any:
        for name, value in data.items() if isinstance(data, dict) else ():
            if name not in cls.model_fields and value not in (None, {}):
                known = ", ".join(cls.model_fields)
                raise ValueError(f"`{name[:64]}` is not supported; these are: {known}")
        return data


class LoaderKwargs(_Kwargs):
    fps: Annotated[Rate | None, BeforeValidator(_absent_if_unlimited)] = None
    num_frames: Annotated[Count | None, BeforeValidator(_absent_if_unlimited)] = None


class MediaKwargs(_Kwargs):
    video: LoaderKwargs = LoaderKwargs()


class ProcessorKwargs(_Kwargs):
    fps: Annotated[Rate | None, BeforeValidator(_one_rate)] = None
    num_frames: Count | None = None
    max_frames: Count | None = None
    do_sample_frames: bool | None = None


class VideoOptions(SamplingBody):
    absent_if_empty: ClassVar = (
        *SamplingBody.absent_if_empty,
        "media_io_kwargs",
        "mm_processor_kwargs",
    )

    media_io_kwargs: MediaKwargs = MediaKwargs()
    mm_processor_kwargs: ProcessorKwargs = ProcessorKwargs()

    @model_validator(mode="after")
    def _check_rates(self) -> Self:
        if len({self.media_io_kwargs.video.fps, self.mm_processor_kwargs.fps} - {None}) > 1:
            raise ValueError("`media_io_kwargs.video.fps` and `mm_processor_kwargs.fps` disagree")
        return self

    def with_video_sampling(self, job: Job) -> Job:
        messages = [replace(m, parts=[*map(self._sampled, m.parts)]) for m in job.messages]
        return replace(job, messages=messages)

    def _sampled(self, part: ContentPart) -> ContentPart:
        if not isinstance(part, VideoUrl):
            return part
        loader, processor = self.media_io_kwargs.video, self.mm_processor_kwargs
        if processor.do_sample_frames == part.lists_frames:
            raise InvalidRequestError(
                "`mm_processor_kwargs.do_sample_frames` must be true for a video's file, "
                "and false for a list of frames"
            )
        fps = loader.fps or processor.fps
        if (loader.num_frames or processor.num_frames) and not fps and not part.lists_frames:
            fps = MAX_VIDEO_FPS  # so that the count alone decides, however short the video
        counts = (loader.num_frames, processor.num_frames, processor.max_frames)
        return replace(part, fps=fps, max_frames=min(filter(None, counts), default=None))
