//! Many writers, and the memory that each holds.
