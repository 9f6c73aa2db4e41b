"""Pay on a fresh `hedgerow ledger dev` with another Bitcoin library, and as the README says.

Usage: check_ledger.py PATH/TO/hedgerow

embit makes and signs the transactions, and shares no code with the ledger.
"""

import json
import re
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from embit import ec, networks, script  # type: ignore[import-untyped]
from embit.descriptor.checksum import add_checksum  # type: ignore[import-untyped]
from embit.transaction import (  # type: ignore[import-untyped]
    Transaction,
    TransactionInput,
    TransactionOutput,
)

from harness import expect, run, serving

README = Path(__file__).parent.parent / "README.md"
FIRST_PORT = 9443
PORTS = range(FIRST_PORT, FIRST_PORT + 12)
SATOSHIS = 1_000_000
FEE = 500

KEYS = [ec.PrivateKey(bytes([number]) * 32) for number in (1, 2)]
PUBLIC = KEYS[0].get_public_key()
BOTH = script.multisig(2, [key.get_public_key() for key in KEYS])


@dataclass
class Lock:
    kind: str
    locking: script.Script
    unlock: Callable[[Transaction], None]

    @property
    def address(self) -> str:
        return str(self.locking.address(networks.NETWORKS["regtest"]))


def sign_segwit(payment: Transaction) -> None:
    digest = payment.sighash_segwit(0, script.p2pkh(PUBLIC), SATOSHIS)
    payment.vin[0].witness = script.witness_p2wpkh(KEYS[0].sign(digest), PUBLIC)


def sign_wrapped(payment: Transaction) -> None:
    sign_segwit(payment)
    payment.vin[0].script_sig = script.script_sig_p2sh(script.p2wpkh(PUBLIC))


def sign_multisig(payment: Transaction) -> None:
    digest = payment.sighash_segwit(0, BOTH, SATOSHIS)
    signatures = [key.sign(digest).serialize() + b"\x01" for key in KEYS]
    payment.vin[0].witness = script.Witness([b"", *signatures, BOTH.data])


def sign_taproot(payment: Transaction) -> None:
    digest = payment.sighash_taproot(0, [script.p2tr(PUBLIC)], [SATOSHIS])
    signature = KEYS[0].taproot_tweak().schnorr_sign(digest)
    payment.vin[0].witness = script.Witness([signature.serialize()])


LOCKS = [
    Lock("witness_v0_keyhash", script.p2wpkh(PUBLIC), sign_segwit),
    Lock("scripthash", script.p2sh(script.p2wpkh(PUBLIC)), sign_wrapped),
    Lock("witness_v0_scripthash", script.p2wsh(BOTH), sign_multisig),
    Lock("witness_v1_taproot", script.p2tr(PUBLIC), sign_taproot),
]


def call(port: int, method: str, *parameters: object) -> Any:  # noqa: ANN401
    """The result, or else the error's code."""
    body = json.dumps({"method": method, "params": parameters, "id": 1}).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = direct.open(f"http://127.0.0.1:{port}/", body, timeout=120)
    except urllib.error.HTTPError as error:
        return json.load(error)["error"]["code"]
    return json.load(response, parse_float=Decimal)["result"]


def check_payment(port: int, lock: Lock) -> None:
    descriptor = add_checksum(f"addr({lock.address})")
    [coin] = call(port, "scantxoutset", "start", [descriptor])["unspents"]
    expect((coin["amount"] * 10**8, coin["desc"]), (SATOSHIS, descriptor))
    spent = TransactionInput(bytes.fromhex(coin["txid"]), coin["vout"])
    payment = Transaction(vin=[spent], vout=[TransactionOutput(SATOSHIS - FEE, lock.locking)])
    lock.unlock(payment)
    signed, txid = payment.serialize().hex(), payment.txid().hex()
    payment.vout[0].value -= 1
    expect(call(port, "sendrawtransaction", payment.serialize().hex()), -26, "an altered amount")

    start = time.monotonic()
    expect(call(port, "sendrawtransaction", signed), txid)
    for other in PORTS:
        expect(call(other, "waitfortransaction", txid, 100_000)["status"], "accepted")
    print(f"{lock.kind}: accepted on every node after {time.monotonic() - start:.2f} s")
    for other in PORTS:
        expect(call(other, "getrawtransaction", txid), signed)
        expect(call(other, "gettxout", coin["txid"], coin["vout"]), None)
        made = call(other, "gettxout", txid, 0)
        expect(made["value"] * 10**8, SATOSHIS - FEE)
        expect([made["scriptPubKey"][it] for it in ("type", "address")], [lock.kind, lock.address])
    expect(call(port, "getrawtransaction", txid, True)["vin"][0]["txid"], coin["txid"])
    expect(call(port, "sendrawtransaction", signed), -27)


def check_readme(binary: Path) -> None:
    """Only the port is changed."""
    [block] = re.findall(r"```sh\n(hedgerow ledger dev.*?)```", README.read_text(), re.DOTALL)
    rest = block.split("\n", 1)[1].replace("ledger wallet", f"ledger wallet --rpc {FIRST_PORT}")
    with serving([str(binary), "ledger", "dev", "--port", str(FIRST_PORT)], b"Ctrl-C") as scratch:
        commands = f'cd "$1"; PATH="$2:$PATH"\n{rest}'
        said = run("bash", "-ec", commands, "bash", scratch, binary.parent)
    expect(said.splitlines()[-1], "5000", said)


def main(binary: Path) -> None:
    funds = [f"{lock.address}={SATOSHIS}" for lock in LOCKS]
    command = [str(binary), "ledger", "dev", "--port", str(FIRST_PORT), "--fund", *funds]
    with serving(command, b"Ctrl-C"):
        for port, lock in zip(PORTS, LOCKS, strict=False):
            check_payment(port, lock)
    check_readme(binary)
    print("the README's payment works")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
