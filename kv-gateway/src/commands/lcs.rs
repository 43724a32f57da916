//! LCS: the longest common subsequence of two values.

use kv_client::Draft;

use super::{
    Context, Outcome,
    fault::{SYNTAX, integer},
};
use crate::resp::{Args, Bounds, Reply};

pub fn of_one(args: Args<'_>, draft: &mut Draft) -> Outcome {
    compare(args, [draft.value().unwrap_or_default(); 2])
}

pub fn of_two(cx: Context<'_>, args: Args<'_>) -> Outcome {
    compare(args, [&cx.get(&args[1])?.unwrap_or_default(), &cx.get(&args[2])?.unwrap_or_default()])
}

fn compare(args: Args<'_>, [a, b]: [&[u8]; 2]) -> Outcome {
    let (mut given, mut shortest, mut at) = ([false; 3], 0, 3);
    while at < args.count() {
        match (
            ["len", "idx", "withmatchlen"].iter().position(|it| args.is(at, it)),
            args.get(at + 1),
        ) {
            (Some(option), _) => given[option] = true,
            (None, Some(number)) if args.is(at, "minmatchlen") => {
                (shortest, at) = (integer(number)?, at + 1)
            }
            _ => return Err(SYNTAX),
        }
        at += 1;
    }
    let [wants_length, wants_places, wants_lengths] = given;
    if wants_length && wants_places {
        return Err("ERR If you want both the length and indexes, please just use IDX.".into());
    } else if (a.len() + 1).saturating_mul(b.len() + 1) > Bounds::BULK_BYTES / size_of::<u32>() {
        return Err(
            "ERR Insufficient memory, transient memory for LCS exceeds proto-max-bulk-len".into()
        );
    }
    let matches = matches(a, b);
    if wants_length {
        return Ok(Reply::count(matches.len()));
    } else if !wants_places {
        return Ok(Reply::Bulk(matches.iter().rev().map(|it| a[it[0]]).collect()));
    }
    let runs = matches
        .chunk_by(|later, it| *later == it.map(|it| it + 1))
        .filter(|it| it.len() as i64 >= shortest);
    let describe = |run: &[[usize; 2]]| {
        let ends = |side: usize| {
            Reply::Array(vec![Reply::count(run[run.len() - 1][side]), Reply::count(run[0][side])])
        };
        Reply::Array(
            [ends(0), ends(1)]
                .into_iter()
                .chain(wants_lengths.then(|| Reply::count(run.len())))
                .collect(),
        )
    };
    Ok(Reply::fields([
        ("matches", Reply::Array(runs.map(describe).collect())),
        ("len", Reply::count(matches.len())),
    ]))
}

/// The offsets in each value of the bytes that they have in common, the last first.
fn matches(a: &[u8], b: &[u8]) -> Vec<[usize; 2]> {
    let cell = |i: usize, j: usize| i * (b.len() + 1) + j;
    let mut lengths = vec![0u32; cell(a.len() + 1, 0)];
    for (i, j) in (0..a.len()).flat_map(|i| (0..b.len()).map(move |j| (i, j))) {
        lengths[cell(i + 1, j + 1)] = match a[i] == b[j] {
            true => lengths[cell(i, j)] + 1,
            false => lengths[cell(i, j + 1)].max(lengths[cell(i + 1, j)]),
        };
    }
    let (mut found, mut i, mut j) = (Vec::new(), a.len(), b.len());
    while i > 0 && j > 0 {
        if a[i - 1] == b[j - 1] {
            (i, j) = (i - 1, j - 1);
            found.push([i, j]);
        } else if lengths[cell(i - 1, j)] > lengths[cell(i, j - 1)] {
            i -= 1;
        } else {
            j -= 1;
        }
    }
    found
}
