//! `seal` on published task formats.
