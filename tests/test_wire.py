import re
from pathlib import Path

import pytest

from tgi_eagle.wire import eagle_pb2, generate_pb2

PROTO = Path(__file__).parent.parent / "proto"


@pytest.mark.parametrize(("name", "stubs"), [("generate", generate_pb2), ("eagle", eagle_pb2)])
def test_the_stubs_were_generated_from_the_current_protos(name, stubs):
    source = (PROTO / f"{name}.proto").read_text()
    declared = re.findall(r"(\w+) = (\d+);", source)
    file = stubs.DESCRIPTOR
    generated = [
        *(field for message in file.message_types_by_name.values() for field in message.fields),
        *(value for enum in file.enum_types_by_name.values() for value in enum.values),
    ]
    assert sorted(declared) == sorted((item.name, str(item.number)) for item in generated)
    (service,) = file.services_by_name.values()
    assert re.findall(r"rpc (\w+)", source) == [method.name for method in service.methods]
