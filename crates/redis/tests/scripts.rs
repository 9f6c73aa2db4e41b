//! What keeps a script from harming a member, or making two differ.

mod common;

use common::*;

fn eval(server: &mut Server, code: &str) -> String {
    server.call(&["EVAL", code, "0"])
}

/// Each thread has its own interpreter, at another address.
fn on_two_members(work: impl Fn(&mut Server) -> String + Sync) -> String {
    let run = |warm_up: &str| {
        let mut server = Server::new();
        eval(&mut server, warm_up);
        work(&mut server)
    };
    let (first, second) = std::thread::scope(|scope| {
        let second =
            scope.spawn(|| run("local t = {} for i = 1, 9999 do t[{}] = math.random() end"));
        (run("return"), second.join().unwrap())
    });
    assert_eq!(first, second);
    first
}

#[test]
fn addresses_table_order_chance_and_time_are_the_same_everywhere() {
    let code = "local t, seen = {}, {}
        for i = 1, 50 do t[{}] = i; t[function() return i end] = -i; t['k' .. i] = i end
        for key, value in pairs(t) do seen[#seen + 1] = tostring(key) .. value end
        redis.call('sadd', 's', unpack(seen))
        return {seen, math.random(1e9), redis.call('time'), redis.call('spop', 's', 3),
            collectgarbage('count'), tostring(tostring), cjson.encode({a = 1, b = 2, c = 3})}";
    assert!(on_two_members(|server| eval(server, code)).starts_with("*7 *150 "));
}

#[test]
fn an_endless_loop_ends_at_the_same_instruction_everywhere() {
    let code =
        "while true do pcall(function() for i = 1, 777 do end redis.call('incr', 'n') end) end";
    let ending = on_two_members(|server| eval(server, code) + " " + &server.run("GET n"));
    assert!(ending.contains("was stopped") && !ending.ends_with("$-1"), "{ending}");
}

#[test]
fn no_script_takes_all_the_time_memory_or_stack() {
    let mut server = Server::new();
    for code in [
        "local s = 'x' while true do s = s .. s end",
        "return string.rep('x', 2^31 - 1)",
        "local t = {} while true do t[#t + 1] = {} end",
        "local function f() return 1 + f() end return f()",
        "local function f() return string.gsub('a', 'a', f) end return f()",
        "local function f() coroutine.wrap(f)() end f()",
        "coroutine.wrap(function() while true do end end)()",
        "xpcall(function() while true do end end, function() while true do end end)",
        "return string.find(string.rep('a', 60), string.rep('a*', 60) .. 'b')",
        "return string.find(string.rep('a', 300000), string.rep('a?', 300000))",
        "local t = {} t[1] = t return cjson.encode(t)",
        "return cjson.decode(string.rep('[', 100000))",
        "return cmsgpack.unpack(string.rep('\\145', 100000))",
        "local t = {} for i = 1, 60 do t = {t, t} end return t",
        "return loadstring('return ' .. string.rep('(', 100000))()",
        "return struct.pack('c2000000000', 'a')",
        "return unpack({}, -2^31, 2^31 - 1)",
        "return loadstring('local a return a' .. string.rep(' or a', 1e6))()",
        "local function f() for i = 1, 980 do end end while true do coroutine.wrap(f)() end",
    ] {
        let reply = eval(&mut server, code);
        assert!(reply.starts_with('-'), "{code}: {reply:.200}");
    }
    assert_eq!(eval(&mut server, "return 1"), ":1");
}

#[test]
fn a_script_reaches_nothing_outside_and_leaves_nothing_behind() {
    let mut server = Server::new();
    for name in ["os", "io", "debug", "package", "require", "dofile", "loadfile", "print"] {
        assert_eq!(eval(&mut server, &format!("return type(rawget(_G, '{name}'))")), "$3 nil");
    }
    let bytecode = "return select(2, loadstring(string.dump(function() end)))";
    assert!(eval(&mut server, bytecode).ends_with("bytecode cannot be loaded"));
    let vandal = "local seen = string.len and 1; rawset(string, 'len', nil); return seen";
    assert_eq!([(); 2].map(|()| eval(&mut server, vandal)), [":1", ":1"]);
}

#[test]
fn scripts_and_libraries_outlast_a_restart() {
    let mut server = Server::new();
    let digest = server.call(&["SCRIPT", "LOAD", "return 7"]).split_off("$40 ".len());
    let library = "#!lua name=a\nredis.register_function('eight', function() return 8 end)";
    server.call(&["FUNCTION", "LOAD", library]);
    assert_eq!(server.restart().run(&format!("EVALSHA {digest} 0; FCALL eight 0")), ":7 :8");
}

#[test]
fn a_library_that_does_not_compile_costs_the_next_command_nothing() {
    let replies =
        Server::new().run("MULTI; FUNCTION LOAD \"#!lua name=a\\n?\"; EVAL 'return 1' 0; EXEC");
    assert!(replies.contains("Error compiling") && replies.ends_with(" :1"), "{replies}");
}
