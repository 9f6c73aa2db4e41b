"""The Redis port and an import take the certificates that Valkey takes, and refuse bad ones.

Usage: check_certificates.py PATH/TO/hedgerow

Needs valkey-server and OpenSSL 3.4 or later on the PATH.
"""

import contextlib
import itertools
import socket
import ssl
import sys
import tempfile
from pathlib import Path

from harness import PORTS, Cluster, expect, run, serving
from importing.common import SOURCE_PORT, Importer

RSA = "rsa:2048"
P256, P521 = (f"ec -pkeyopt ec_paramgen_curve:{curve}" for curve in ("P-256", "P-521"))
AUTHORITY = "-x509 -addext basicConstraints=critical,CA:true"
VERSION_1 = "-x509v1"
VERSION_3 = "-x509 -addext keyUsage=digitalSignature"
EXPIRED = "-not_before 20000101000000Z -not_after 20010101000000Z"


def issue(name: str, key: str, options: str, issuer: str = "", subject: str = "localhost") -> str:
    """Writes NAME.crt and NAME.key, and returns the name."""
    signer = f"-CA {issuer}.crt -CAkey {issuer}.key" if issuer else ""
    files = f"-config empty.cnf -keyout {name}.key -out {name}.crt"
    request = f"req -nodes -newkey {key} {options} {signer} -subj /CN={subject} {files}"
    run("openssl", *request.split())
    return name


def gets_in(client: str, version: ssl.TLSVersion) -> bool:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations("authorities.crt")
    context.minimum_version = context.maximum_version = version
    context.load_cert_chain(f"{client}.crt", f"{client}.key")
    with (
        contextlib.suppress(ssl.SSLError, ConnectionError),
        socket.create_connection(("127.0.0.1", PORTS[0]), 30) as plain,
        context.wrap_socket(plain, server_hostname="localhost") as connection,
    ):
        connection.sendall(b"PING\r\n")
        return connection.recv(99) == b"+PONG\r\n"
    return False


def check_port(hedgerow: str) -> None:
    good = [
        issue("old", RSA, VERSION_1, "rsa"),
        issue("old-p256", P256, VERSION_1, "p521"),
        issue("old-p521", P521, VERSION_1, "rsa"),
        issue("new-p521", P521, VERSION_3, "p521"),
        "pinned",
        "listed",
        issue("new-ed25519", "ed25519", f"{VERSION_3} -sha384", "p521"),
    ]
    bad = [
        issue("forged", RSA, VERSION_1, "false-rsa"),
        issue("forged-p521", P521, VERSION_3, "false-p521"),
        issue("self-signed", RSA, VERSION_1, subject="rsa"),
        issue("by-a-client", RSA, VERSION_1, "old"),
        issue("old-by-pinned", RSA, VERSION_1, "pinned"),
        issue("new-by-pinned", RSA, VERSION_3, "pinned"),
        issue("by-a-listed-client", RSA, VERSION_3, "listed"),
        "only-serves",
        issue("expired", RSA, f"{VERSION_1} {EXPIRED}", "rsa"),
    ]
    run(hedgerow, "init", "one", f"--member=m=127.0.0.1:{SOURCE_PORT}")
    for server in ("old", "new-p521"):
        files = {"tls-cert": f"{server}.crt", "tls-key": f"{server}.key"}
        files["client-ca"] = "authorities.crt"
        flags = [f"--{flag}={Path(file).resolve()}" for flag, file in files.items()]
        command = [hedgerow, "serve", str(Path("one/m").resolve()), f"--redis={PORTS[0]}", *flags]
        with serving(command, b"running"):
            versions = (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3)
            for client, version in itertools.product(good + bad, versions):
                expect(gets_in(client, version), client in good, f"{client}, {server}, {version!r}")


def check_import(hedgerow: str) -> None:
    elsewhere = f"{VERSION_3} -addext subjectAltName=DNS:elsewhere"
    servers = [
        (issue("alone", RSA, AUTHORITY, subject="any"), "alone", True),
        (issue("common-name", P256, VERSION_3, "rsa"), "authorities", True),
        ("old", "authorities", True),
        ("new-p521", "authorities", True),
        ("alone", "authorities", False),
        ("forged", "authorities", False),
        ("forged-p521", "authorities", False),
        (issue("misnamed", P256, VERSION_3, "rsa", "elsewhere"), "authorities", False),
        (issue("old-misnamed", P256, VERSION_1, "rsa", "elsewhere"), "authorities", False),
        (issue("beyond-limits", P256, VERSION_3, "limited"), "authorities", False),
        (issue("other-names", P256, elsewhere, "rsa"), "authorities", False),
    ]
    importer = Importer(hedgerow, f"redis://127.0.0.1:{PORTS[0]}")
    for server, trusted, is_good in servers:
        command = ["valkey-server", "--bind", "127.0.0.1", "--port", "0", "--save", ""]
        files = {"cert": f"{server}.crt", "key": f"{server}.key", "ca-cert": "authorities.crt"}
        for option, file in files.items():
            command += [f"--tls-{option}-file", str(Path(file).resolve())]
        with serving([*command, "--tls-port", str(SOURCE_PORT)], b"Ready to accept"):
            flags = [f"--cacert={trusted}.crt", "--cert=old.crt", "--key=old.key"]
            if is_good:
                importer.run(f"rediss://localhost:{SOURCE_PORT}", *flags)
            else:
                importer.fail(f"rediss://localhost:{SOURCE_PORT}", *flags, cause="certificate")


def main() -> None:
    hedgerow = str(Path(sys.argv[1]).resolve())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("empty.cnf").write_text("[req]\ndistinguished_name=names\n[names]\n")
        for name, key in (("rsa", RSA), ("p521", P521)):
            issue(name, key, AUTHORITY, subject=name)
            issue(f"false-{name}", key, AUTHORITY, subject=name)
        issue("pinned", P256, "-x509 -addext basicConstraints=CA:false", subject="pinned")
        limits = "-addext nameConstraints=permitted;DNS:.example"
        issue("limited", P256, f"{AUTHORITY} {limits}", subject="limited")
        issue("listed", P256, VERSION_1, "rsa", "listed")
        issue("only-serves", P256, "-x509 -addext extendedKeyUsage=serverAuth", subject="server")
        names = ("rsa", "p521", "pinned", "limited", "listed", "only-serves")
        trusted = (Path(f"{name}.crt") for name in names)
        Path("authorities.crt").write_text("".join(path.read_text() for path in trusted))
        check_port(hedgerow)
        with Cluster(hedgerow, size=1):
            check_import(hedgerow)
    print("good certificates are taken, and bad ones refused")


if __name__ == "__main__":
    main()
