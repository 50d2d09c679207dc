"""Downloads a model's files ahead of the shard, as TGI's launcher asks."""

from tgi_eagle.core.options import ModelOptions
from tgi_eagle.engine.builder import resolved
from tgi_eagle.loading.adapters import locate_adapter
from tgi_eagle.loading.stored import open_model


def download(model_id: str, revision: str | None, may_be_adapter: bool) -> None:
    """Refuses a model that cannot be served."""
    if may_be_adapter and locate_adapter(model_id, revision).has("adapter_config.json"):
        return
    options = resolved(ModelOptions(model_id, revision))
    open_model(options.model_id, options.revision)
