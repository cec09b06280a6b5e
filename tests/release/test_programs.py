"""Programs that the release stored keep their digests, their stages and their results."""

import pytest

import fedra as fd
from tests.release.stored import assert_alike, program_files, read_json
from tests.support.stages import describe_stages

PLANS = read_json("programs/plans.json")


def load(name, part):
    return fd.loads(program_files()[f"{name}/{part}.fedra"])


@pytest.mark.parametrize("name", PLANS)
def test_digest_type_and_stages_are_unchanged(name):
    program = load(name, "program")
    identity = {"digest": program.definition.digest, "type": str(program.type_signature)}
    assert identity | describe_stages(program) == PLANS[name]


@pytest.mark.parametrize("name", PLANS)
def test_the_result_is_the_releases(name):
    assert_alike(load(name, "program")(*load(name, "arguments")), load(name, "result"))
