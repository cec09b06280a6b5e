import pytest

import fedra as fd
from tests.support.recorded import read_type, rows

TYPES = rows("types.jsonl")


def test_types_print_parse_and_store_as_recorded():
    for row in (row for row in TYPES if "str" in row):
        type_ = read_type(row["type"])
        assert str(type_) == row["str"]
        assert fd.to_type(row["str"]) == type_
        assert fd.loads(fd.dumps(type_)) == type_


def test_ill_formed_types_are_refused():
    for row in (row for row in TYPES if "ill_formed" in row):
        with pytest.raises(TypeError):
            read_type(row["type"])


def test_relations_are_as_recorded():
    for row in rows("relations.jsonl"):
        target, source = read_type(row["target"]), read_type(row["source"])
        found = target.is_assignable_from(source), target.is_equivalent_to(source)
        assert found == (row["assignable"], row["equivalent"]), f"{target} from {source}"
