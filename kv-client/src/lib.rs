//! The FarKV client.
