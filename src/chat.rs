//! A conversation with a model, in chat format.
