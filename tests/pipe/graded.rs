//! Repositories in place, and their verifiers.
