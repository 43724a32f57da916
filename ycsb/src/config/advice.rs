//! What to tell the user of a property that this driver does not have.

/// Other ports' names for what this driver does in another way, and that way.
const COUNTERPARTS: [(&[&str], &str); 8] = [
    (
        &["zipfian_const", "zipfianconstant", "zipfian.theta"],
        "zipfian's skew is always 0.99; for another, set requestdistribution=truezipf and truezipf.skew",
    ),
    (&["limit.ops"], "use target"),
    (&["threads"], "use threadcount"),
    (&["maxfieldlength"], "use fieldlength"),
    (&["warmuptime"], "use --warmup"),
    (&["batch.size"], "use --pipeline"),
    (&["db", "dbname"], "use --db"),
    (&["doload", "dotransaction", "dotransactions"], "use `ycsb load` or `ycsb run`"),
];

/// The most slips of the hand that a name is taken to have. Each needs four letters.
const MOST_EDITS: usize = 3;

/// Its counterpart here, or else the known name that it is near, if there is one.
pub fn for_unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Option<String> {
    let bare = |name: &str| name.to_lowercase().replace(['_', '-', '.'], "");
    let name = bare(name);
    if let Some((_, advice)) = COUNTERPARTS.iter().find(|it| it.0.iter().any(|it| bare(it) == name))
    {
        return Some((*advice).to_owned());
    }
    let (edits, nearest) =
        known.map(|it| (strsim::damerau_levenshtein(&name, &bare(it)), it)).min()?;
    (edits <= MOST_EDITS.min(nearest.len() / 4))
        .then(|| format!("the nearest known one is {nearest}"))
}
