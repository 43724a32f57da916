//! Many calls on one key.
