import torch

from tests.support.draft_case import DEPTH, Case
from tgi_eagle.drafts.checkpoint import load_draft

STEPS = DEPTH + 1


def randomise(module):
    """The usual start, with unit norms and tiny matrices, would hide mistakes."""
    torch.manual_seed(2)
    with torch.no_grad():
        for name, weight in module.named_parameters():
            if weight.ndim == 1:
                weight.copy_(1 + 0.2 * torch.randn_like(weight))
            elif "embed_tokens" not in name:
                weight.normal_(std=weight.shape[1] ** -0.5)
    return module.eval()


def vocabulary_maps(vocab_size):
    ids = torch.arange(1, vocab_size, 2)
    return ids - torch.arange(len(ids)), torch.isin(torch.arange(vocab_size), ids)


def case_for(zoo, family, folder, images=0, **overrides):
    return Case(zoo, family, images, draft=load_draft(folder, zoo.target(family), overrides))


def aux_states(case, aux_layer_ids):
    """`[1, rows, boundaries * hidden_size]` from transformers, for all tokens but the last."""
    return torch.cat([case.target_pass.residuals[b] for b in aux_layer_ids], dim=1)[None, :-1]


def assert_server_agrees(case, unrolled, depths=STEPS):
    """`unrolled[k][0, i]` is the peer's guess at step k from the states at position i."""
    for root, served in case.served().items():
        theirs = torch.stack([step[0, root - 1] for step in unrolled])
        torch.testing.assert_close(served[:depths], theirs[:depths], atol=5e-4, rtol=5e-4)
