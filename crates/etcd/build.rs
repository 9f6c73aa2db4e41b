//! Compiles the schema, without protoc.

use std::error::Error;
use std::path::Path;

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=etcd.proto");
    let schema = protox::compile(["etcd.proto"], ["."])?;
    std::fs::write(
        Path::new(&std::env::var("OUT_DIR")?).join("schema.bin"),
        schema.encode_to_vec(),
    )?;
    Ok(prost_build::Config::new().bytes(["."]).compile_fds(schema)?)
}
