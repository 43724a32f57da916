//! The FarKV memory node.
