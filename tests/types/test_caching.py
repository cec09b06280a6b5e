import fedra as fd
from fedra.types.caching import cached_by_types


def test_equal_types_share_a_result_only_if_their_containers_are_the_same():
    sequence_of = cached_by_types(fd.SequenceType)
    listed, again, paired = (fd.StructType(["int32"] * 2, container=x) for x in (list, list, tuple))
    assert sequence_of(listed) is sequence_of(again)
    assert sequence_of(paired).element.container is tuple
