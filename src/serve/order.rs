//! When an answer is due: at once, or with `--keep-order` after all earlier ones.

use std::collections::BTreeMap;

pub enum Order<T> {
    AsReady,
    AsRead { next: u64, early: BTreeMap<u64, T> },
}

impl<T> Order<T> {
    pub fn new(keep_order: bool) -> Self {
        if keep_order { Self::AsRead { next: 0, early: BTreeMap::new() } } else { Self::AsReady }
    }

    /// Takes the answer for the `position`th line, from 0, and returns those that are now due.
    pub fn arrive(&mut self, position: u64, answer: T) -> Vec<T> {
        let Self::AsRead { next, early } = self else { return vec![answer] };
        early.insert(position, answer);
        let mut due = Vec::new();
        while let Some(answer) = early.remove(next) {
            due.push(answer);
            *next += 1;
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn answers_are_due_at_once_or_after_all_earlier_ones() {
        let cases: [(bool, [&[u64]; 4]); 2] = [(false, [&[2], &[0], &[3], &[1]]), (true, [&[], &[0], &[], &[1, 2, 3]])];
        for (keep_order, expected) in cases {
            let mut order = Order::new(keep_order);
            assert_eq!([2, 0, 3, 1].map(|position| order.arrive(position, position)), expected);
        }
    }
}
