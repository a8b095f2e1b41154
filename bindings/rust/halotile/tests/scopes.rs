//! When memory comes back, and what wrong calls say. What must not compile is in `src/lib.rs`.

mod common;

use std::panic::{catch_unwind, AssertUnwindSafe};

use common::{assert_fails, late_stream, noise};
use halotile::ops::{Conv2d, Conv2dForward};
use halotile::{Buffer, Result, Status, Stream, StreamOptions};

#[test]
fn a_scope_waits_for_its_work_after_an_error_or_a_panic() {
    let (mut stream, mut y) = (late_stream(), [0.0f32; 2]);
    let outcome = stream.scope(|queue| {
        let y = queue.output(&mut y, &[2])?;
        queue.fill(1.0, y)?;
        queue.add(y, queue.input(&[0.0f32; 3], &[3])?, y)
    });
    assert_fails(outcome, Status::InvalidArgument, "b is [3]");
    assert_eq!(y, [1.0; 2]);

    let outcome = catch_unwind(AssertUnwindSafe(|| {
        stream.scope(|queue| -> Result {
            queue.fill(2.0, queue.output(&mut y, &[2])?)?;
            panic!("on purpose")
        })
    }));
    assert!(outcome.is_err());
    assert_eq!(y, [2.0; 2]);
}

#[test]
fn a_fault_in_queued_work_is_the_scopes_error() {
    let mut y = [0.0f32];
    let outcome = late_stream().scope(|queue| {
        let (table, indices) = (queue.input(&[1.0f32], &[1, 1])?, queue.input(&[7i64], &[1])?);
        queue.embedding_forward(table, indices, queue.output(&mut y, &[1, 1])?).unwrap();
        Ok(())
    });
    assert_fails(outcome, Status::InvalidArgument, "7");
}

#[test]
fn an_outgrown_workspace_lasts_until_its_work_is_done() -> Result {
    let convolve = |stream: &mut Stream, widths: &[usize]| {
        let inputs: Vec<_> =
            widths.iter().map(|&c| (noise(64 * c, 1), noise(9 * c * c, 2))).collect();
        let mut outputs: Vec<_> = widths.iter().map(|&c| vec![0.0f32; 64 * c]).collect();
        stream.scope(|queue| {
            for ((&c, (x, w)), y) in widths.iter().zip(&inputs).zip(&mut outputs) {
                let (x, w) = (queue.input(x, &[1, 8, 8, c])?, queue.input(w, &[c, 3, 3, c])?);
                let y = queue.output(y, &[1, 8, 8, c])?;
                queue.run(Conv2dForward::new(x, w, y).desc(Conv2d::padded(1)))?;
            }
            Ok(())
        })?;
        Ok(outputs)
    };
    let widths = [32, 64, 256];
    for (found, width) in convolve(&mut late_stream(), &widths)?.iter().zip(widths) {
        assert_eq!(found, &convolve(&mut Stream::cpu()?, &[width])?[0]);
    }
    Ok(())
}

#[test]
fn views_stay_inside_their_memory() -> Result {
    let wrong = Status::InvalidArgument;
    let data = [0.0f32; 6];
    late_stream().scope(|queue| {
        assert_fails(queue.input(&data, &[2, 4]), wrong, "has 8 elements, but the data has 6");
        assert_fails(queue.input(&data, &[1, 1, 1, 1, 1, 1, 6]), wrong, "at most 6 dimensions");
        assert_fails(queue.input(&data, &[1 << 63, 2, 3]), wrong, "under 2^63");
        assert_fails(queue.input(&data[..0], &[0, 1 << 40, 1 << 40]), wrong, "under 2^63");
        let x = queue.input(&data, &[2, 3])?;
        assert_fails(x.narrow(1, 2..4), wrong, "2..4 of dimension 1");
        assert_fails(x.narrow(2, 0..0), wrong, "inside shape [2, 3]");
        assert_fails(x.permute(&[1, 1]), wrong, "each of 0..2 once");
        assert_fails(x.reshape(&[7]), wrong, "7 elements");
        assert_fails(x.permute(&[1, 0])?.reshape(&[6]), wrong, "must be dense");
        assert_fails(x.narrow(1, 0..2)?.reshape(&[4]), wrong, "must be dense");
        assert_eq!(x.narrow(0, 1..2)?.reshape(&[3, 1])?.shape(), [3, 1]);
        assert_eq!(x.narrow(1, 3..3)?.shape(), [2, 0]);
        Ok(())
    })
}

#[test]
fn a_new_buffer_is_zero_whatever_its_length() -> Result {
    let stream = &mut late_stream();
    for len in [0, 1, 4097] {
        let (buffer, mut bytes) = (Buffer::<u8>::zeros(stream, len)?, vec![1u8; len]);
        stream.scope(|queue| {
            queue.copy(queue.input(&buffer, &[len])?, queue.output(&mut bytes, &[len])?)
        })?;
        assert_eq!(bytes, vec![0; len]);
    }
    Ok(())
}

#[test]
fn impossible_sizes_are_errors() {
    let stream = &mut late_stream();
    assert_fails(Buffer::<f32>::zeros(stream, usize::MAX), Status::InvalidArgument, "len is");
    assert_fails(Buffer::<f32>::zeros(stream, 1 << 58), Status::OutOfMemory, "");
    for (threads, words) in [(5000, "threads is 5000"), (1 << 32, "must fit an i32")] {
        let options = StreamOptions { threads, ..Default::default() };
        assert_fails(Stream::new(options), Status::InvalidArgument, words);
    }
}

#[test]
fn the_crate_has_the_librarys_version() {
    assert_eq!(halotile::version(), env!("CARGO_PKG_VERSION"));
}
