"""`fedra certs` signs requests, renews and revokes, also with what the release or OpenSSL made."""

import re
import shlex
import shutil
import stat
import subprocess
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

import fedra as fd
from fedra.executors.remote.credentials import Credentials
from fedra.executors.remote.signatures import CertifiedNotary
from fedra.runtime.certificates import certificates_in, named
from tests.release.stored import copy_of
from tests.support.certificates import certs, new_keys, sent_away, serial_in, total
from tests.support.workers import Worker, run_command


@pytest.fixture
def keys(tmp_path):
    return new_keys(tmp_path / "keys")


def failure_of(*arguments):
    result = run_command("certs", *arguments)
    assert result.exit_code
    return result.output


def revoked_by(keys):
    revocations = x509.load_pem_x509_crl((keys / "authority/ca.crl").read_bytes())
    return {f"{entry.serial_number:x}" for entry in revocations}


def by_request(site, authority, role, name):
    """Gives what the three commands print."""
    party = f"--{role}={name}"
    return (
        certs(site, "--request", party),
        certs(authority, "--sign", site / name / f"{name}.csr", party),
        certs(site, "--install", authority / f"{name}.pem"),
    )


def write_request(path, key):
    builder = x509.CertificateSigningRequestBuilder().subject_name(named("anything"))
    builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
    path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM))
    return path


def test_parties_get_certificates_without_a_key_leaving_them(tmp_path):
    site, office, authority = (tmp_path / name for name in ("site", "office", "keys"))
    asked, signed, installed = by_request(site, authority, "worker", "east")
    by_request(office, authority, "driver", "hub")
    assert asked.splitlines()[-1] in signed
    assert installed.splitlines()[-1] in signed
    secrets = [p for p in tmp_path.rglob("*") if p.is_file() and b"PRIVATE" in p.read_bytes()]
    assert sorted(secrets) == [
        authority / "authority/ca.key",
        office / "hub/tls.key",
        site / "east/tls.key",
    ]
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    with (
        Worker("--credentials", site / "east") as east,
        fd.connect(east.address, credentials=office / "hub"),
    ):
        assert total([1, 2]) == 3


def test_renewal_by_request_keeps_the_old_key_until_the_answer_comes(keys, tmp_path):
    site = tmp_path / "site"
    east = shutil.copytree(keys / "east", site / "east")
    old_key, old_serial = (east / "tls.key").read_bytes(), serial_in(east)
    assert certs(site, "--request", "--worker=east") == certs(site, "--request", "--worker=east")
    assert Credentials.read(east, "worker").files.key == old_key
    certs(keys, "--revoke=west")
    by_request(site, keys, "worker", "east")
    renewed = Credentials.read(east, "worker").files
    assert renewed.key != old_key
    assert stat.S_IMODE((east / "tls.key").stat().st_mode) == 0o600
    assert renewed.authority.has_revoked(certificates_in(keys / "west/tls.crt")[0])
    certs(keys, "--revoke-replaced=east")
    assert revoked_by(keys) == {old_serial, serial_in(keys / "west")}


def test_a_request_gets_only_the_name_and_role_that_the_authority_gives(keys, tmp_path):
    certs(tmp_path, "--request", "--driver=north")
    request = tmp_path / "north/north.csr"
    assert "not for the worker north" in failure_of(keys, "--sign", request, "--worker=north")
    assert "not for the driver hub" in failure_of(keys, "--sign", request, "--driver=hub")
    assert "at least one" in failure_of(keys, "--sign", request)

    key = rsa.generate_private_key(65537, 2048)
    certs(keys, "--sign", write_request(tmp_path / "rsa.csr", key), "--worker=south")
    issued, _ = certificates_in(keys / "south.pem")
    assert issued.dns_names == ["south.worker.fedra.invalid"]
    assert not issued.parsed.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
    south = shutil.copytree(keys / "east", tmp_path / "south")
    (south / "tls.crt").write_bytes(issued.pem)
    form = (serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption())
    (south / "tls.key").write_bytes(key.private_bytes(serialization.Encoding.PEM, *form))
    notary = CertifiedNotary(Credentials.read(south, "worker"), is_required=True)
    assert notary.signer_of(b"keys", notary.sign(b"keys")) == "south"


def test_bad_requests_are_refused(keys, tmp_path):
    def refusal(path):
        return failure_of(keys, "--sign", path, "--worker=south")

    path = tmp_path / "south.csr"
    assert "does not hold a signing request" in refusal(keys / "east/tls.crt")
    assert "2048 bits" in refusal(write_request(path, rsa.generate_private_key(65537, 1024)))
    write_request(path, ec.generate_private_key(ec.SECP256R1()))
    der = x509.load_pem_x509_csr(path.read_bytes()).public_bytes(serialization.Encoding.DER)
    changed = x509.load_der_x509_csr(der.replace(b"anything", b"anywhere"))
    path.write_bytes(changed.public_bytes(serialization.Encoding.PEM))
    assert "not signed by the key" in refusal(path)
    certs(keys, "--revoke=east")
    stolen = serialization.load_pem_private_key((keys / "east/tls.key").read_bytes(), None)
    assert "is revoked" in refusal(write_request(path, stolen))


def test_an_answer_to_another_request_or_from_another_authority_changes_nothing(keys, tmp_path):
    site, elsewhere = tmp_path / "site", tmp_path / "elsewhere"
    shutil.copytree(keys / "east", site / "east")
    by_request(elsewhere, keys, "worker", "east")
    assert "No request for east" in failure_of(site, "--install", keys / "east.pem")
    certs(site, "--request", "--worker=east")
    before = {path: path.read_bytes() for path in site.glob("*/*")}
    assert "answers another request" in failure_of(site, "--install", keys / "east.pem")
    certs(tmp_path / "theirs", "--sign", site / "east/east.csr", "--worker=east")
    assert "another authority" in failure_of(site, "--install", tmp_path / "theirs/east.pem")
    assert before == {path: path.read_bytes() for path in site.glob("*/*")}


def test_revoking_a_name_revokes_each_certificate_that_it_has_had(keys):
    first = serial_in(keys / "east")
    certs(keys, "--renew", "--worker=east")
    second = serial_in(keys / "east")
    shutil.rmtree(keys / "east")
    certs(keys, "--revoke=east")
    assert revoked_by(keys) == {first, second}
    states = [(row.split()[0], row.split()[-1]) for row in certs(keys, "--list").splitlines()[1:]]
    assert sorted(states) == [("east", "revoked")] * 2 + [("hub", "valid"), ("west", "valid")]


def test_the_releases_authority_renews_and_revokes_what_it_kept_no_record_of(tmp_path):
    keys = copy_of("certificates", tmp_path / "release")
    east, west, hub = (sent_away(keys / name) for name in ("east", "west", "hub"))
    shutil.rmtree(keys / "west")
    shutil.rmtree(keys / "hub")
    certs(keys, "--renew", "--worker=east")
    certs(keys, "--revoke-replaced=east")
    assert Credentials.read(keys / "east", "worker").name == "east"
    assert "give its file" in failure_of(keys, "--revoke=west")
    certs(keys, "--revoke", west / "tls.crt", "--revoke", serial_in(hub).upper())
    assert revoked_by(keys) == set(map(serial_in, (east, west, hub)))
    shutil.copy(keys / "authority/ca.crl", west)
    with pytest.raises(ValueError, match="has been revoked"):
        Credentials.read(west, "worker")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs the openssl command")
def test_openssl_reads_the_revocation_list(keys):
    certs(keys, "--revoke=west")
    verify = ["openssl", "verify", "-crl_check", "-CAfile", "hub/ca.crt", "-CRLfile", "hub/ca.crl"]
    done = subprocess.run(
        [*verify, "east/tls.crt", "west/tls.crt"], cwd=keys, capture_output=True, check=False
    )
    assert done.stdout == b"east/tls.crt: OK\n"
    assert b"certificate revoked" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--revoke=eats"], "no record of eats"),
        (["--revoke=../theirs/east"], "not a certificate that this authority gave"),
        (["--revoke=authority/ca.crt"], "not a certificate that this authority gave"),
        (["--revoke-replaced=east"], "no record of a replaced"),
        (["--revoke=east", "--list"], "only one of"),
        (["--revoke=east", "--worker=east"], "take no --driver"),
        (["--renew", "--driver=east"], "knows no driver named east"),
    ],
)
def test_mistakes_revoke_nothing(arguments, complaint, keys, tmp_path, monkeypatch):
    new_keys(tmp_path / "theirs")
    monkeypatch.chdir(keys)
    assert complaint in failure_of(".", *arguments)
    assert not list(keys.rglob("*.crl"))


def test_the_manuals_commands_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/certificates.md").read_text()
    monkeypatch.chdir(tmp_path)
    for line in "".join(re.findall(r"(?ms)^```sh\n(.*?)^```$", page)).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        printed = certs(*arguments[1:]) if program == "fedra" else shutil.copy(*arguments)
    assert [row.split()[-1] for row in printed.splitlines()[1:]] == ["revoked", "valid", "revoked"]
    assert Credentials.read("site/east", "worker").files.authority.lists
