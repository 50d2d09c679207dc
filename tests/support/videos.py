"""Small video files, written by PyAV."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image

from tests.support.checkpoints import encoded

_CODECS = {"mp4": "libx264", "mov": "libx264", "webm": "libvpx-vp9", "matroska": "libx264"}


def moving_frames(seed, count, size=(96, 64)):
    """Coloured blobs that drift sideways, so that no two frames are alike."""
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    first = np.asarray(Image.fromarray(blobs).resize(size, Image.Resampling.BILINEAR))
    return [Image.fromarray(np.roll(first, 3 * index, axis=1)) for index in range(count)]


def clip(seed, frames=12, size=(96, 64), fps=4, container="mp4", **options):
    return encoded_video(moving_frames(seed, frames, size), fps, container, **options)


def encoded_video(
    frames,
    fps=4,
    container="mp4",
    codec=None,
    milliseconds=None,
    options=None,
    muxer=None,
    edit=None,
):
    """`milliseconds` has each frame's time, if the rate varies. `edit` may change the stream."""
    if container == "gif":
        first, *rest = frames
        durations = np.diff([*milliseconds, milliseconds[-1] + 100]) if milliseconds else None
        duration = 1000 / fps if durations is None else durations.tolist()
        return encoded(first, "GIF", save_all=True, append_images=rest, duration=duration)
    buffer = io.BytesIO()
    with av.open(buffer, "w", container, container_options=muxer) as output:
        stream = output.add_stream(codec or _CODECS[container], fps, options or {})
        stream.width, stream.height = frames[0].size
        stream.codec_context.thread_count = 1
        stream.pix_fmt = {"mjpeg": "yuvj420p", "prores": "yuv422p10le"}.get(codec, "yuv420p")
        stream.codec_context.time_base = Fraction(1, 1000) if milliseconds else 1 / Fraction(fps)
        if edit:
            edit(stream)
        for index, picture in enumerate(frames):
            frame = av.VideoFrame.from_image(picture)
            frame.pts = milliseconds[index] if milliseconds else index
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return buffer.getvalue()
