"""`fedra certs`, which issues, renews and revokes the TLS credentials of drivers and workers."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

from fedra.cli import terminal
from fedra.cli.parameters import FILE, OUTPUT_FOLDER, Decorator
from fedra.executors.remote.credential_files import CERTIFICATE_FILE, REVOCATIONS_FILE
from fedra.executors.remote.credentials import Party, Role, checked_name
from fedra.executors.remote.trust import Authority
from fedra.runtime import certificates, signing_requests
from fedra.runtime.certificates import AUTHORITY_FOLDER, Issuer
from fedra.serialization.writing import write_atomically

# Serial numbers are random and have up to 40 digits, so a much shorter one is a mistake.
_SERIAL = re.compile(r"[0-9a-fA-F]{32,40}")


def _party_option(flag: str, name: str, role: Role) -> Decorator:
    text = f"Issue credentials for a {role}. Repeatable."
    return click.option(flag, name, type=checked_name, metavar="NAME", multiple=True, help=text)


@click.command("certs")
@click.argument("folder", type=OUTPUT_FOLDER)
@_party_option("--driver", "drivers", "driver")
@_party_option("--worker", "workers", "worker")
@click.option(
    "--days", type=click.IntRange(1, 3650), default=365, help="For how long they are valid."
)
@click.option("--renew", is_flag=True, help="Replace the key and certificate in FOLDER/NAME.")
@click.option(
    "--request",
    is_flag=True,
    help="At a party: make a key that stays there, and a signing request for the authority.",
)
@click.option(
    "--sign", type=FILE, help="At the authority: answer this request, for the party that you name."
)
@click.option("--install", type=FILE, help="At a party: put the authority's answer to use.")
@click.option(
    "--revoke",
    metavar="NAME|SERIAL|FILE",
    multiple=True,
    help="Revoke all of a party's certificates, or one certificate. Repeatable.",
)
@click.option(
    "--revoke-replaced",
    metavar="NAME",
    multiple=True,
    help="Revoke all of a party's certificates but the newest. Repeatable.",
)
@click.option("--list", "lists", is_flag=True, help="Show what the authority has issued.")
def command(
    folder: Path,
    drivers: Sequence[str],
    workers: Sequence[str],
    days: int,
    renew: bool,
    request: bool,
    sign: Path | None,
    install: Path | None,
    revoke: Sequence[str],
    revoke_replaced: Sequence[str],
    lists: bool,
) -> None:
    """Make credentials in FOLDER/NAME, and an authority in FOLDER/authority if there is none.

    Give each party its own folder, and keep the authority to yourself. No credentials are
    overwritten, except by --renew and --install. So that no key has to travel, a party can run
    --request, the authority --sign, and the party --install.
    """
    revokes = revoke or revoke_replaced
    if sum(map(bool, [renew, request, sign, install, revokes, lists])) > 1:
        raise click.UsageError(
            "Give only one of --renew, --request, --sign, --install, --revoke and --list."
        )
    if (install or revokes or lists) and (drivers or workers):
        raise click.UsageError("--install, --revoke and --list take no --driver or --worker.")
    if install:
        _install(folder, install)
    elif revokes:
        _revoke(folder, revoke, revoke_replaced)
    elif lists:
        _list(folder)
    elif request:
        _request(folder, _roles(drivers, workers))
    elif sign:
        _sign(folder, sign, _roles(drivers, workers), days)
    elif renew:
        _renew(folder, _roles(drivers, workers), days)
    else:
        _issue(folder, _roles(drivers, workers), days)


def _roles(drivers: Sequence[str], workers: Sequence[str]) -> dict[str, Role]:
    roles: dict[str, Role] = dict.fromkeys(drivers, "driver")
    roles.update(dict.fromkeys(workers, "worker"))
    if len(roles) < len(drivers) + len(workers) or AUTHORITY_FOLDER in roles:
        raise click.UsageError(f"Give each party a name of its own, other than {AUTHORITY_FOLDER}.")
    if not roles:
        raise click.UsageError("Name at least one --driver or --worker.")
    return roles


def _issue(folder: Path, roles: Mapping[str, Role], days: int) -> None:
    if taken := [str(folder / name) for name in roles if (folder / name).exists()]:
        raise click.ClickException(f"{taken[0]} exists already. To renew it, add --renew.")
    with _issuer(folder, may_be_new=True) as issuer:
        for name, role in roles.items():
            issuer.issue(name, role, days)
            click.echo(
                f"{folder / name}: credentials for the {role} {name}, valid for {days} days."
            )


def _renew(folder: Path, roles: Mapping[str, Role], days: int) -> None:
    with _issuer(folder) as issuer:
        known = {(party.name, party.role) for party in issuer.issued}
        for name, role in roles.items():
            if (name, role) not in known:
                raise click.ClickException(
                    f"This authority knows no {role} named {name}. To add one, leave out --renew."
                )
        for name, role in roles.items():
            issuer.issue(name, role, days)
            click.echo(
                f"{folder / name}: new credentials for the {role} {name}, valid for {days} days. "
                f"Once they are in use, revoke the old ones with --revoke-replaced {name}."
            )


def _request(folder: Path, roles: Mapping[str, Role]) -> None:
    for name, role in roles.items():
        path = signing_requests.request(folder, name, role)
        key = signing_requests.requested_key(path, name, role)
        click.echo(f"{path}: a request for the {role} {name}. Send only this to the authority.")
        click.echo(f"The key's fingerprint is {signing_requests.fingerprint_of(key)}.")


def _sign(folder: Path, request: Path, roles: Mapping[str, Role], days: int) -> None:
    if len(roles) > 1:
        raise click.UsageError("With --sign, name the one party that sent the request.")
    ((name, role),) = roles.items()
    key, reply = signing_requests.requested_key(request, name, role), folder / f"{name}.pem"
    with _issuer(folder, may_be_new=True) as issuer:
        write_atomically(reply, [signing_requests.sign(issuer, key, name, role, days)])
    click.echo(
        f"{reply}: a certificate for the {role} {name}, valid for {days} days. Send it back."
    )
    click.echo(f"The key's fingerprint is {signing_requests.fingerprint_of(key)}.")
    _show_fingerprints(issuer.authority)


def _install(folder: Path, reply: Path) -> None:
    party, authority = signing_requests.install(folder, reply)
    expiry = f"{party.certificate.expires:%Y-%m-%d}"
    click.echo(f"{folder / party.name}: credentials for {party}, valid until {expiry}.")
    _show_fingerprints(authority)


def _revoke(folder: Path, targets: Sequence[str], replaced: Sequence[str]) -> None:
    with _issuer(folder) as issuer:
        serials = [serial for target in targets for serial in _serials_of(target, issuer)]
        for name in replaced:
            serials += _replaced_serials_of(name, issuer)
        issuer.record([])  # It may have found certificates in folders that will be moved away.
        copies = issuer.revoke(int(serial, 16) for serial in serials)
    holders = {party.certificate.serial: str(party) for party in issuer.issued}
    for serial in dict.fromkeys(serials):
        click.echo(f"Revoked {serial}, of {holders.get(serial, 'a party that is not on record')}.")
    click.echo(
        f"{folder / AUTHORITY_FOLDER / REVOCATIONS_FILE}: the new revocation list. Put it in every "
        "party's folder, and send each worker SIGHUP."
    )
    if copies:
        click.echo(f"It is already in {', '.join(map(str, copies))}.")


def _serials_of(target: str, issuer: Issuer) -> list[str]:
    if serials := _serials_by_name(target, issuer):
        return serials
    if _SERIAL.fullmatch(digits := target.replace(":", "")):
        return [f"{int(digits, 16):x}"]
    path = Path(target, CERTIFICATE_FILE) if Path(target).is_dir() else Path(target)
    if not path.is_file():
        raise click.ClickException(
            f"This authority has no record of {target}. See --list. If the first release of Fedra "
            "issued the certificate, give its file or its whole serial number."
        )
    certificate = certificates.certificates_in(path)[0]
    if certificate == issuer.certificate or not issuer.authority.has_issued(certificate):
        raise click.ClickException(f"{path} is not a certificate that this authority gave a party.")
    issuer.record([certificate])
    return [certificate.serial]


def _replaced_serials_of(name: str, issuer: Issuer) -> list[str]:
    if older := _serials_by_name(name, issuer)[:-1]:
        return older
    raise click.ClickException(
        f"This authority has no record of a replaced certificate of {name}. See --list, or give "
        "--revoke the certificate's file or serial number."
    )


def _serials_by_name(name: str, issuer: Issuer) -> list[str]:
    return [party.certificate.serial for party in issuer.issued if party.name == name]


def _list(folder: Path) -> None:
    with _issuer(folder) as issuer:
        rows = [_row(party, issuer.authority) for party in issuer.issued]
    terminal.show_table(["name", "role", "serial", "expires", "state"], rows)


def _row(party: Party, authority: Authority) -> list[str]:
    certificate = party.certificate
    state = "revoked" if authority.has_revoked(certificate) else authority.lapse_of(certificate)
    expiry = f"{certificate.expires:%Y-%m-%d}"
    return [party.name, party.role, certificate.serial, expiry, state or "valid"]


def _show_fingerprints(authority: Authority) -> None:
    for certificate in authority.certificates:
        click.echo(f"The authority's fingerprint is {certificate.fingerprint}.")


@contextlib.contextmanager
def _issuer(folder: Path, *, may_be_new: bool = False) -> Iterator[Issuer]:
    authority = folder / AUTHORITY_FOLDER
    if not authority.exists():
        if not may_be_new:
            raise click.ClickException(
                f"There is no {authority}. Run this where the authority is kept."
            )
        certificates.create_authority(authority)
        click.echo(f"{authority}: a new authority. Keep it to yourself.")
    with Issuer.opened(folder) as issuer:
        yield issuer
