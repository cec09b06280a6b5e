"""A worker dials its driver through an HTTP proxy, which these tests start on loopback."""

import base64
import os
import socket

import pytest

import fedra as fd
from fedra.executors.remote.addresses import Address
from fedra.executors.remote.proxies import Proxy
from tests.support.certificates import new_keys, total
from tests.support.workers import Relay, Worker, connect_to, free_address, run_command, wait_until

TOKEN = base64.b64encode(b"site:open/sesame@1").decode()
LOGIN = "site:open%2Fsesame%401"


class HttpProxy(Relay):
    """It notes where each CONNECT wants to go, but tunnels only to its one target."""

    def __init__(self, target, *, token=None, status=200):
        self.asked_for, self._token, self._status = [], token, status
        super().__init__(target)

    def _connect(self, near):
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (byte := near.recv(1)):
                raise ConnectionResetError
            head += byte
        method, target, _ = head.decode().split(maxsplit=2)
        assert method == "CONNECT"
        self.asked_for.append(target)
        is_admitted = (
            not self._token or f"Proxy-Authorization: Basic {self._token}\r" in head.decode()
        )
        status = self._status if is_admitted else 407
        if status == 200:
            try:
                far = connect_to(self._target)
            except OSError:
                status = 502
            else:
                near.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
                return far
        near.sendall(f"HTTP/1.1 {status} Not for {TOKEN}\r\n\r\n".encode())
        raise ConnectionRefusedError


@pytest.fixture(autouse=True)
def without_this_machines_proxies(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    return new_keys(tmp_path_factory.mktemp("keys"))


def as_if_remote(address):
    """Fedra does not count 0.0.0.0 as loopback, though a connection to it goes there."""
    return address.replace("127.0.0.1", "0.0.0.0")


def assert_no_password_in(text):
    assert "sesame" not in text
    assert TOKEN not in text


@pytest.mark.parametrize("has_tls", [True, False])
def test_every_connection_goes_through_the_given_proxy(has_tls, keys, monkeypatch):
    monkeypatch.setenv("no_proxy", "*,127.0.0.1")
    nowhere = free_address()
    flags = ["--credentials", keys / "east"] if has_tls else ["--name=east"]
    hub = keys / "hub" if has_tls else None
    with (
        fd.listen("127.0.0.1:0", workers=["east"], credentials=hub) as runtime,
        HttpProxy(runtime.address, token=TOKEN) as proxy,
        Worker("--connect", nowhere, f"--proxy=http://{LOGIN}@{proxy.address}", *flags) as east,
    ):
        assert total([1, 2]) == 3
        assert proxy.asked_for == [nowhere] * 2
        proxy.cut()
        assert total([1, 3]) == 4
        assert f"through the proxy at {proxy.address}" in east.log
        assert_no_password_in(east.log)


@pytest.mark.parametrize(
    ("options", "login", "complaint"),
    [
        ({"token": TOKEN}, "", "needs a user name and password (HTTP 407)"),
        ({"token": "other"}, f"{LOGIN}@", "did not accept the user name and password (HTTP 407)"),
        ({"status": 403}, f"{LOGIN}@", "does not allow a tunnel to 127.0.0.1"),
        ({}, f"{LOGIN}@", "(HTTP 502). Check that a driver listens there"),
        ({"status": "?"}, f"{LOGIN}@", "did not answer with HTTP"),
        (None, f"{LOGIN}@", "Cannot reach the proxy at 127.0.0.1"),
    ],
    ids=["407", "wrong password", "403", "502", "not HTTP", "unreachable"],
)
def test_a_proxys_refusal_is_explained_without_the_password(options, login, complaint):
    with HttpProxy(free_address(), **options or {}) as proxy:
        url = f"http://{login}{free_address() if options is None else proxy.address}"
        with Worker("--connect", free_address(), "--proxy", url, "--log-level=debug") as worker:
            wait_until(lambda: "Dialling again" in worker.log)
            assert complaint in worker.log
            assert_no_password_in(worker.log)


def test_a_worker_that_reaches_its_driver_directly_still_does_with_https_proxy_set(monkeypatch):
    address = free_address()
    with HttpProxy(address) as proxy:
        monkeypatch.setenv("https_proxy", f"http://{proxy.address}")
        with Worker("--connect", as_if_remote(address), "--insecure", "--name=east") as east:
            wait_until(lambda: "HTTP 502" in east.log)
            with fd.listen(address, workers=["east"]):
                assert total([1, 2]) == 3
            assert "through the proxy" not in east.log


@pytest.mark.parametrize("firewall", ["refuses", "stays silent"])
def test_https_proxy_is_used_if_the_direct_way_is_shut(firewall, keys, monkeypatch):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent,
        fd.listen("127.0.0.1:0", workers=["east"], credentials=keys / "hub") as runtime,
        HttpProxy(runtime.address, token=TOKEN) as proxy,
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"{LOGIN}@{proxy.address}")
        shut = free_address() if firewall == "refuses" else f"127.0.0.1:{silent.getsockname()[1]}"
        flags = ["--connect", as_if_remote(shut), "--credentials", keys / "east", "--timeout=600"]
        with Worker(*flags):
            assert total([1, 2]) == 3
    assert set(proxy.asked_for) == {as_if_remote(shut)}


@pytest.mark.parametrize(
    ("target", "no_proxy", "is_proxied"),
    [
        ("hub.example.org:443", "", True),
        ("hub.example.org:443", "ample.org, hub.example.org:80, 10.0.0.0/8", True),
        ("hub.example.org:443", "other, .example.org", False),
        ("hub.example.org:443", "*", False),
        ("10.1.2.3:443", "10.0.0.0/8", False),
        ("[fd00::1]:443", "fd00::1", False),
        ("127.0.0.1:7000", "", False),
        ("localhost:7000", "", False),
        ("[::1]:7000", "", False),
    ],
)
def test_loopback_and_no_proxy_are_exempt(target, no_proxy, is_proxied, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://proxy.example.org:3128/")
    monkeypatch.setenv("no_proxy", no_proxy)
    assert (Proxy.from_environment(Address.parse(target)) is not None) == is_proxied


def test_a_variable_that_is_meant_for_other_programs_is_only_warned_of(monkeypatch, caplog):
    monkeypatch.setenv("https_proxy", f"socks5://{LOGIN}@proxy.example.org:1080")
    assert Proxy.from_environment(Address.parse("hub.example.org:443")) is None
    assert "https_proxy is ignored" in caplog.text
    assert_no_password_in(caplog.text)


@pytest.mark.parametrize(
    ("flag", "url", "complaint"),
    [
        ("--connect", f"https://{LOGIN}@127.0.0.1:1", "not the URL of an HTTP proxy"),
        ("--connect", "http://site:sesame/x@127.0.0.1:1", "%2F"),
        ("--connect", f"http://{LOGIN}@0.0.0.0:1", "0.0.0.0:1 is not loopback"),
        ("--listen", f"http://{LOGIN}@127.0.0.1:1", "for a worker that dials"),
    ],
)
def test_mistakes_in_the_flag_are_explained_without_the_password(flag, url, complaint):
    result = run_command("worker", flag, free_address(), "--proxy", url)
    assert complaint in result.output
    assert_no_password_in(result.output)
