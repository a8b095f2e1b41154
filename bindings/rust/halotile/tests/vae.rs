//! `tests/rust/test_crates.py` holds the example's picture to diffusers'.

mod common;

use std::panic::{catch_unwind, AssertUnwindSafe};
use std::{env, fs, ops::ControlFlow, process};

use common::{assert_fails, late_stream, noise, on_ranks};
use halotile::vae::{Config, Half, Plan, PlanOptions, Spill, Vae, Weight};
use halotile::{Queue, Result, Status, Tensor};

const LATENT: [usize; 4] = [1, 4, 384, 6];
const PICTURE: [usize; 4] = [1, 3, 768, 12];

fn vae() -> Vae {
    let config = Config::object([
        ("_class_name", "AutoencoderKL".into()),
        ("block_out_channels", [8, 16].into()),
        ("down_block_types", ["DownEncoderBlock2D"; 2].into()),
        ("up_block_types", ["UpDecoderBlock2D"; 2].into()),
        ("norm_num_groups", 4.into()),
        ("shift_factor", Config::Null),
    ]);
    Vae::new(&config).unwrap()
}

struct Decoder {
    vae: Vae,
    values: Vec<Vec<f32>>,
    latent: Vec<f32>,
}

impl Decoder {
    fn new() -> Self {
        let vae = vae();
        let values = vae
            .weights()
            .iter()
            .zip(1..)
            .map(|(each, seed)| noise(each.shape.iter().product(), seed));
        Self { values: values.collect(), vae, latent: noise(LATENT.iter().product(), 0) }
    }

    fn weights<'s>(&'s self, queue: &Queue<'s, '_>) -> Vec<Option<Tensor<'s>>> {
        let tensor = |(each, values): (&Weight, _)| {
            (each.half == Half::Decoder).then(|| queue.input(values, &each.shape).unwrap())
        };
        self.vae.weights().iter().zip(&self.values).map(tensor).collect()
    }

    fn watched(
        &self,
        options: PlanOptions,
        progress: impl FnMut(f64) -> ControlFlow<()> + Send,
    ) -> Result<Vec<f32>> {
        let (mut stream, mut y) = (late_stream(), vec![0.0f32; PICTURE.iter().product()]);
        let plan = Plan::new(&self.vae, &LATENT, options, &stream)?;
        assert_eq!(plan.output_shape(), PICTURE);
        stream.scope(|queue| {
            let (weights, x) = (self.weights(queue), queue.input(&self.latent, &LATENT)?);
            plan.pass(queue, &weights, x)
                .progress(progress)
                .forward(queue.output(&mut y, &PICTURE)?)
        })?;
        Ok(y)
    }

    fn decode(&self, options: PlanOptions) -> Result<Vec<f32>> {
        self.watched(options, |_| ControlFlow::Continue(()))
    }
}

#[test]
fn ranks_limits_and_spilling_change_no_bit() -> Result {
    let decoder = Decoder::new();
    let whole = decoder.decode(PlanOptions::default())?;
    assert!(whole.iter().all(|&pixel| pixel != 0.0));
    let shared =
        |group| Decoder::new().decode(PlanOptions { group: Some(&group), ..Default::default() });
    assert_eq!(on_ranks(3, shared), [&whole[..]; 3]);

    let path = env::temp_dir().join(format!("halotile-spill-{}", process::id()));
    let file = fs::File::options().read(true).write(true).create_new(true).open(&path).unwrap();
    fs::remove_file(path).unwrap();
    let mut options = PlanOptions { spill: Spill::ToFile(&file), ..Default::default() };
    while file.metadata().unwrap().len() == 0 {
        let taken = Plan::new(&decoder.vae, &LATENT, options, &late_stream())?.memory_bytes();
        options.memory_bytes = Some(taken * 19 / 20);
        assert_eq!(decoder.decode(options)?, whole);
    }
    options.memory_bytes = Some(0);
    assert_fails(decoder.decode(options), Status::OutOfMemory, "");
    Ok(())
}

#[test]
fn backward_gives_the_slopes_with_or_without_a_tape() -> Result {
    let decoder = Decoder::new();
    let bias = decoder.vae.find_weight("decoder.conv_in.bias")?;
    // Of half the picture's sum of squares, whose gradient is the picture. Along a true gradient,
    // the slope is the gradient's length.
    let assert_is_gradient = |found: &[f32], place: fn(&mut Decoder, usize) -> &mut [f32]| {
        let length = found.iter().map(|each| each * each).sum::<f32>().sqrt();
        let [above, below] = [0.01, -0.01].map(|step| {
            let mut moved = Decoder::new();
            for (value, each) in place(&mut moved, bias).iter_mut().zip(found) {
                *value += step * each / length;
            }
            let y = moved.decode(PlanOptions::default()).unwrap();
            y.iter().map(|&y| f64::from(y).powi(2) / 2.0).sum::<f64>()
        });
        let slope = (above - below) / 0.02;
        assert!((slope / f64::from(length) - 1.0).abs() < 0.01, "{slope} is not {length}");
    };

    let wanted: Vec<_> = (0..decoder.values.len()).map(|index| index == bias).collect();
    let options =
        PlanOptions { input_gradient: true, weight_gradients: Some(&wanted), ..Default::default() };
    let mut stream = late_stream();
    let plan = Plan::new(&decoder.vae, &LATENT, options, &stream)?;
    for keeps in [true, false] {
        let (mut y, mut dx, mut dbias) =
            (vec![0.0f32; PICTURE.iter().product()], decoder.latent.clone(), [0.0f32; 16]);
        stream.scope(|queue| {
            let (weights, x) = (decoder.weights(queue), queue.input(&decoder.latent, &LATENT)?);
            let (y, dx) = (queue.output(&mut y, &PICTURE)?, queue.output(&mut dx, &LATENT)?);
            let tape = Some(plan.pass(queue, &weights, x).forward_with_tape(y)?).filter(|_| keeps);
            let mut gradients = vec![None; weights.len()];
            gradients[bias] = Some(queue.output(&mut dbias, &[16])?);
            let short = plan.pass(queue, &weights, x).backward(None, y, Some(dx), &gradients[1..]);
            assert_fails(short, Status::InvalidArgument, "gradients has");
            assert_fails(
                plan.pass(queue, &[], x).forward(y),
                Status::InvalidArgument,
                "weights has 0",
            );
            plan.pass(queue, &weights, x).backward(tape, y, Some(dx), &gradients)
        })?;
        assert_is_gradient(&dx, |moved, _| &mut moved.latent);
        assert_is_gradient(&dbias, |moved, bias| &mut moved.values[bias]);
    }
    Ok(())
}

#[test]
fn progress_can_stop_a_pass_or_panic() {
    let (decoder, options) = (Decoder::new(), PlanOptions::default());
    assert_fails(decoder.watched(options, |_| ControlFlow::Break(())), Status::Cancelled, "");
    let panic =
        catch_unwind(AssertUnwindSafe(|| decoder.watched(options, |_| panic!("on purpose"))));
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"on purpose"));
}

#[test]
fn wrong_configs_and_names_are_refused() {
    let other = Config::object([("_class_name", "VQModel".into())]);
    assert_fails(Vae::new(&other), Status::Unsupported, "VQModel");
    let deep = (0..20).fold(Config::Null, |inner, _| Config::List(vec![inner]));
    assert_fails(Vae::new(&deep), Status::InvalidArgument, "nested more than 16");
    assert_fails(vae().find_weight("decoder.nose"), Status::InvalidArgument, "decoder.nose");
}
