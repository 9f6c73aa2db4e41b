//! Compiles Lua 5.1 so that it computes the same on every machine, counts its work, and has read-only
//! tables. See `portable.rs`, `meter.rs` and `frozen.rs` in `src/lua`.

use std::env;

/// The compiler runs in this package's directory.
const HEADERS: [&str; 3] = ["src/lua/portable.h", "src/lua/meter.h", "src/lua/frozen.h"];

const FLAGS: [&str; 6] = [
    "-fno-fast-math",
    // A fused multiply-add rounds once where Lua's `%` must round twice.
    "-ffp-contract=off",
    // The sign of `char` depends on the processor, and an overflow's result on the optimiser.
    "-fsigned-char",
    "-fwrapv",
    // Under C23, which each of these would ask for, glibc's `strtoul` also reads `0b11`.
    "-std=gnu11",
    "-U_GNU_SOURCE",
];

fn main() {
    // `lua-src` takes flags only from the environment. Those in this variable come last, so they
    // override any that the user has set.
    let variable = format!("CFLAGS_{}", env::var("TARGET").expect("Cargo names the target"));
    let given = env::var(&variable).unwrap_or_default();
    let flags = format!("{given} {} -include {}", FLAGS.join(" "), HEADERS.join(" -include "));
    #[allow(unsafe_code, reason = "it sets an environment variable")]
    // SAFETY: this program has no other thread yet.
    unsafe {
        env::set_var(variable, flags);
    }
    lua_src::Build::new().build(lua_src::Lua51).print_cargo_metadata();
    HEADERS.iter().for_each(|header| println!("cargo::rerun-if-changed={header}"));
}
