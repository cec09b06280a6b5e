import json

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import fedra as fd
from tests.support.workers import run_command


def test_standard_health_checks_and_reflection(sites):
    with grpc.insecure_channel(sites[0].address) as channel:
        for service in ("", "fedra.v1.Worker"):
            answer = health_pb2_grpc.HealthStub(channel).Check(
                health_pb2.HealthCheckRequest(service=service)
            )
            assert answer.status == answer.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "fedra.v1.Worker" in database.get_services()
        service = database.FindFileContainingSymbol("fedra.v1.Worker").service[0]
        assert [method.name for method in service.method] == ["Session", "Status"]


def test_status_shows_what_a_worker_serves_and_none_of_its_values(sites):
    shown = run_command("status", sites[1].address).output
    for part in (
        "west",
        fd.__version__,
        "tensorflow",
        "dataset patients",
        "2 clients",
        "Age=int64,BMI=float64,Smoker=str",
        "sums, extremes",
        "cache",
        "sessions",
    ):
        assert part in shown
    assert "987654321" not in shown
    facts = json.loads(run_command("status", sites[1].address, "--json").output)
    assert (facts["name"], facts["min_rows"], facts["approved_programs"]) == ("west", 0, None)
    assert {type(dataset["clients"]) for dataset in facts["datasets"]} == {int}
