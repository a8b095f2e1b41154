//! Each op against a plain loop in f64. A backward pass is held to that loop's slope.

mod common;

use common::{assert_close, device, noise, upload, widened};
use halotile::ops::*;
use halotile::{Bf16, Bool, Buffer, Queue, Result, Stream, StreamOptions, Tensor, TensorMut};

type Shapes<'a> = &'a [&'a [usize]];
type Arrays = Vec<Vec<f32>>;

fn count(shape: &[usize]) -> usize {
    shape.iter().product()
}

/// Seeded inputs, and the outputs that `body` makes of them on the device.
fn run(
    inputs: Shapes,
    outputs: Shapes,
    body: impl for<'s> FnOnce(&Queue<'s, '_>, &[Tensor<'s>], &[TensorMut<'s>]) -> Result,
) -> (Vec<Vec<f64>>, Arrays) {
    let options = StreamOptions { device: device(), shuffle_seed: 1, ..Default::default() };
    let stream = &mut Stream::new(options).unwrap();
    let given: Arrays =
        inputs.iter().zip(1..).map(|(shape, seed)| noise(count(shape), seed)).collect();
    let mut made: Arrays = outputs.iter().map(|shape| vec![f32::NAN; count(shape)]).collect();
    let sources: Vec<_> = given.iter().map(|values| upload(stream, values).unwrap()).collect();
    let mut targets: Vec<_> = made.iter().map(|values| upload(stream, values).unwrap()).collect();
    let outcome = stream.scope(|queue| {
        let ins = sources.iter().zip(inputs).map(|(data, shape)| queue.input(data, shape));
        let outs = targets.iter_mut().zip(outputs).map(|(data, shape)| queue.output(data, shape));
        let outs = outs.collect::<Result<Vec<_>>>()?;
        body(queue, &ins.collect::<Result<Vec<_>>>()?, &outs)?;
        for (tensor, values) in outs.into_iter().zip(&mut made) {
            queue.copy(tensor, queue.output(values, &tensor.shape())?)?;
        }
        Ok(())
    });
    outcome.unwrap();
    (given.iter().map(|values| widened(values)).collect(), made)
}

/// For a `formula` of all inputs but the last, which is dy; and outputs y, then their gradients.
#[track_caller]
fn assert_both_passes(
    (given, made): (Vec<Vec<f64>>, Arrays),
    formula: impl Fn(&[Vec<f64>]) -> Vec<f64>,
) {
    let (dy, inputs) = given.split_last().unwrap();
    assert_close(&made[0], &formula(inputs));
    for (which, input) in inputs.iter().enumerate() {
        let loss = |at: usize, step: f64| {
            let mut moved = inputs.to_vec();
            moved[which][at] += step;
            formula(&moved).iter().zip(dy).map(|(y, dy)| y * dy).sum::<f64>()
        };
        let slopes = table(input.len(), |at| (loss(at, 1e-6) - loss(at, -1e-6)) / 2e-6);
        assert_close(&made[1 + which], &slopes);
    }
}

fn table(count: usize, entry: impl Fn(usize) -> f64) -> Vec<f64> {
    (0..count).map(entry).collect()
}

fn sum(count: usize, term: impl Fn(usize) -> f64) -> f64 {
    (0..count).map(term).sum()
}

fn silu(x: f64) -> f64 {
    x / (1.0 + (-x).exp())
}

#[test]
fn a_linear_layer() {
    let (x, w, b, y): (&[_], &[_], &[_], &[_]) = (&[3, 5], &[4, 5], &[4], &[3, 4]);
    let results = run(&[x, w, b, y], &[y, x, w, b], |queue, i, o| {
        queue.run(Gemm::new(i[0], i[1].permute(&[1, 0])?, o[0]).bias(i[2]))?;
        queue.run(Gemm::new(i[3], i[1], o[1]))?;
        queue.run(Gemm::new(i[3].permute(&[1, 0])?, i[0], o[2]))?;
        queue.run(ChannelSums::new(i[3].reshape(&[1, 1, 3, 4])?).total(o[3]))
    });
    assert_both_passes(results, |i| {
        table(12, |at| i[2][at % 4] + sum(5, |k| i[0][at / 4 * 5 + k] * i[1][at % 4 * 5 + k]))
    });
}

#[test]
fn a_strided_convolution_with_padding_on_one_side() {
    let (x, w, b, y): (&[_], &[_], &[_], &[_]) =
        (&[1, 4, 5, 2], &[3, 3, 3, 2], &[3], &[1, 2, 3, 3]);
    let desc = Conv2d { stride_h: 2, pad_top: 1, ..Default::default() };
    let results = run(&[x, w, b, y], &[y, x, w, b], |queue, i, o| {
        queue.run(Conv2dForward::new(i[0], i[1], o[0]).desc(desc).bias(i[2]))?;
        queue.run(
            Conv2dBackward::new(i[0], i[1], i[3]).desc(desc).dx(o[1]).dweight(o[2]).dbias(o[3]),
        )
    });
    assert_both_passes(results, |i| {
        table(18, |at| {
            let (p, q, k) = (at / 9, at / 3 % 3, at % 3);
            let term = |tap: usize| match (2 * p + tap / 6).checked_sub(1) {
                Some(row) => i[0][(row * 5 + q) * 2 + tap % 6] * i[1][k * 18 + tap],
                None => 0.0,
            };
            i[2][k] + sum(18, term)
        })
    });
}

#[test]
fn a_causal_convolution_in_time() {
    let (x, w, y): (&[_], &[_], &[_]) = (&[1, 3, 2, 1, 2], &[1, 2, 1, 1, 2], &[1, 3, 1, 1, 1]);
    let frame = Conv2d { stride_h: 2, ..Default::default() };
    let desc = Conv3d { pad_front: 1, frame, ..Default::default() };
    let results = run(&[x, w, y], &[y, x, w], |queue, i, o| {
        queue.run(Conv3dForward::new(i[0], i[1], o[0]).desc(desc))?;
        queue.run(Conv3dBackward::new(i[0], i[1], i[2]).desc(desc).dx(o[1]).dweight(o[2]))
    });
    assert_both_passes(results, |i| {
        let frame = |t: usize, tap: usize| sum(2, |c| i[0][4 * t + c] * i[1][2 * tap + c]);
        table(3, |t| frame(t, 1) + t.checked_sub(1).map_or(0.0, |t| frame(t, 0)))
    });
}

#[test]
fn bands_of_a_norm_and_a_convolution_equal_the_whole() {
    let (x, w): (&[_], &[_]) = (&[1, 13, 5, 16], &[16, 3, 3, 16]);
    let (rows, stats): (&[_], &[_]) = (&[1, 13, 4, 2], &[1, 4, 2]);
    let norm = GroupNorm { groups: 4, activation: Activation::Silu, ..Default::default() };
    let (_, made) = run(&[x, w], &[x, x, x, x, stats, stats, rows], |queue, i, o| {
        queue.run(GroupNormForward::new(norm, i[0], o[0], o[4]))?;
        queue.run(Conv2dForward::new(o[0], i[1], o[1]).desc(Conv2d::padded(1)))?;
        for band in [0..6, 6..13] {
            queue.group_norm_row_stats(
                norm,
                i[0].narrow(1, band.clone())?,
                o[6].narrow(1, band)?,
            )?;
        }
        queue.group_norm_merge_stats(norm, o[6], 5 * 16 / 4, o[5])?;
        for band in [0..6, 6..13] {
            let mut desc =
                Conv2d { whole_height: 13, y_first_row: band.start as i64, ..Conv2d::padded(1) };
            let needed = queue.conv2d_input_rows(desc, i[1], band.len())?;
            assert!(needed.len() < 13);
            desc.x_first_row = needed.start as i64;
            let normed = o[2].narrow(1, needed.clone())?;
            queue.run(GroupNormApply::new(norm, i[0].narrow(1, needed)?, normed, o[5]))?;
            queue.run(Conv2dForward::new(normed, i[1], o[3].narrow(1, band)?).desc(desc))?;
        }
        Ok(())
    });
    assert_eq!(made[3], made[1]);
}

#[test]
fn bands_of_a_norms_gradient_equal_the_whole() {
    let (x, stats, sums): (&[_], &[_], &[_]) = (&[1, 5, 3, 4], &[1, 2, 2], &[1, 4, 2]);
    let norm = GroupNorm { groups: 2, ..Default::default() };
    let (_, made) = run(&[x, x], &[x, x, x, stats, sums, sums], |queue, i, o| {
        queue.run(GroupNormForward::new(norm, i[0], o[0], o[3]))?;
        queue.run(GroupNormBackward::new(norm, i[0], o[3], i[1]).dx(o[1]))?;
        let backward = |band: std::ops::Range<usize>| -> Result<_> {
            let (x, dy) = (i[0].narrow(1, band.clone())?, i[1].narrow(1, band)?);
            Ok(GroupNormBackward::new(norm, x, o[3], dy))
        };
        queue.run(backward(0..2)?.sums(o[4]))?;
        queue.run(backward(2..5)?.sums(o[5]))?;
        queue.add(o[4], o[5], o[4])?;
        for band in [0..2, 2..5] {
            let dx = o[2].narrow(1, band.clone())?;
            queue.run(backward(band)?.whole_sums(o[4]).whole_height(5).dx(dx))?;
        }
        Ok(())
    });
    assert_close(&made[2], &widened(&made[1]));
}

/// Three queries and keys of four dimensions, with values weighted by `weight(q, k, query, key)`.
fn weighted_values(
    i: &[Vec<f64>],
    weight: impl Fn(&[f64], &[f64], usize, usize) -> f64,
) -> Vec<f64> {
    let weight =
        |row: usize, key: usize| weight(&i[0][4 * row..][..4], &i[1][4 * key..][..4], row, key);
    table(12, |at| {
        sum(3, |key| weight(at / 4, key) * i[2][4 * key + at % 4])
            / (1e-15 + sum(3, |key| weight(at / 4, key)))
    })
}

#[test]
fn causal_attention() {
    let x: &[_] = &[1, 1, 3, 4];
    let desc = Attention { causal: true, ..Default::default() };
    let results = run(&[x; 4], &[x, x, x, x, &[1, 1, 3]], |queue, i, o| {
        queue.run(AttentionForward::new(i[0], i[1], i[2], o[0]).desc(desc).lse(o[4]))?;
        queue.run(
            AttentionBackward::new(i[0], i[1], i[2], o[0], o[4], i[3], o[1], o[2], o[3]).desc(desc),
        )
    });
    assert_both_passes(results, |i| {
        weighted_values(i, |q, k, row, key| {
            f64::from(u8::from(key <= row)) * (sum(4, |d| q[d] * k[d]) / 2.0).exp()
        })
    });
}

#[test]
fn linear_attention() {
    let x: &[_] = &[1, 1, 3, 4];
    let results = run(&[x; 4], &[x, x, x, x, &[1, 1, 4, 5]], |queue, i, o| {
        queue.run(LinearAttentionForward::new(i[0], i[1], i[2], o[0], o[4]))?;
        queue.run(LinearAttentionBackward::new(i[0], i[1], i[2], o[4], i[3], o[1], o[2], o[3]))
    });
    assert_both_passes(results, |i| {
        weighted_values(i, |q, k, _, _| sum(4, |d| q[d].max(0.0) * k[d].max(0.0)))
    });
}

#[test]
fn group_norm_with_silu() {
    let (x, c): (&[_], &[_]) = (&[1, 3, 1, 4], &[4]);
    let desc = GroupNorm { groups: 2, eps: 0.1, activation: Activation::Silu };
    let results = run(&[x, c, c, x], &[x, x, c, c, &[1, 2, 2]], |queue, i, o| {
        queue.run(GroupNormForward::new(desc, i[0], o[0], o[4]).weight(i[1]).bias(i[2]))?;
        let backward = GroupNormBackward::new(desc, i[0], o[4], i[3]).weight(i[1]).bias(i[2]);
        queue.run(backward.dx(o[1]).dweight(o[2]).dbias(o[3]))
    });
    assert_both_passes(results, |i| {
        table(12, |at| {
            let member = |n: usize| i[0][n / 2 * 4 + at % 4 / 2 * 2 + n % 2];
            let mean = sum(6, member) / 6.0;
            let deviation = (sum(6, |n| (member(n) - mean).powi(2)) / 6.0 + 0.1).sqrt();
            silu((i[0][at] - mean) / deviation * i[1][at % 4] + i[2][at % 4])
        })
    });
}

#[test]
fn rms_norm_with_adaln() {
    let (x, c): (&[_], &[_]) = (&[1, 3, 4], &[1, 4]);
    let desc = LayerNorm { rms: true, eps: 0.1 };
    let results = run(&[x, c, c, x], &[x, x, c, c, &[1, 3, 2]], |queue, i, o| {
        queue.run(
            LayerNormForward::new(i[0], o[0]).desc(desc).scale(i[1]).shift(i[2]).stats(o[4]),
        )?;
        let backward = LayerNormBackward::new(i[0], o[4], i[3]).desc(desc).scale(i[1]);
        queue.run(backward.dx(o[1]).dscale(o[2]).dshift(o[3]))
    });
    assert_both_passes(results, |i| {
        table(12, |at| {
            let size = (sum(4, |c| i[0][at / 4 * 4 + c].powi(2)) / 4.0 + 0.1).sqrt();
            i[0][at] / size * (1.0 + i[1][at % 4]) + i[2][at % 4]
        })
    });
}

#[test]
fn swiglu_on_the_halves_of_one_tensor() {
    let (x, y): (&[_], &[_]) = (&[2, 6], &[2, 3]);
    let results = run(&[x, y], &[y, x], |queue, i, o| {
        let (value, gate) = (i[0].narrow(1, 0..3)?, i[0].narrow(1, 3..6)?);
        queue.run(GluForward::new(Activation::Silu, value, gate, o[0]))?;
        let (dx, dgate) = (o[1].narrow(1, 0..3)?, o[1].narrow(1, 3..6)?);
        queue.run(GluBackward::new(Activation::Silu, value, gate, i[1], dx, dgate))
    });
    assert_both_passes(results, |i| {
        table(6, |at| i[0][at / 3 * 3 + at] * silu(i[0][at / 3 * 3 + at + 3]))
    });
}

#[test]
fn silu_then_upsampling() {
    let (x, y): (&[_], &[_]) = (&[1, 1, 2, 1], &[1, 2, 4, 1]);
    let results = run(&[x, y], &[y, x], |queue, i, o| {
        queue.silu_forward(i[0], o[1])?;
        queue.upsample2x_forward(o[1], o[0])?;
        queue.upsample2x_backward(i[1], o[1])?;
        queue.silu_backward(i[0], o[1], o[1])
    });
    assert_both_passes(results, |i| table(8, |at| silu(i[0][at % 4 / 2])));
}

#[test]
fn mixing_clamping_and_the_loss() {
    let (x, row): (&[_], &[_]) = (&[2, 3], &[2, 1]);
    let (i, o) = run(&[row, x, row, x], &[x, &[2], x], |queue, i, o| {
        queue.mix(i[0], i[1], i[2], i[3], o[0])?;
        queue.clamp(o[0], -0.25, 0.5, o[0])?;
        queue.mse_loss(o[0], i[1], o[1], o[2])
    });
    let y = table(6, |at| (i[0][at / 3] * i[1][at] + i[2][at / 3] * i[3][at]).clamp(-0.25, 0.5));
    assert_close(&o[0], &y);
    assert_close(&o[1], &table(2, |n| sum(3, |e| (y[3 * n + e] - i[1][3 * n + e]).powi(2)) / 3.0));
    assert_close(&o[2], &table(6, |at| 2.0 * (y[at] - i[1][at]) / 3.0));
}

#[test]
fn timestep_embeddings() {
    let desc = TimestepEmbedding { cosines_first: true, max_period: 4.0, ..Default::default() };
    let (i, o) = run(&[&[1]], &[&[1, 4]], |queue, i, o| queue.timestep_embedding(desc, i[0], o[0]));
    let t = i[0][0];
    assert_close(&o[0], &[t.cos(), (t / 2.0).cos(), t.sin(), (t / 2.0).sin()]);
}

#[test]
fn integers_bools_and_halves() -> Result {
    let (rows, mask) = ([1.0f32, 2.0, 3.0], [Bool(0), Bool(9), Bool(0)]);
    let (mut picked, mut counted, mut seen) = ([Bf16(0); 2], [0.0f32; 3], [0.0f32; 3]);
    let (mut drawn, indices) = ([0.0f32; 8], [2i64, 2]);
    Stream::cpu()?.scope(|queue| {
        let (rows, indices) = (queue.input(&rows, &[3, 1])?, queue.input(&indices, &[2])?);
        let picked = queue.output(&mut picked, &[2, 1])?;
        queue.embedding_forward(rows, indices, picked)?;
        queue.embedding_backward(indices, picked, queue.output(&mut counted, &[3, 1])?)?;
        let (x, out) = (rows.reshape(&[1, 1, 3, 1])?, queue.output(&mut seen, &[1, 1, 3, 1])?);
        queue.run(AttentionForward::new(x, x, x, out).mask(queue.input(&mask, &[3])?))?;
        let desc =
            Random { distribution: Distribution::Uniform, offset: 5.0, ..Default::default() };
        queue.random(desc, indices, queue.output(&mut drawn, &[2, 4])?)
    })?;
    assert_eq!((picked, counted, seen), ([Bf16(0x4040); 2], [0.0, 0.0, 6.0], [2.0; 3]));
    assert!(drawn[..4] == drawn[4..] && drawn[0] != drawn[1]);
    assert!(drawn.iter().all(|value| (5.0..6.0).contains(value)));
    Ok(())
}

#[test]
fn the_first_step_of_adamw_moves_by_the_rate() -> Result {
    let stream = &mut Stream::cpu()?;
    let (mut parameter, mut average, mut moments) =
        ([1.0f32, 2.0], [0.0f32; 2], Buffer::<f32>::zeros(stream, 4)?);
    stream.scope(|queue| {
        let moments = queue.output(&mut moments, &[4])?;
        let tensors = AdamWTensors {
            parameter: queue.output(&mut parameter, &[2])?,
            gradient: queue.input(&[3.0f32, -4.0], &[2])?,
            first_moment: moments.narrow(0, 0..2)?,
            second_moment: moments.narrow(0, 2..4)?,
            average: Some(queue.output(&mut average, &[2])?),
            copy: None,
        };
        let mut settings = AdamW::new(queue.input(&[0.1f32], &[])?, queue.input(&[1i64], &[])?);
        (settings.weight_decay, settings.average_decay) =
            (0.5, Some(queue.input(&[0.75f32], &[])?));
        queue.adamw_step(&settings, &[tensors])
    })?;
    assert_close(&parameter, &[0.85, 2.0]);
    assert_close(&average, &[0.2125, 0.5]);
    Ok(())
}
