//! Batches of one-sided READ, WRITE and compare-and-swap, at both ends. It knows nothing of keys.
//!
//! A node puts its [`Region`] behind a [`Host`]. A client opens each [`Lane`] with a [`Connector`].

#![allow(unsafe_code)]

mod any_lane;
mod areas;
mod atomics;
mod batch;
mod connector;
pub mod control;
mod cpu;
mod deadline;
#[cfg(target_os = "linux")]
mod death_mark;
mod diagnosis;
mod direct;
pub mod fork;
pub mod handover;
mod hazard_pointers;
pub mod hooks;
mod host;
pub mod interrupt;
mod invariant;
mod lane;
mod memory;
#[cfg(all(feature = "rdma", target_os = "linux"))]
mod rdma;
mod serving;
mod settings;
#[cfg(target_os = "linux")]
mod shm;
mod spinner;
mod tcp;
mod tickets;
mod wait;

pub use any_lane::{AnyLane, Copying};
pub use areas::{Areas, Registered};
pub use batch::{Batch, Cost, Span, Touch, Verb};
pub use connector::{CardOptions, CardSurvey, ConnectError, Connector, Fitness};
pub use cpu::thread_cpu_micros;
pub use deadline::Deadline;
#[cfg(target_os = "linux")]
pub use death_mark::DeathMark;
pub use diagnosis::{Finding, Verdict, diagnose, rdma_devices};
pub use direct::{Buffers, Direct, Piece, Watcher};
pub use hazard_pointers::HazardPointers;
pub use host::{FenceEvent, Host, HostError, TroubleProbe};
#[doc(hidden)]
pub use invariant::CHECKS_INVARIANTS;
pub use lane::{Lane, LaneError};
pub use layouts::{Transport, UnknownTransport};
#[cfg(target_os = "linux")]
pub use memory::{Medium, RegionFile};
pub use memory::{OutOfRange, Region, prefer_huge_pages, prefetch, release_heap, trim_heap};
pub use serving::{Placement, Serving};
pub use settings::{BadSetting, GidChoice, RdmaSettings, Setting};
pub use spinner::Spinner;
#[doc(hidden)]
pub use tcp::Plan as TcpPlan;
