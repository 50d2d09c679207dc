"""An engine that records its traffic, and the check of a sample against transformers."""

import torch

from tests.support.driving import (
    answer,
    make_request,
)
from tgi_eagle.engine.engine import Engine
from tgi_eagle.engine.limits import Limits
from tgi_eagle.learn.recorder import TrafficRecorder
from tgi_eagle.learn.traffic import LOOKBACK, TrafficStore
from tgi_eagle.learn.traffic_files import list_samples, read_sample

AUX = (1, 3)


class Shard:
    def __init__(self, folder, target, drafter=None, speculate=12, cache_tokens=4096, **limits):
        self.store = TrafficStore(folder / "traffic", target, AUX, 1 << 30, 3600)
        self.recorder = TrafficRecorder(target, self.store)
        longest = min(cache_tokens, target.spec.max_positions)
        limits = Limits(cache_tokens, longest, speculate if drafter else 0, **limits)
        self.engine = Engine(target, drafter, limits, observer=self.recorder)

    def ask(self, parts, max_new_tokens=24, **options):
        request = make_request(self.engine.target, parts, max_new_tokens, **options)
        return answer(self.engine, request)

    def samples(self):
        assert self.recorder.flush(60)
        return [read_sample(self.store.folder, each) for each in list_samples(self.store.folder)]

    def close(self):
        self.recorder.close()
        self.store.close()


def assert_is_oracles(sample, oracle, parts, sequence, answer=None, before=LOOKBACK, noise=1e-3):
    """`answer` is in logical positions, and by default all that has run."""

    def assert_close(ours, theirs):
        """The final state is rounded twice: before its norm, and after."""
        assert ours.dtype == torch.bfloat16
        atol = noise * float(theirs.std())
        torch.testing.assert_close(ours.float(), theirs, rtol=2**-7, atol=atol)

    prompt = len(sequence.prompt.tokens)
    answer = answer or range(prompt, len(sequence.tokens) - 1)
    start = max(0, answer.start - before)
    rows, expected = slice(start, answer.stop), oracle.run(parts, sequence.tokens[prompt:])
    assert sample.tokens.tolist() == sequence.tokens[rows]
    assert (sample.answer_positions + start).tolist() == list(answer)
    assert torch.equal(sample.rotary_positions, expected.positions[:, rows])
    aux = torch.cat([expected.residuals[layer] for layer in AUX], dim=1)
    assert_close(sample.aux, aux[rows])
    assert_close(sample.final, expected.final[rows])
    images = [p for placed in sequence.prompt.images for p in placed.positions if p >= start]
    assert (sample.image_positions + start).tolist() == images
    if images:
        theirs = expected.residuals[0][images]
        assert_close(sample.image_embeddings[:, : theirs.shape[1]], theirs)
