//! A client that is told not to wait for its store.
