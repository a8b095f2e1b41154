mod common;

use std::time::Duration;

use common::{assert_close, assert_fails, late_stream, noise, on_ranks, widened};
use halotile::ops::*;
use halotile::shards::{Array, Parameter, Shards, Strategy};
use halotile::{Group, GroupOptions, Meeting, Message, Reduction, Result, Status};

#[test]
fn collectives_with_uneven_parts() {
    let counts = [2, 0, 1];
    on_ranks(3, |group| {
        let rank = group.rank() as i32;
        let (part, own) =
            (vec![rank + 1; counts[group.rank()]], [10 * rank, 10 * rank + 1, 10 * rank + 2]);
        let (mut whole, mut reduced, mut dealt) = ([0; 3], part.clone(), [0; 3]);
        let (mut largest, mut told, mut passed) = (own, own, [0; 3]);
        late_stream().scope(|queue| {
            let (shape, own) = ([part.len()], queue.input(&own, &[3])?);
            queue.all_gather(
                &group,
                queue.input(&part, &shape)?,
                queue.output(&mut whole, &[3])?,
                Some(&counts),
            )?;
            queue.reduce_scatter(
                &group,
                own,
                queue.output(&mut reduced, &shape)?,
                Some(&counts),
                Reduction::Sum,
            )?;
            queue.all_to_all(&group, own, None, queue.output(&mut dealt, &[3])?, None)?;
            queue.all_reduce(&group, queue.output(&mut largest, &[3])?, Reduction::Max)?;
            queue.broadcast(&group, queue.output(&mut told, &[3])?, 1)?;
            let (to, from) = ((group.rank() + 1) % 3, (group.rank() + 2) % 3);
            let tensor = queue.output(&mut passed, &[3])?;
            queue.send_receive(
                &group,
                &[Message::Send { tensor: own, to }, Message::Receive { tensor, from }],
            )?;
            queue.barrier(&group)
        })?;
        assert_eq!((whole, largest, told), ([1, 1, 3], [20, 21, 22], [10, 11, 12]));
        assert_eq!(reduced, [&[30, 33][..], &[], &[36]][group.rank()]);
        assert_eq!((dealt, passed[0]), ([rank, 10 + rank, 20 + rank], (rank + 2) % 3 * 10));
        Ok(())
    });
}

#[test]
fn a_subset_may_go_before_its_work_runs() {
    let sums = on_ranks(3, |group| {
        let mut value = [group.rank() as i64 + 1];
        late_stream().scope(|queue| {
            if group.rank() != 1 {
                let ends = group.subset(&[2, 0])?;
                assert_eq!((ends.rank(), ends.size()), (1 - group.rank() / 2, 2));
                queue.all_reduce(&ends, queue.output(&mut value, &[1])?, Reduction::Sum)?;
            }
            queue.barrier(&group)
        })?;
        Ok(value[0])
    });
    assert_eq!(sums, [4, 2, 4]);
}

#[test]
fn a_rank_that_gives_up_or_never_comes_is_named() {
    on_ranks(2, |group| {
        if group.rank() == 1 {
            return group.abort("the disk is full");
        }
        let outcome = late_stream().scope(|queue| queue.barrier(&group));
        assert_fails(outcome, Status::RankFailed, "the disk is full");
        assert_fails(group.check(), Status::RankFailed, "rank 1");
        Ok(())
    });
    let mut options =
        GroupOptions::new(0, 2, Meeting::Named(format!("alone-{}", std::process::id())));
    options.join_timeout = Some(Duration::from_millis(200));
    assert_fails(Group::join(&options), Status::Timeout, "rank 1");
}

#[test]
fn short_counts_and_zero_bytes_in_text_are_refused() -> Result {
    let group = Group::join(&GroupOptions::from_launcher()?.0)?;
    assert_fails(group.mark("a\0b"), Status::InvalidArgument, "place is");
    let mut y = [0.0f32];
    let outcome = late_stream().scope(|queue| {
        let y = queue.output(&mut y, &[1])?;
        queue.all_gather(&group, y, y, Some(&[]))
    });
    assert_fails(outcome, Status::InvalidArgument, "counts is [], but must have an entry");
    Ok(())
}

#[test]
fn halos_and_their_gradients() {
    let results = on_ranks(2, |group| {
        let (mut part, mut padded) = ([1.0 + group.rank() as f32], [0.0f32; 3]);
        late_stream().scope(|queue| {
            let (part, padded) = (queue.output(&mut part, &[1])?, queue.output(&mut padded, &[3])?);
            queue.run_sharded(
                HaloForward::new(0, 1, 1, part, padded).zero_pads(true),
                &group,
                &[1, 1],
            )?;
            queue.run_sharded(
                HaloBackward::new(0, 1, 1, padded, part).zero_pads(true),
                &group,
                &[1, 1],
            )
        })?;
        Ok((padded, part))
    });
    assert_eq!(results, [([0.0, 1.0, 2.0], [2.0]), ([1.0, 2.0, 0.0], [4.0])]);
}

#[test]
fn a_block_that_is_cut_by_rows_has_the_wholes_bits() {
    let (x, w) = (noise(9 * 40, 1), noise(9 * 64, 2));
    let block = |counts: &[usize]| {
        let parts = on_ranks(counts.len(), |group| {
            let (first, rows) =
                (counts[..group.rank()].iter().sum::<usize>(), counts[group.rank()]);
            let (mut y, mut stats) = (vec![0.0f32; rows * 40], [0.0f32; 4]);
            late_stream().scope(|queue| {
                let x = queue.input(&x, &[1, 9, 5, 8])?.narrow(1, first..first + rows)?;
                let (w, y) = (queue.input(&w, &[8, 3, 3, 8])?, queue.output(&mut y, &x.shape())?);
                queue.run_sharded(
                    Conv2dForward::new(x, w, y).desc(Conv2d::padded(1)),
                    &group,
                    counts,
                )?;
                let desc = GroupNorm { groups: 2, ..Default::default() };
                let stats = queue.output(&mut stats, &[1, 2, 2])?;
                queue.run_sharded(GroupNormForward::new(desc, y, y, stats), &group, counts)
            })?;
            Ok(y)
        });
        parts.concat()
    };
    let whole = block(&[9]);
    assert_close(&[whole.iter().map(|y| y * y).sum::<f32>() / 360.0], &[1.0]);
    assert_eq!(block(&[4, 0, 5]), whole);
}

/// Two steps that pull 7 weights towards the targets of six microbatches, on so many ranks.
fn train(ranks: usize, strategy: Strategy, targets: &[f32]) -> Vec<f32> {
    let mut results = on_ranks(ranks, |group| {
        let (mut stream, mut weights, mut scratch) = (late_stream(), vec![0.0f32; 7], [0.0f32; 2]);
        let parameters = [Parameter { elements: 7, ..Default::default() }];
        let mut shards = Shards::new(&parameters, 2, strategy, &group, &stream)?;
        let steps = [1i64, 2];
        stream.scope(|queue| {
            let (shards, scratch) = (shards.on(queue)?, queue.output(&mut scratch, &[2])?);
            let (loss, norm) = (scratch.narrow(0, 0..1)?, scratch.narrow(0, 1..2)?);
            let local = |array| shards.local(0, array);
            queue.fill(0.5, local(Array::Value)?)?;
            for step in steps.chunks(1) {
                shards.zero_gradients()?;
                for target in targets.chunks(7).skip(group.rank()).step_by(ranks) {
                    shards.acquire(0)?;
                    shards.begin_gradients(0)?;
                    let (w, dw) =
                        (shards.whole_value(0)?.reshape(&[1, 7])?, shards.whole_gradient(0)?);
                    queue.mse_loss(w, queue.input(target, &[1, 7])?, loss, dw.reshape(&[1, 7])?)?;
                    shards.reduce_gradients(0, ranks)?;
                    shards.release(0)?;
                }
                shards.finish_gradients()?;
                shards.gradient_norm(None, norm)?;
                shards.expire()?;
                let mut settings =
                    AdamW::new(queue.input(&[0.1f32], &[])?, queue.input(step, &[])?);
                (settings.gradient_norm, settings.max_norm) = (Some(*norm), Some(0.5));
                let tensors = AdamWTensors {
                    parameter: local(Array::Value)?,
                    gradient: *local(Array::Gradient)?,
                    first_moment: local(Array::State(0))?,
                    second_moment: local(Array::State(1))?,
                    average: None,
                    copy: None,
                };
                queue.adamw_step(&settings, &[tensors])?;
            }
            assert_fails(shards.whole_value(0), Status::InvalidArgument, "acquire");
            assert_fails(shards.whole_value(1), Status::InvalidArgument, "parameter is 1");
            assert_fails(local(Array::State(2)), Status::InvalidArgument, "array");
            shards.acquire(0)?;
            queue.copy(shards.whole_value(0)?, queue.output(&mut weights, &[7])?)?;
            shards.release(0)
        })?;
        Ok(weights)
    });
    assert!(results.windows(2).all(|pair| pair[0] == pair[1]));
    results.remove(0)
}

#[test]
fn sharded_steps_are_adamw_with_the_same_bits_on_any_ranks() {
    let targets = noise(42, 3);
    let (wide, mut w, mut m, mut v) = (widened(&targets), [0.5f64; 7], [0.0; 7], [0.0; 7]);
    for step in 1..=2 {
        let pull = |at: usize| wide.chunks(7).map(|target| 2.0 * (w[at] - target[at]) / 7.0).sum();
        let gradient: Vec<f64> = (0..7).map(pull).collect();
        let norm = gradient.iter().map(|g| g * g).sum::<f64>().sqrt();
        for (at, g) in gradient.iter().map(|g| g * (0.5 / norm).min(1.0)).enumerate() {
            (m[at], v[at]) = (0.9 * m[at] + 0.1 * g, 0.999 * v[at] + 0.001 * g * g);
            w[at] -= 0.1 * m[at]
                / (1.0 - 0.9f64.powi(step))
                / (v[at] / (1.0 - 0.999f64.powi(step))).sqrt();
        }
    }
    let alone = train(1, Strategy::All, &targets);
    assert_close(&alone, &w);
    for (ranks, strategy) in [(2, Strategy::All), (3, Strategy::Gradients), (2, Strategy::Nothing)]
    {
        assert_eq!(train(ranks, strategy, &targets), alone);
    }
}
