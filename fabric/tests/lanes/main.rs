//! Lanes between a real host and its clients: what every transport promises, then what one does.

mod conformance;
mod direct;
#[cfg(all(feature = "rdma", target_os = "linux"))]
mod guests;
mod harness;
#[cfg(all(feature = "rdma", target_os = "linux"))]
mod rdma;
#[cfg(target_os = "linux")]
mod shm;
mod tcp;

/// Runs the conformance suite over a transport, as a module of that name.
macro_rules! conform {
    ($module:ident, $transport:ident) => {
        conform!(
            $module, $transport:
            verbs_act_on_the_region_in_order,
            every_size_and_alignment_is_copied_exactly,
            a_mark_changes_one_byte_and_adjacent_appends_are_one_verb,
            the_largest_batches_are_carried_out,
            a_verb_out_of_range_is_refused_and_changes_nothing,
            racing_swaps_lose_no_update,
            a_read_never_tears_a_word,
            a_swap_never_shows_before_the_write_that_it_follows,
            a_wrong_or_void_ticket_opens_no_lane,
            a_reader_changes_nothing_whatever_it_claims,
            a_client_has_a_bounded_number_of_lanes,
            a_fenced_client_changes_and_reads_nothing_and_others_go_on,
            a_fence_amid_writes_lets_none_through_after_it,
            a_suspended_client_is_refused_until_it_is_resumed,
            a_suspension_amid_swaps_stops_them_and_leaves_none_in_doubt,
            a_killed_client_pins_nothing,
            dropping_the_host_ends_its_lanes,
            a_host_counts_its_cpu_time_and_uses_none_while_idle
        );
    };
    ($module:ident, $transport:ident: $($test:ident),+) => {
        mod $module {
            $(
                #[test]
                fn $test() {
                    crate::conformance::$test(fabric::Transport::$transport);
                }
            )+
        }
    };
}

#[cfg(all(feature = "rdma", target_os = "linux"))]
conform!(over_rdma, Rdma);
#[cfg(target_os = "linux")]
conform!(over_shm, Shm);
conform!(over_tcp, Tcp);
