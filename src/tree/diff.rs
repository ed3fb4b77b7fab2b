//! Finds the changed lines of a file, in time that stays linear however it was rewritten.

use std::hash::Hash;
use std::ops::Range;

use gix_imara_diff::{Algorithm, Diff, Hunk, InternedInput, Interner, Token};
use tokio_util::sync::CancellationToken;

/// Myers' algorithm takes over a minute on millions of shuffled lines, so it never gets more than this at once.
const MAX_LINES: u32 = 4096;
const MIN_BLOCK_LINES: usize = 16;

/// `None` once it is given up.
pub fn changes(input: &InternedInput<&str>, give_up: &CancellationToken) -> Option<Vec<Hunk>> {
    if input.before.len().max(input.after.len()) <= MAX_LINES as usize {
        let mut diff = Diff::compute(Algorithm::Myers, input);
        diff.postprocess_lines(input);
        return Some(diff.hunks().collect());
    }
    // First which blocks of lines changed, and then which lines within those.
    let before = Blocks::of(&input.before);
    let after = Blocks::of(&input.after);
    let mut changes = Vec::new();
    for blocks in compare(before.iter(), after.iter()) {
        let old_lines = before.lines_of(blocks.before);
        let new_lines = after.lines_of(blocks.after);
        let parts = (old_lines.len().max(new_lines.len()) as u32).div_ceil(MAX_LINES);
        for index in 0..parts {
            if give_up.is_cancelled() {
                return None;
            }
            let old = part(&old_lines, index, parts);
            let new = part(&new_lines, index, parts);
            for hunk in compare(slice(before.lines, &old).iter(), slice(after.lines, &new).iter()) {
                changes.push(Hunk { before: shift(hunk.before, old.start), after: shift(hunk.after, new.start) });
            }
        }
    }
    Some(changes)
}

struct Blocks<'a> {
    lines: &'a [Token],
    /// The lines at which blocks start and end.
    cuts: Vec<u32>,
}

impl<'a> Blocks<'a> {
    /// The last 32 lines decide on a cut, so the same text is cut the same way wherever it moves.
    fn of(lines: &'a [Token]) -> Self {
        let mut cuts = vec![0];
        let mut hash = 0_u32;
        let mut start = 0;
        for (index, line) in lines.iter().enumerate() {
            hash = (hash << 1).wrapping_add((line.0 + 1).wrapping_mul(0x9e37_79b1));
            let ends_block = hash >> 26 == 0 && index - start >= MIN_BLOCK_LINES;
            if ends_block || index + 1 == lines.len() {
                start = index + 1;
                cuts.push(start as u32);
            }
        }
        Self { lines, cuts }
    }

    fn iter(&self) -> impl Iterator<Item = &[Token]> {
        self.cuts.windows(2).map(|ends| slice(self.lines, &(ends[0]..ends[1])))
    }

    fn lines_of(&self, blocks: Range<u32>) -> Range<u32> {
        self.cuts[blocks.start as usize]..self.cuts[blocks.end as usize]
    }
}

fn slice<'a>(lines: &'a [Token], range: &Range<u32>) -> &'a [Token] {
    &lines[range.start as usize..range.end as usize]
}

fn shift(range: Range<u32>, by: u32) -> Range<u32> {
    range.start + by..range.end + by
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

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(lines: impl Iterator<Item = u32>) -> String {
        lines.map(|number| format!("{number}\n")).collect()
    }

    #[test]
    fn only_the_changed_lines_are_found_in_short_and_long_files() {
        let cases = [
            (numbers(0..9), numbers(0..9), vec![]),
            (numbers(0..9), numbers(1..10), vec![(0..1, 0..0), (9..9, 8..9)]),
            (numbers(0..0), numbers(0..3), vec![(0..0, 0..3)]),
            (numbers(0..9000), numbers((0..5000).chain(5010..9000)), vec![(5000..5010, 5000..5000)]),
            (numbers(0..9000), numbers((9000..9002).chain(0..9000)), vec![(0..0, 0..2)]),
        ];
        for (old, new, expected) in cases {
            let found = changes(&InternedInput::new(&*old, &*new), &CancellationToken::new()).unwrap();
            assert_eq!(found.into_iter().map(|hunk| (hunk.before, hunk.after)).collect::<Vec<_>>(), expected);
        }
    }

    #[test]
    fn a_long_diff_can_be_given_up() {
        let give_up = CancellationToken::new();
        give_up.cancel();
        let (old, new) = (numbers(0..9000), numbers((0..9000).rev()));
        assert!(changes(&InternedInput::new(&*old, &*new), &give_up).is_none());
    }
}
