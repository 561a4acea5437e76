"""The ordinary checkpoint that `octavo quantize` converts."""

from octavo._models.checkpoint import config as configs
from octavo._models.checkpoint import schemes
from octavo._models.checkpoint.errors import CheckpointError, about
from octavo._models.checkpoint.json_file import read_json
from octavo._models.checkpoint.shards import Shards
from octavo._models.checkpoint.skeleton import build_model, config_class, quietly, with_known_type
from octavo._models.checkpoint.source import Source


class Original:
    """What `from_pretrained` would read. `model` is on the meta device."""

    def __init__(self, source: Source) -> None:
        self.source = source
        path = source.file(configs.FILE_NAME)
        with about(path):
            fields = configs.read_config_file(path)
        if schemes.find_settings(source, fields)[1] is not None:
            raise CheckpointError(f"{path}: the model is quantized already; give the original")
        with about(path), quietly():
            if "configuration_files" in fields:
                raise CheckpointError(
                    'its "configuration_files" names other configs; put the one to convert in its '
                    "place"
                )
            #: The config to write: the file's, under a model type that needs no code of its own.
            self.fields = with_known_type(read_json(path, configs.MAX_BYTES))
            self.model = build_model(fields)
        named = fields.get(configs.WEIGHTS_KEY)
        if named is not None and not source.file(named).is_file():
            raise CheckpointError(f"{path}: its {configs.WEIGHTS_KEY} is {named}, which is missing")
        self.shards = Shards(source, named, getattr(config_class(fields), "extra_files", ()))
        if (name := self.shards.first_fp8()) is not None:
            raise self.shards.fault(name, "is quantized already; give the original")
