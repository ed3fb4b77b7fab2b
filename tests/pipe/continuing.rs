//! Interrupted trials go on from their journal.
