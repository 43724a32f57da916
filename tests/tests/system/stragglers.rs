//! Clients that are slow or stopped.
