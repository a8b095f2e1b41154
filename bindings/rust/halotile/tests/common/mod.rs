#![allow(dead_code)] // each suite uses some of it

use std::sync::atomic::{AtomicUsize, Ordering};
use std::{env, process, thread};

use halotile::{Buffer, Device, Element, Group, GroupOptions, Meeting, Result, Status};
use halotile::{Stream, StreamOptions};

pub fn device() -> Device {
    match env::var("HALOTILE_TEST_DEVICE").as_deref() {
        Ok("cuda") => Device::Cuda(0),
        _ => Device::Cpu,
    }
}

/// Its work is held back until the host waits, so memory that goes too soon shows.
pub fn late_stream() -> Stream {
    Stream::new(StreamOptions { threads: 2, shuffle_seed: 7, ..Default::default() }).unwrap()
}

/// From -1 to 1.
pub fn noise(count: usize, seed: u64) -> Vec<f32> {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut next = move || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    (0..count).map(|_| next()).collect()
}

pub fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

#[track_caller]
pub fn assert_close(found: &[f32], wanted: &[f64]) {
    assert_eq!(found.len(), wanted.len());
    for (at, (&found, wanted)) in found.iter().zip(wanted).enumerate() {
        let error = (f64::from(found) - wanted).abs();
        assert!(error < 1e-4 * (1.0 + wanted.abs()), "element {at} is {found}, not {wanted}");
    }
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T>, status: Status, words: &str) {
    let error = outcome.err().expect("it must fail");
    assert!(error.status == status && error.message.contains(words), "{error:?}");
}

/// What each rank returns. Ranks are threads.
pub fn on_ranks<T: Send>(size: usize, body: impl Fn(Group) -> Result<T> + Sync) -> Vec<T> {
    static JOBS: AtomicUsize = AtomicUsize::new(0);
    let name = format!("rust-{}-{}", process::id(), JOBS.fetch_add(1, Ordering::Relaxed));
    let run = |rank| {
        let options = GroupOptions::new(rank, size, Meeting::Named(name.clone()));
        Group::join(&options).and_then(&body).unwrap()
    };
    thread::scope(|threads| {
        let ranks: Vec<_> = (0..size).map(|rank| threads.spawn(move || run(rank))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

pub fn upload<T: Element>(stream: &mut Stream, values: &[T]) -> Result<Buffer<T>> {
    let (mut buffer, shape) = (Buffer::zeros(stream, values.len())?, [values.len()]);
    stream.scope(|queue| {
        queue.copy(queue.input(values, &shape)?, queue.output(&mut buffer, &shape)?)
    })?;
    Ok(buffer)
}
