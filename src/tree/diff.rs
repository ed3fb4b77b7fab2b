//! Finds the changed lines of a file, in time that stays linear however it was rewritten.

use std::hash::Hash;
use std::ops::Range;

use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput, Interner, Token};

/// Myers' algorithm takes over a minute on millions of shuffled lines, so it never gets more than this at once.
const MAX_LINES: u32 = 4096;
const MIN_BLOCK_LINES: usize = 16;

pub fn changes(input: &InternedInput<&str>) -> Vec<Hunk> {
    let (before, after) = (&input.before[..], &input.after[..]);
    if before.len().max(after.len()) <= MAX_LINES as usize {
        let mut diff = Diff::compute(Algorithm::Myers, input);
        diff.postprocess_lines(input);
        return diff.hunks().collect();
    }
    // First which blocks of lines changed, and then which lines within those.
    let (cuts_before, cuts_after) = (block_cuts(before), block_cuts(after));
    let mut changes = Vec::new();
    for blocks in compare(blocks(before, &cuts_before), blocks(after, &cuts_after)) {
        let lines = |cuts: &[u32], blocks: Range<u32>| cuts[blocks.start as usize]..cuts[blocks.end as usize];
        let (old, new) = (lines(&cuts_before, blocks.before), lines(&cuts_after, blocks.after));
        let parts = (old.len().max(new.len()) as u32).div_ceil(MAX_LINES);
        for index in 0..parts {
            let (old, new) = (part(&old, index, parts), part(&new, index, parts));
            let found = compare(slice(before, &old).iter(), slice(after, &new).iter());
            let shift = |range: Range<u32>, by: u32| range.start + by..range.end + by;
            changes.extend(
                found
                    .into_iter()
                    .map(|it| Hunk { before: shift(it.before, old.start), after: shift(it.after, new.start) }),
            );
        }
    }
    changes
}

/// Where blocks start and end. The last 32 lines decide, so the same text is cut the same way wherever it moves.
fn block_cuts(lines: &[Token]) -> Vec<u32> {
    let (mut cuts, mut hash, mut start) = (vec![0], 0_u32, 0);
    for (index, line) in lines.iter().enumerate() {
        hash = (hash << 1).wrapping_add((line.0 + 1).wrapping_mul(0x9e37_79b1));
        if (hash >> 26 == 0 && index - start >= MIN_BLOCK_LINES) || index + 1 == lines.len() {
            start = index + 1;
            cuts.push(start as u32);
        }
    }
    cuts
}

fn blocks<'a>(lines: &'a [Token], cuts: &'a [u32]) -> impl Iterator<Item = &'a [Token]> {
    cuts.windows(2).map(|ends| slice(lines, &(ends[0]..ends[1])))
}

fn slice<'a>(lines: &'a [Token], range: &Range<u32>) -> &'a [Token] {
    &lines[range.start as usize..range.end as usize]
}

fn part(range: &Range<u32>, index: u32, parts: u32) -> Range<u32> {
    let at = |index: u32| range.start + (range.len() as u64 * u64::from(index) / u64::from(parts)) as u32;
    at(index)..at(index + 1)
}

fn compare<T: Eq + Hash>(before: impl Iterator<Item = T>, after: impl Iterator<Item = T>) -> Vec<Hunk> {
    let mut input = InternedInput { before: Vec::new(), after: Vec::new(), interner: Interner::new(0) };
    input.update_before(before);
    input.update_after(after);
    Diff::compute(Algorithm::Myers, &input).hunks().collect()
}
