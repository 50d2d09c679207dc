"""What transformers makes of a chat with videos. It is given every frame, and samples them."""

import io
from unittest import mock

import av
import numpy as np
import torch
from PIL import Image

from tests.support.oracle import Oracle
from tgi_eagle.inputs.video import Video

CONTEXT = 512  # of the tiny checkpoints


def decoded(video):
    """All its frames, `[frames, height, width, 3]`, and what transformers asks about them."""
    if isinstance(video.content, bytes):
        with av.open(io.BytesIO(video.content)) as container:
            fps = float(container.streams.video[0].average_rate)
            frames = [frame.to_image() for frame in container.decode(video=0)]
    else:
        fps = video.sampling.fps or 1.0
        frames = [Image.open(io.BytesIO(file)) for file in video.content]
    count = len(frames)
    metadata = {"total_num_frames": count, "fps": fps, "duration": count / fps}
    return np.stack(frames), metadata | {"frames_indices": list(range(count))}


def video_options(family, video):
    """Sampling must be asked for, except of Qwen3-VL, as must Qwen2-VL's budget of tokens."""
    options = {"do_sample_frames": isinstance(video.content, bytes)}
    if family in ("qwen2_vl", "qwen2_5_vl"):
        options |= {"fps": 2, "cap_pixels_per_frame": True, "max_video_tokens": CONTEXT}
    if video.sampling.fps:
        options["fps"] = video.sampling.fps
    return options


def sampling_at_most(processor, family, video):
    """Not every processor takes this as an argument."""
    name = "num_frames" if family == "smolvlm" else "max_frames"
    most = video.sampling.max_frames or getattr(processor.video_processor, name)
    return mock.patch.object(processor.video_processor, name, most)


def processor_inputs(processor, family, parts):
    """For one user turn. Its videos are all sampled as the first asks."""
    kinds = {bytes: "image", Video: "video"}
    content = [
        {"type": "text", "text": part} if isinstance(part, str) else {"type": kinds[type(part)]}
        for part in parts
    ]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    media = {}
    if images := [Image.open(io.BytesIO(part)) for part in parts if isinstance(part, bytes)]:
        media["images"] = [images]
    videos = [part for part in parts if isinstance(part, Video)]
    if not videos:
        return processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
    frames, metadata = map(list, zip(*map(decoded, videos), strict=True))
    options = {"video_metadata": metadata, **video_options(family, videos[0])}
    media |= {"videos": frames, "videos_kwargs": options}
    with sampling_at_most(processor, family, videos[0]):
        inputs = processor(text=[text], add_special_tokens=False, return_tensors="pt", **media)
    if family == "smolvlm" and images:
        # It returns the tiles of both under one name, and the videos' overwrite the images'.
        of_images = processor.image_processor([images], return_tensors="pt")
        is_video_first = isinstance(next(p for p in parts if not isinstance(p, str)), Video)
        for name in ("pixel_values", "pixel_attention_mask"):
            both = [inputs[name], of_images[name]]
            inputs[name] = torch.cat(both if is_video_first else both[::-1], dim=1)
    return inputs


class VideoOracle(Oracle):
    def inputs(self, parts):
        return processor_inputs(self.processor, self.family, parts)
