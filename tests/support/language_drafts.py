"""What the tests of `--draft self` and of a smaller model share."""

from tgi_eagle.drafts.language_model.network import Network


def recorded_logits(monkeypatch):
    """A list that gains the step and the logits of each pass of a language model's draft."""
    passes, logits = [], Network.logits

    def recording(network, step, *arguments):
        passes.append((step, logits(network, step, *arguments)))
        return passes[-1][1]

    monkeypatch.setattr(Network, "logits", recording)
    return passes


def tokens_per_step(sequences):
    stats = [sequence.stats for sequence in sequences]
    return 1 + sum(each.accepted for each in stats) / sum(each.steps for each in stats)
