//! Route kinds, resending and money.
