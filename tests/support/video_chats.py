"""Videos as the parts of a chat."""

from tests.support.checkpoints import encoded, picture
from tests.support.videos import clip, moving_frames
from tgi_eagle.inputs.video import Video, VideoSampling


def frame_list(count, size=(96, 64), fps=None, seed=0):
    """It needs no decoding process, so it is cheaper than a clip."""
    files = tuple(encoded(frame) for frame in moving_frames(seed, count, size))
    return Video(files, VideoSampling(fps))


def video_parts(seed=0):
    """A user's turn with a clip beside a picture. At 7 fps, no time is a round number."""
    return [f"Look {seed}\n", Video(clip(seed, frames=25, fps=7)), " and", picture(seed), " tell."]
