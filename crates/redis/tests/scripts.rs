//! What keeps a script from harming a member, or making two differ.

use hedgerow_machine::Version;

use crate::common::*;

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

// The results in the next three tests are those of the first release on plain x86-64. Old logs
// replay to them, so none may change. `scripts/check-architectures` runs these tests elsewhere.

#[test]
fn every_machine_gives_these_values() {
    let mut server = Server::new();
    // Version 2 has more libraries, and so other addresses.
    assert_eq!(eval(&mut server, "return tostring({})"), "$17 table: 0x00007e20");
    server.version = Version::V1;
    for (expression, expected) in [
        ("10 % 0.1", "0"),
        ("string.format('%x', -1)", "ffffffffffffffff"),
        ("string.format('%d', 0/0)", "-9223372036854775808"),
        ("string.format('%d', 2^63)", "-9223372036854775808"),
        ("string.format('%u', 2^64)", "0"),
        (
            "('%#g|%#.0g|%-#9.3G|%#.3g'):format(999999.5, 9.5, -999.9, 1000)",
            "1.e+06|1.e+01|-1.E+03  |1.00e+03",
        ),
        ("0/0", "-nan"),
        ("-(0/0)", "nan"),
        ("math.huge - math.huge", "-nan"),
        ("math.sqrt(-1)", "-nan"),
        ("math.log(-1)", "-nan"),
        ("(-8) ^ 0.5", "-nan"),
        ("math.fmod(1, 0)", "-nan"),
        ("('abcdef'):sub(2, math.huge)", ""),
        ("('abcdef'):sub(math.huge)", "abcdef"),
        ("select(2^32 + 2, 'a', 'b')", "b"),
        ("tonumber('-nan')", "-nan"),
        ("tonumber('0b11', 2)", "nil"),
        ("tonumber('-1', 16)", "1.844674407371e+19"),
        ("'a' < 'B'", "false"),
        ("'z' < '\\200'", "true"),
        ("('\\233'):upper():byte()", "233"),
        ("{}", "table: 0x00007c00"),
        ("collectgarbage('count')", "24.69140625"),
        ("#('x'):rep(20000) + collectgarbage('count')", "20075.477539062"),
        (
            "redis.sha1hex(string.dump(function() return 0.1 end))",
            "995b97bdb8f72df4dc59b8ec7dcf58161c8d9e67",
        ),
    ] {
        let reply = eval(&mut server, &format!("return tostring({expression})"));
        assert_eq!(reply, format!("${} {expected}", expected.len()).trim_end(), "{expression}");
    }
    let generator = "local x = 12345
        for _ = 1, 5 do x = (x * 1103515245 + 12345) % 2147483647 end
        return x";
    assert_eq!(eval(&mut server, generator), ":104522176");
}

#[test]
fn every_machine_gives_the_same_bits_for_awkward_numbers() {
    let mut differing = Vec::new();
    for (expressions, digest) in [
        ("a + b, a - b, a * b, a / b, -a", "a8b4b58b46f3"),
        ("a % b", "5155964fc0e6"),
        ("a ^ b, math.pow(a, b)", "c6f568629ce6"),
        ("a .. '', a < b, a <= b, a == b", "46f227fa4d14"),
        ("math.floor(a), math.ceil(a), math.abs(a), math.modf(a)", "125555106119"),
        ("math.sqrt(a), math.deg(a), math.rad(a), math.frexp(a)", "55a7e17f56eb"),
        ("math.fmod(a, b)", "c559e8d12a8a"),
        ("math.ldexp(a, b)", "38251d65fa29"),
        ("math.min(a, b), math.max(a, b)", "9c906803b9f9"),
        ("math.sin(a), math.cos(a), math.tan(a)", "b79ac55fe08c"),
        ("math.asin(a), math.acos(a), math.atan(a)", "9b3b283b2cb7"),
        ("math.atan2(a, b)", "9cb52aa28d7c"),
        ("math.sinh(a), math.cosh(a), math.tanh(a)", "1e25238b1452"),
        ("math.exp(a), math.log(a), math.log10(a)", "c3ce07ccde43"),
        ("math.randomseed(a) or math.random(a, b)", "3219c5cdea79"),
        ("('%d %5i %x %#X %o %u %c'):format(a, a, a, a, a, a, a)", "7195f42428e6"),
        ("('%.17g %e %+.3f %G %#010g'):format(a, a, a, a, a)", "454e3b6643e5"),
        ("tonumber(('%.17g'):format(a)), tonumber(('-nan(%u)'):format(b))", "20f684d69faa"),
        ("tonumber('11', a)", "76cc9d37e256"),
        ("('abcdef'):sub(a, b), ('abcdef'):byte(a, b)", "7e3475c2fea7"),
        ("('abcdef'):find('c', a), ('aaa'):gsub('a', 'b', b)", "d593df657254"),
        ("string.char(a)", "9f439baa1cb0"),
        ("select(a, 'x', 'y', 'z')", "6ea27a99d02c"),
        ("table.concat({'x', 'y', 'z'}, '', a, b)", "968402e02a90"),
        ("next({[a] = 1, [b] = 2, 3})", "80dbade03c90"),
        ("bit.tobit(a), bit.lshift(a, b), bit.tohex(a, b)", "09257ba415f5"),
        (
            "struct.pack('fdiL', a, a, a, a), struct.unpack('f', struct.pack('f', a))",
            "315b6a95c1bf",
        ),
        ("cmsgpack.pack(a), cjson.encode(a)", "11de0cc6eeec"),
        ("redis.call('SET', 'n', a), redis.call('INCRBYFLOAT', 'n', b)", "86dde88c460d"),
        ("redis.call('ZADD', 'z', a, 'm'), redis.call('ZINCRBY', 'z', b, 'm')", "2a6400cf0ba3"),
        (
            "redis.call('ZADD', 'z', a, 'm'), unpack(redis.call('ZINTER', 2, 'z', 'z', 'WEIGHTS', 0.1, b, 'WITHSCORES'))",
            "1e3e04aea794",
        ),
        (
            "redis.call('ZADD', 'z', a, 'm'), unpack(redis.call('ZUNION', 2, 'z', 'z', 'WEIGHTS', 0, b, 'AGGREGATE', 'MIN', 'WITHSCORES'))",
            "a66df45bb282",
        ),
    ] {
        let mut server = Server::new();
        server.version = Version::V1;
        let reply = server.call(&["EVAL", include_str!("sweep.lua"), "0", expressions]);
        if reply != format!("$12 {digest}") {
            differing.push(format!("{expressions}: {reply}"));
        }
    }
    assert!(differing.is_empty(), "{differing:#?}");
}

#[test]
fn every_machine_stops_a_script_of_version_1_at_the_same_place() {
    let mut server = Server { version: Version::V1, ..Server::new() };
    let code = "while true do local s = ('%d'):format(redis.call('incr', 'n')):rep(2e4) end";
    assert!(eval(&mut server, code).contains("was stopped"));
    assert_eq!(server.run("GET n"), "$4 2557");
}

#[test]
fn an_endless_loop_ends_at_the_same_instruction_everywhere() {
    let code =
        "while true do pcall(function() for i = 1, 777 do end redis.call('incr', 'n') end) end";
    for (version, is_undone) in [(Version::V1, false), (Version::V2, true)] {
        let ending = on_two_members(|server| {
            server.version = version;
            eval(server, code) + " " + &server.run("GET n")
        });
        assert!(ending.contains("was stopped") && ending.ends_with("$-1") == is_undone, "{ending}");
    }
}

/// Each would take minutes if only its instructions counted.
#[test]
fn the_work_within_instructions_counts() {
    for work in [
        "local t = {} for i = 1, 2e5 do t['k' .. i] = 1 end for k in pairs(t) do t[k] = nil end # next(t)",
        "local t = {} for i = 1, 2e5 do t[i] = 1 end for i = 1, 2e5 do t[i] = nil end # next(t)",
        "local a = ('\\0'):rep(1e6) local b = a .. 'x' # local _ = a < b",
        "local a = ('a'):rep(1e6) local b = a .. 'x' # local _ = a .. 'x'",
        "local a = ('A'):rep(1e6) # a:upper()",
        "local a = ('1'):rep(1e6) # local _ = a + 1",
        "local a = ('1'):rep(1e6) # tonumber(a, 16)",
        "local f = loadstring('error(1)', ('a'):rep(1e7)) # pcall(f)",
        "local m, t = {__mode = ('a'):rep(1e7)}, {} for i = 1, 1e4 do t[i] = setmetatable({}, m) end # collectgarbage()",
        "local a = ('a'):rep(1e7) # collectgarbage(a) for i = 1, 999 do end",
        "local a = ('a'):rep(1e7) # pcall(function() return _G[a] end) for i = 1, 999 do end",
        "local a = ('a'):rep(7000) # a:byte(1, -1)",
    ] {
        let code = work.replace('#', "while true do") + " end";
        assert!(eval(&mut Server::new(), &code).contains("was stopped"), "{work}");
    }
    let library = "#!lua name=a\nlocal a = ('a'):rep(1e6) while true do local _ = a < a end";
    assert!(Server::new().call(&["FUNCTION", "LOAD", library]).ends_with("timeout"));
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
    for name in ["io", "debug", "package", "require", "dofile", "loadfile", "print"] {
        assert_eq!(eval(&mut server, &format!("return type(rawget(_G, '{name}'))")), "$3 nil");
    }
    let bytecode = "return select(2, loadstring(string.dump(function() end)))";
    assert!(eval(&mut server, bytecode).ends_with("bytecode cannot be loaded"));
    let vandal = "local seen = getfenv(0).string and 1; setfenv(0, {}); return seen";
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
