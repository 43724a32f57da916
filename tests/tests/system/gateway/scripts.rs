//! A script can harm nothing but its own key.

use anyhow::Result;
use farkv_tests::harness::Gateway;

use super::converse;

#[test]
fn a_script_that_outruns_its_time_or_memory_changes_nothing() -> Result<()> {
    let gateway = Gateway::alone(&["--script-timeout", "200ms", "--script-memory", "8MiB"])?;
    let mut resp = gateway.connect()?;
    for (script, limit) in [
        ("while true do end", "time"),
        ("while true do pcall(function() while true do end end) end", "time"),
        ("while true do xpcall(error, function() while true do end end) end", "time"),
        ("return string.find(('a'):rep(1000), ('a*'):rep(30) .. 'b')", "time"),
        (
            "local a, b, all = ('a'):rep(1e6) .. 1, ('a'):rep(1e6) .. 2, {} for i = 1, 2e4 do all[i] = i % 2 == 0 and a or b end table.sort(all)",
            "time",
        ),
        (
            "local it, all = {}, {} for i = 1, 1e5 do it[i] = 1 end for i = 1, 1e5 do it[i], all[i] = nil, it end return cjson.encode(all)",
            "time",
        ),
        ("return ('a'):rep(1e8)", "memory"),
        ("local all = {} for i = 1, 1e3 do all[i] = ('a'):rep(1e6 + i) end", "memory"),
    ] {
        let reply = resp
            .call(&["EVAL", &format!("redis.call('set', KEYS[1], 1) {script}"), "1", "key"])?
            .to_string();
        assert!(reply.contains(&format!("the end of its {limit}")), "{script}: {reply}");
        converse(&mut resp, "EXISTS key => :0")?;
    }
    // The scripts of a transaction share their time, so the second has none.
    converse(
        &mut resp,
        "MULTI => +OK\nEVAL 'while true do end' 1 key => +QUEUED\nEVAL 'for i = 1, 99 do end' 1 key => +QUEUED",
    )?;
    assert_eq!(resp.ask("EXEC")?.matches("the end of its time").count(), 2);
    Ok(())
}

#[test]
fn a_script_reaches_nothing_outside_and_leaves_nothing_behind() -> Result<()> {
    let gateway = Gateway::alone(&["--script-timeout", "2m", "--script-memory", "8MiB"])?;
    let mut resp = gateway.connect()?;
    for (script, words) in [
        ("return os.execute", "nonexistent global variable 'os'"),
        ("return require", "nonexistent global"),
        ("return loadstring", "nonexistent global"),
        ("return getfenv", "nonexistent global"),
        ("left = 1", "readonly"),
        ("redis.call = nil", "readonly"),
        ("rawset(_G, 'left', 1)", "readonly"),
        ("getmetatable('').__index.rep = nil", "readonly"),
        ("return redis.call('flushall')", "CROSSSLOT"),
        ("return redis.call('client', 'list')", "not allowed"),
        ("return ('a'):rep(1e6):find(('a'):rep(1e5) .. 'b', 1, true)", "too long"),
        ("local it = {} it[1] = it return it", "nested"),
        ("local it = {} for i = 1, 90 do it = {it, it} end return it", "too large"),
        ("local it = {} for i = 1, 90 do it = {it, it} end return cjson.encode(it)", "too large"),
        ("return cjson.decode(('['):rep(1e5))", "recursion"),
        ("local function f() return 1 + f() end return f()", "overflow"),
        (&"(".repeat(60_000), "Error compiling"),
        (&"-".repeat(70_000), "at most"),
        (&format!("return {}x{}", "(".repeat(53), ("+1".repeat(600) + ")").repeat(53)), "script"),
        ("#!lua flags=no-writes\nreturn redis.call('set', KEYS[1], 1)", "read-only"),
        ("return redis.error_reply('A b\\r\\n+OK')", "A b  +OK"),
    ] {
        let reply = resp.call(&["EVAL", script, "1", "key"])?.to_string();
        assert!(
            reply.starts_with('-') && reply.contains(words),
            "{:?}: {reply}",
            &script[..script.len().min(80)]
        );
    }
    converse(
        &mut resp,
        r#"EVAL "redis.call('set', KEYS[1], 5) error('late')" 1 key => -ERR user_script:1: late script: ..
        GET key => $5
        SCRIPT LOAD "return 7" => $59b6ab2fbe0ee4b25733de0f62e6cda4899ef8e9
        EVALSHA 59B6AB2FBE0EE4B25733DE0F62E6CDA4899EF8E9 0 => :7
        SCRIPT FLUSH => +OK
        EVALSHA 59b6ab2fbe0ee4b25733de0f62e6cda4899ef8e9 0 => -NOSCRIPT.."#,
    )
}
