//! Reads of part of a value.

use anyhow::Result;
use farkv_tests::data;
use kv_client::{Call, Client, Replies, Transport};
use layouts::{Format, Shape};

use crate::{MIB, shaped_node};

over!([shm, tcp, rdma]: a_range_is_that_part_of_the_value_and_format_2_moves_only_its_chunks);

fn a_range_is_that_part_of_the_value_and_format_2_moves_only_its_chunks(
    transport: Transport,
) -> Result<()> {
    for format in [Format::V1, Format::V2] {
        let shape = Shape { format, segment_bytes: MIB as u32 / 2, ..Shape::new(32 * MIB, 1) };
        let (_node, target) = shaped_node(transport, shape)?;
        let (client, mut replies) = (target.client()?, Replies::default());
        ranges_are_slices(&client)?;
        client.batch(&[Call::get_range(b"key", 600_000..600_100)], &mut replies);
        let bytes = replies.cost(0).bytes;
        assert!(format == Format::V1 || (64 << 10..66 << 10).contains(&bytes), "{bytes}");
    }
    Ok(())
}

/// It leaves a value of over 1 MiB under "key".
pub fn ranges_are_slices(client: &Client) -> Result<()> {
    let mut memory = client.register(vec![0; 140_001])?;
    assert_eq!(client.get_range("absent", 0..1)?, None);
    for bytes in [0, 100, 5000, 70_000, 1_100_000] {
        let value = data::value(0, 0, bytes);
        let version = client.put("key", &value)?;
        for start in [0, 1, 65_535, bytes / 2, bytes.saturating_sub(1), bytes, usize::MAX - 140_000]
        {
            let part = |length: usize| &value[start.min(bytes)..(start + length).min(bytes)];
            for length in [0, 2, 140_000] {
                let found = client.get_range("key", start..start + length)?.expect("it is present");
                assert!(
                    found.value == part(length) && found.version == version,
                    "{bytes} {start} {length}"
                );
            }
            memory.fill(0);
            let ((front, back), expected) = (memory[..140_000].split_at_mut(4097), part(140_000));
            let filled = client.get_range_into("key", start, &mut [front, back])?;
            assert_eq!(filled, Some((expected.len(), version)), "{bytes} {start}");
            assert!(memory.starts_with(expected) && memory[140_000] == 0, "{bytes} {start}");
        }
    }
    Ok(())
}
