"""Tensor parallel partitioning: each rank's part of the decoder. Earlier ranks get more."""

from dataclasses import dataclass

from tgi_eagle.core.errors import SetupError
from tgi_eagle.layers.spec import DecoderSpec


def _share(whole: range, index: int, count: int) -> range:
    size, larger = divmod(len(whole), count)
    start = index * size + min(index, larger)
    return whole[start : start + size + (index < larger)]


@dataclass(frozen=True)
class TpPartition:
    heads: range
    kv_heads: range
    inner: range  # of the MLP
    vocabulary: range

    @classmethod
    def of(cls, spec: DecoderSpec, rank: int, ranks: int) -> "TpPartition":
        if ranks > spec.heads:
            raise SetupError(
                f"--num-shard {ranks} exceeds the model's {spec.heads} attention heads"
            )
        group = spec.heads // spec.kv_heads
        if ranks <= spec.kv_heads:
            kv_heads = _share(range(spec.kv_heads), rank, ranks)
            heads = range(kv_heads.start * group, kv_heads.stop * group)
        else:  # several ranks keep the same KV head, and divide its query heads
            teams = [_share(range(ranks), head, spec.kv_heads) for head in range(spec.kv_heads)]
            head, team = next((head, team) for head, team in enumerate(teams) if rank in team)
            kv_heads = range(head, head + 1)
            heads = _share(range(head * group, (head + 1) * group), team.index(rank), len(team))
        inner, vocabulary = range(spec.intermediate_size), range(spec.vocab_size)
        return cls(heads, kv_heads, _share(inner, rank, ranks), _share(vocabulary, rank, ranks))


def channels(units: range, width: int = 1) -> slice:
    return slice(units.start * width, units.stop * width)
