//! `report` and `capture`.
