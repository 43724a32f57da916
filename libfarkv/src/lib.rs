//! The FarKV client for C and C++. `include/farkv.h` is generated from these files.

#![allow(non_camel_case_types)]

mod boundary;
mod call;
mod settings;
mod status;
