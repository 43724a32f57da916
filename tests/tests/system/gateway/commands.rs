//! Random commands, valid and not, from a small grammar.

use fastrand::Rng;

pub type Command = Vec<Vec<u8>>;

/// A capital letter stands for an operand, `[..]` is an option, and `+` repeats what follows it.
const ON_ONE_KEY: &str = "
    get K; get K; set K V; set K V; set K V [nx] [xx] [get] [ifeq V] [keepttl] [ex S] [px M] [exat A] [pxat B] [persist];
    set K V [ex S] [nx] [get]; set K V [px M]; setex K S V; psetex K M V; setnx K V; getset K V; getdel K;
    getex K [persist] [ex S] [px M] [exat A] [pxat B] [keepttl]; delifeq K V; append K V; strlen K; getrange K N N;
    substr K N N; setrange K O V; incr K; decr K; incrby K N; decrby K N; incrbyfloat K F; incrbyfloat K F;
    expire K S [nx] [xx] [gt] [lt]; pexpire K M [nx] [xx] [gt] [lt]; expireat K A [gt] [lt]; pexpireat K B [nx] [xx];
    persist K; ttl K; pttl K; expiretime K; pexpiretime K; type K";
const ON_ANY_KEYS: &str = "
    mget + K; mset + K V; msetnx + K V; del + K; unlink + K; exists + K; touch + K; rename K K; renamenx K K;
    copy K K [replace] [db D]; lcs K K [len] [idx] [withmatchlen] [minmatchlen N]; lcs K K idx;
    msetex 2 K V K V [nx] [xx] [keepttl] [ex S] [exat A]; msetex N K V";
const ON_NO_KEY: &str =
    "ping [V]; echo V; select D; unwatch; nonsense [V] [V]; client getname; client setinfo J";
const ON_THE_STORE: &str = "
    keys P; keys P; scan 0 count 100000 [match P] [type Y]; scan 0 match P J; scan 0 count J; scan junk; dbsize; dbsize; flushdb [sync] [async] J;
    exec; discard; script exists V; script load L; evalsha V 0; eval L N; auth V; client setname W; client setinfo lib-name W; config get databases";

const KEYS: &[&str] = &["a", "b", "ab", "", "\u{e9}\r\n\0", "a*", "[a]"];
const VALUES: &[&str] = &[
    "",
    "v",
    "0",
    "1",
    "-1",
    "01",
    "+1",
    " 1",
    "1.5",
    "1e3",
    "9223372036854775807",
    "-9223372036854775808",
    "ohmytext",
    "mynewtext",
    "\0\r\n",
];
const NUMBERS: &[&str] = &[
    "0",
    "1",
    "2",
    "-1",
    "-2",
    "5",
    "-100",
    "100",
    "9223372036854775807",
    "-9223372036854775808",
    "9223372036854775808",
    "1.0",
    "x",
    "",
];
const FLOATS: &[&str] = &[
    "0.1",
    "0.2",
    "-0.3",
    "1e3",
    "5.0e-3",
    "1e30",
    "-1e30",
    "1e-30",
    "1e4932",
    "1e5000",
    "1e-5000",
    "inf",
    "nan",
    "0x1A",
    "0x.8p1",
    ".5",
    "5.",
    ".",
    "1e",
    "+7",
    " 1",
    "1 ",
    "",
    "3.14159265358979323846264",
    "-0",
];
const PATTERNS: &[&str] = &[
    "*", "**", "", "a*", "?", "*b", "[ab]", "[^a]*", "[a-c]?", "[b-a]", "a\\*", "\\[a]", "[", "[a",
    "*\\", "[]a]", "*a*b*",
];
const SCRIPTS: &[&str] = &[
    "return 1",
    "return 3.9",
    "return -3.9",
    "return 'text'",
    "return true",
    "return false",
    "return nil",
    "return {}",
    "return {1, 'a', {2, {3}}, false, nil, 4}",
    "return {ok = 'fine'}",
    "return {err = 'CODE wrong'}",
    "return {double = 1.5}",
    "return redis.status_reply('x')",
    "return redis.error_reply('CODE y')",
    "return redis.error_reply('lone')",
    "return {map = {a = 1}}",
    "return {set = {a = true}}",
    "return redis.sha1hex('')",
    "return {#KEYS, #ARGV}",
    "return cjson.encode({1, 'a', {b = true}})",
    "return cjson.decode('[1,{\"a\":\"b\"}]')[2].a",
    "return bit.bor(1, 2^31)",
    "return string.format('%5.2f %s', 1 / 3, ('x'):rep(3))",
    "return redis.pcall('ping')",
    "return redis.pcall('echo', 2.5)",
    "return redis.pcall('nonsense')",
    "return redis.pcall('get')",
    "return redis.pcall()",
    "return redis.pcall('echo', {})",
    "return select(2, pcall(redis.call, 'select', 'x'))",
];

pub struct Grammar {
    pub rng: Rng,
    /// Makes each time differ from the others by far more than a test can last.
    serial: i64,
}

impl Grammar {
    pub fn new(seed: u64) -> Self {
        Self { rng: Rng::with_seed(seed), serial: 0 }
    }

    fn pick(&mut self, all: &[&str]) -> String {
        all[self.rng.usize(..all.len())].to_owned()
    }

    pub fn key(&mut self) -> String {
        self.pick(KEYS)
    }

    /// A time far ahead, or one that is past or wrong.
    pub fn time(&mut self, letter: &str) -> String {
        self.serial += 1;
        let seconds = 1_000_000 + (self.serial * 7919 % 1_000_003) * 10_000;
        let (base, unit) = (
            if "AB".contains(letter) { 4_000_005_000 } else { 0 },
            if "MB".contains(letter) { 1000 } else { 1 },
        );
        match self.rng.u8(..8) {
            0 if letter == "B" => self.pick(&["1", "0", "x"]),
            0 => self.pick(&["0", "-5", "x", "9223372036854775807", "-9223372036854775808"]),
            _ => ((base + seconds) * unit).to_string(),
        }
    }

    fn word(&mut self, word: &str, key: Option<&str>) -> Vec<u8> {
        match word {
            "K" => key.map_or_else(|| self.key(), str::to_owned),
            "V" => self.pick(VALUES),
            "N" => self.pick(NUMBERS),
            "O" => self.pick(&["0", "1", "7", "-1", "x", "536870912", "9223372036854775807"]),
            "F" => self.pick(FLOATS),
            "P" => self.pick(PATTERNS),
            "L" => self.pick(SCRIPTS),
            "D" => self.pick(&["0", "0", "1", "-1", "x"]),
            "Y" => self.pick(&["string", "STRING", "hash", "other"]),
            "W" => self.pick(&["name", "", "two words", "\u{e9}"]),
            "J" => self.pick(&["junk", "nx", "ex", ""]),
            "S" | "M" | "A" | "B" => self.time(word),
            _ if self.rng.u8(..3) == 0 => word.to_uppercase(),
            _ => word.to_owned(),
        }
        .into()
    }

    /// With `key`, that is its every key.
    fn expand(&mut self, forms: &[&str], key: Option<&str>) -> Command {
        let form = self.pick(&Vec::from_iter(forms.iter().flat_map(|it| it.split(';'))));
        let (form, repeated) = form.split_once('+').unwrap_or((&form, ""));
        let mut parts = form.split(['[', ']']).filter(|it| !it.trim().is_empty());
        let (head, options) = (parts.next().unwrap_or_default(), Vec::from_iter(parts));
        let mut text = head.to_owned() + &repeated.repeat(self.rng.usize(1..4));
        for _ in 0..self.rng.usize(..4).min(4 * options.len()) {
            text += &format!(" {}", self.pick(&options));
        }
        let mut words = Vec::from_iter(text.split_whitespace().map(|it| self.word(it, key)));
        match self.rng.u8(..24) {
            0 if words.len() > 1 => _ = words.pop(),
            // Another word could be taken for a key.
            1 if repeated.is_empty() || key.is_none() => words.push(self.word("J", key)),
            _ => {}
        }
        words
    }

    pub fn on_key(&mut self, key: &str) -> Command {
        self.expand(&[ON_ONE_KEY, ON_ANY_KEYS], Some(key))
    }

    pub fn for_transaction(&mut self, key: Option<&str>) -> Command {
        self.expand(&[ON_ONE_KEY, ON_ANY_KEYS, ON_NO_KEY], key)
    }

    pub fn any(&mut self) -> Command {
        self.expand(
            &[ON_ONE_KEY, ON_ANY_KEYS, ON_NO_KEY, ON_THE_STORE, "eval L 0; eval L 1 K V"],
            None,
        )
    }
}
