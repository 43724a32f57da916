//! libibverbs and librdmacm, each loaded when it is first needed, so that a program starts where
//! they are absent.
//!
//! The functions that rdma-sys declares must never be called: that would link the library. Its
//! `ibv_post_send`, `ibv_poll_cq` and `ibv_req_notify_cq` only go through the device's own table.

use std::{
    error::Error as _,
    ffi::{c_char, c_int, c_uint, c_void},
    sync::OnceLock,
};

use rdma_sys::{
    ibv_async_event, ibv_comp_channel, ibv_context, ibv_cq, ibv_device, ibv_device_attr,
    ibv_gid_entry, ibv_mr, ibv_pd, ibv_port_attr, ibv_qp, ibv_qp_attr, ibv_qp_init_attr,
    rdma_cm_event, rdma_cm_id, rdma_conn_param, rdma_event_channel,
};

use crate::{fork, rdma::Error};

macro_rules! functions {
    ($library:ident in $file:literal: $($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        #[derive(Debug)]
        pub struct $library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            _loaded: libloading::Library,
        }

        impl $library {
            /// The library, which stays loaded for the life of the process.
            pub fn get() -> Result<&'static Self, Error> {
                static LIBRARY: OnceLock<$library> = OnceLock::new();
                if let Some(library) = LIBRARY.get() {
                    return Ok(library);
                }
                fork::postponed(|| {
                    let library = Self::load($file).map_err(explain)?;
                    Ok(LIBRARY.get_or_init(|| library))
                })
            }

            fn load(file: &str) -> Result<Self, libloading::Error> {
                // SAFETY: loading it runs nothing but its own set-up.
                let loaded = unsafe { libloading::Library::new(file) }?;
                Ok(Self {
                    // SAFETY: the signatures are those of its header.
                    $($name: *unsafe { loaded.get(stringify!($name)) }?,)*
                    _loaded: loaded,
                })
            }
        }
    };
}

functions! {
    Library in "libibverbs.so.1":
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova2(*mut ibv_pd, *mut c_void, usize, u64, c_uint) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, c_uint);
    ibv_wc_status_str(c_uint) -> *const c_char;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
}

functions! {
    ManagerLibrary in "librdmacm.so.1":
    rdma_create_event_channel() -> *mut rdma_event_channel;
    rdma_destroy_event_channel(*mut rdma_event_channel);
    rdma_create_id(*mut rdma_event_channel, *mut *mut rdma_cm_id, *mut c_void, c_uint) -> c_int;
    rdma_destroy_id(*mut rdma_cm_id) -> c_int;
    rdma_set_option(*mut rdma_cm_id, c_int, c_int, *mut c_void, usize) -> c_int;
    rdma_bind_addr(*mut rdma_cm_id, *const libc::sockaddr) -> c_int;
    rdma_get_src_port(*mut rdma_cm_id) -> u16;
    rdma_listen(*mut rdma_cm_id, c_int) -> c_int;
    rdma_resolve_addr(*mut rdma_cm_id, *const libc::sockaddr, *const libc::sockaddr, c_int) -> c_int;
    rdma_resolve_route(*mut rdma_cm_id, c_int) -> c_int;
    rdma_init_qp_attr(*mut rdma_cm_id, *mut ibv_qp_attr, *mut c_int) -> c_int;
    rdma_connect(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_accept(*mut rdma_cm_id, *mut rdma_conn_param) -> c_int;
    rdma_establish(*mut rdma_cm_id) -> c_int;
    rdma_get_cm_event(*mut rdma_event_channel, *mut *mut rdma_cm_event) -> c_int;
    rdma_ack_cm_event(*mut rdma_cm_event) -> c_int;
    rdma_event_str(c_uint) -> *const c_char;
}

fn explain(error: libloading::Error) -> Error {
    Error::NoLibrary(error.source().map_or_else(|| error.to_string(), ToString::to_string))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_missing_library_is_named_with_the_package_to_install() {
        let message = explain(Library::load("libibverbs-absent.so.1").unwrap_err()).to_string();
        assert!(message.contains("libibverbs-absent.so.1"), "{message}");
        assert!(message.contains("install rdma-core"), "{message}");
    }
}
