from collections import defaultdict

from tgi_eagle.wire import generate_pb2 as v3


class StrictRouter:
    """Holds the shard to the rules whose breach makes TGI's router panic."""

    def __init__(self, shard):
        self.v3 = shard.v3
        self.generations = defaultdict(list)
        self.endings = {}

    def prefill(self, batch_id, requests, cached=None):
        batch = v3.Batch(id=batch_id, requests=requests, size=len(requests))
        return self.note(self.v3.Prefill(v3.PrefillRequest(batch=batch, cached_batch=cached)))

    def decode(self, *batches):
        return self.note(self.v3.Decode(v3.DecodeRequest(batches=batches)))

    def drain(self, batch):
        while batch is not None:
            batch = self.decode(batch)
        return self

    def column(self, request_id, name):
        return [x for g in self.generations[request_id] for x in getattr(g.tokens, name)]

    def note(self, response):
        for generation in response.generations:
            tokens = generation.tokens
            assert generation.request_id not in self.endings
            assert len(tokens.ids) == len(tokens.logprobs) == len(tokens.texts) > 0
            assert len(tokens.ids) == len(tokens.is_special)
            self.generations[generation.request_id].append(generation)
            if generation.HasField("generated_text"):
                self.endings[generation.request_id] = generation.generated_text
        if not response.HasField("batch"):
            return None
        assert response.batch.size == len(response.batch.request_ids) > 0
        assert not self.endings.keys() & set(response.batch.request_ids)
        return response.batch
