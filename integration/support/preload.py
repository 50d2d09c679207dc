"""What the fork server imports before it forks. See `forking`."""

from importlib import import_module

from tgi_eagle.core.logs import configure_logging

configure_logging(verbose=False)  # as every command does, before transformers reads its settings
for name in ("tgi_eagle.cli", "tgi_eagle.train.commands", "transformers.modeling_utils"):
    import_module(name)
