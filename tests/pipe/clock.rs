//! The fair clock.
