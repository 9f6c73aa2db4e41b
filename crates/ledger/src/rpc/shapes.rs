//! Bitcoin Core's JSON. Every accepted payment appears with one confirmation, at height 0 of a
//! block that stands for the network.

use bitcoin::consensus::encode::serialize_hex;
use bitcoin::script::Instruction;
use bitcoin::{Address, Amount, OutPoint, Script, Transaction, TxIn, TxOut};
use serde_json::{Value, json};

use crate::Genesis;
use crate::records::Claim;

pub(super) fn transaction(transaction: &Transaction, genesis: &Genesis) -> Value {
    let input = |TxIn { previous_output, script_sig, sequence, witness }: &TxIn| {
        let hex = script_sig.to_hex_string();
        if previous_output.is_null() {
            return json!({ "coinbase": hex, "sequence": sequence.0 });
        }
        json!({
            "txid": previous_output.txid,
            "vout": previous_output.vout,
            "scriptSig": { "asm": assembly(script_sig), "hex": hex },
            "txinwitness": Vec::from_iter(witness.iter().map(hex::encode)),
            "sequence": sequence.0,
        })
    };
    let output = |(n, output): (usize, &TxOut)| json!({ "value": output.value.to_btc(), "n": n, "scriptPubKey": script(&output.script_pubkey, genesis) });
    json!({
        "txid": transaction.compute_txid(),
        "hash": transaction.compute_wtxid(),
        "version": transaction.version.0,
        "size": transaction.total_size(),
        "vsize": transaction.vsize(),
        "weight": transaction.weight().to_wu(),
        "locktime": transaction.lock_time.to_consensus_u32(),
        "vin": Vec::from_iter(transaction.input.iter().map(input)),
        "vout": Vec::from_iter(transaction.output.iter().enumerate().map(output)),
        "hex": serialize_hex(transaction),
        "blockhash": genesis.block_hash(),
        "confirmations": 1,
    })
}

pub(super) fn coin(coin: &TxOut, genesis: &Genesis) -> Value {
    json!({
        "bestblock": genesis.block_hash(),
        "confirmations": 1,
        "value": coin.value.to_btc(),
        "scriptPubKey": script(&coin.script_pubkey, genesis),
        "coinbase": false,
    })
}

pub(super) fn spend(coin: OutPoint, claim: Claim) -> Value {
    let mut shape = json!({ "txid": coin.txid, "vout": coin.vout });
    if let Some(holder) = claim.holder {
        shape["spendingtxid"] = json!(holder);
    }
    if claim.is_contested {
        shape["contested"] = true.into();
    }
    shape
}

pub(super) fn scan(found: &[(OutPoint, TxOut)], searched: u64, genesis: &Genesis) -> Value {
    let unspent = |(name, coin): &(OutPoint, TxOut)| {
        json!({
            "txid": name.txid,
            "vout": name.vout,
            "scriptPubKey": coin.script_pubkey.to_hex_string(),
            "desc": descriptor(&coin.script_pubkey, genesis),
            "amount": coin.value.to_btc(),
            "coinbase": false,
            "height": 0,
            "blockhash": genesis.block_hash(),
            "confirmations": 1,
        })
    };
    json!({
        "success": true,
        "txouts": searched,
        "height": 0,
        "bestblock": genesis.block_hash(),
        "unspents": Vec::from_iter(found.iter().map(unspent)),
        "total_amount": found.iter().map(|(_, coin)| coin.value).sum::<Amount>().to_btc(),
    })
}

fn script(script: &Script, genesis: &Genesis) -> Value {
    let kind = match script {
        _ if script.is_p2wpkh() => "witness_v0_keyhash",
        _ if script.is_p2wsh() => "witness_v0_scripthash",
        _ if script.is_p2tr() => "witness_v1_taproot",
        _ if script.is_p2sh() => "scripthash",
        _ => "nulldata",
    };
    let (asm, desc) = (assembly(script), descriptor(script, genesis));
    let mut shape =
        json!({ "asm": asm, "desc": desc, "hex": script.to_hex_string(), "type": kind });
    if let Ok(address) = Address::from_script(script, genesis.genesis_config.addresses) {
        shape["address"] = address.to_string().into();
    }
    shape
}

fn assembly(script: &Script) -> String {
    let word = |instruction: Result<Instruction, _>| match instruction {
        Ok(it) if let Some(number) = it.script_num() => number.to_string(),
        Ok(Instruction::PushBytes(bytes)) => hex::encode(bytes),
        Ok(Instruction::Op(operation)) => operation.to_string(),
        Err(_) => "[error]".into(),
    };
    Vec::from_iter(script.instructions().map(word)).join(" ")
}

fn descriptor(script: &Script, genesis: &Genesis) -> String {
    let address = Address::from_script(script, genesis.genesis_config.addresses);
    let body = address.map_or_else(|_| format!("raw({script:x})"), |it| format!("addr({it})"));
    format!("{body}#{}", checksum(&body))
}

/// Empty for a text that no descriptor could be.
pub(super) fn checksum(descriptor: &str) -> String {
    let mut engine = miniscript::descriptor::checksum::Engine::new();
    engine.input(descriptor).map(|()| engine.checksum()).unwrap_or_default()
}
