"""One of two tensor parallel ranks on the cuda backend, with Gloo and the graph double.

The first prints its answer, and the messages that its last steps sent.
"""

import json
import sys
from pathlib import Path
from unittest import mock

from torch import distributed

import tests.support.flash
import tests.support.interpreter  # noqa: F401
from tests.support.driving import add, finish, make_engine, make_request, token_ids
from tests.support.gpu import cuda_backend
from tgi_eagle.core.options import ModelOptions
from tgi_eagle.core.ranks import join_ranks
from tgi_eagle.drafts.checkpoint import load_draft
from tgi_eagle.drafts.kinds import create_drafter
from tgi_eagle.layers.tensor_parallel import worker_loop
from tgi_eagle.loading.target import load_stack, load_target


def lead(options, backend, group, draft_folder):
    target = load_target(options, backend, group)
    drafter = create_drafter(load_draft(Path(draft_folder), target), target)
    engine = make_engine(target, drafter, speculate=2, cuda_graphs=(1,))
    sequence = add(engine, make_request(target, ["abc"], 8))
    engine.step()
    with mock.patch.object(distributed, "broadcast", wraps=distributed.broadcast) as broadcast:
        finish(engine, sequence)
    target.decoder.shutdown()
    totals = engine.statistics
    sent = {"steps": totals.decoding_steps, "eager": totals.eager_steps}
    print(json.dumps({"tokens": token_ids(sequence), "messages": broadcast.call_count, **sent}))


def main(model, draft_folder):
    options, backend = ModelOptions(model), cuda_backend("cpu")
    distributed.distributed_c10d._tensor_to_object = None  # which is what unpickles
    with join_ranks(2, "cpu", step_seconds=120) as ranks:
        if ranks.shards.rank:
            worker_loop(load_stack(options, backend, ranks.shards)[1])
        else:
            lead(options, backend, ranks.shards, draft_folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
