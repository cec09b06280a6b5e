import json
import math
import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

import fedra as fd
from tests.support.computations import total_of_rows
from tests.support.isolation import can_cut_network
from tests.support.workers import run_command, run_python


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


def test_the_audit_log_is_strict_json_whatever_a_filter_compares_with(sites, at_sites):
    ages = fd.held("patients").select("age")
    assert total_of_rows(ages.filter("bmi", "not in", [-math.inf, math.inf, 25.5]).drop_missing())
    lines = sites[1].audit.read_text().splitlines()
    entries = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    released = [entry for entry in entries if entry["event"] == "released"]
    assert released[-1]["data"][0]["filters"] == [["bmi", "not in", ["-inf", "inf", 25.5]]]


@pytest.mark.skipif(not can_cut_network(), reason="It needs a network of its own.")
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="It needs IPv6.")
def test_a_wildcard_address_opens_what_was_asked_or_says_what_else():
    script = """
        import logging, socket, sys, psutil, fedra as fd
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        for address in ("0.0.0.0:7001", "0.0.0.0:0", "[::]:7002"):
            with fd.listen(address, insecure=True) as runtime:
                port = int(runtime.address.rpartition(":")[2])
                socket.create_connection(("127.0.0.1", port)).close()
                sockets = psutil.Process().net_connections()
                print(*(each.laddr.ip for each in sockets if each.status == "LISTEN"))
    """
    assert run_python(script, is_isolated=True).splitlines() == [
        "0.0.0.0",
        "0.0.0.0",
        "Listening on [::] opens port 7002 for IPv4 too, on every interface.",
        "::",
    ]
