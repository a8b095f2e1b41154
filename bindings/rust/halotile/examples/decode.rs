//! Decodes one latent over 2 ranks, which are threads here, and checks that one rank gives the same
//! bits. The VAE is small and its weights are made up, so the picture is a pattern.
//!
//!     cargo run --example decode picture.ppm

use std::{env, error::Error, fs, process, thread};

use halotile::vae::{Config, Plan, PlanOptions, Vae};
use halotile::{Group, GroupOptions, Meeting, Result, Stream, StreamOptions};

const LATENT: [usize; 4] = [1, 4, 32, 48];

/// Stands in for the tensor of that name in a file.
fn made_up(name: &str, shape: &[usize]) -> Vec<f32> {
    let phase = name.bytes().map(f64::from).sum::<f64>();
    let wave = |at: usize| (phase + 0.001 * (at * at) as f64).sin() as f32 / 3.0;
    (0..shape.iter().product()).map(wave).collect()
}

/// The whole picture, as `[H,W,3]`.
fn decode(rank: usize, size: usize) -> Result<Vec<f32>> {
    let meeting = Meeting::Named(format!("decode-{}-{size}", process::id()));
    let group = Group::join(&GroupOptions::new(rank, size, meeting))?;
    let mut stream = Stream::new(StreamOptions { threads: 1, ..Default::default() })?;
    let vae = Vae::new(&Config::object([
        ("_class_name", "AutoencoderKL".into()),
        ("block_out_channels", [32, 64].into()),
        ("down_block_types", ["DownEncoderBlock2D"; 2].into()),
        ("up_block_types", ["UpDecoderBlock2D"; 2].into()),
    ]))?;
    let options =
        PlanOptions { group: Some(&group), memory_bytes: Some(64 << 20), ..Default::default() };
    let plan = Plan::new(&vae, &LATENT, options, &stream)?;

    let values: Vec<_> =
        vae.weights().iter().map(|each| made_up(&each.name, &each.shape)).collect();
    let (latent, shape) = (made_up("latent", &LATENT), plan.output_shape());
    let mut picture = vec![0.0; shape.iter().product()];
    stream.scope(|queue| {
        let mut weights = Vec::new();
        for (weight, values) in vae.weights().iter().zip(&values) {
            weights.push(Some(queue.input(values, &weight.shape)?));
        }
        let y = queue.output(&mut picture, &[1, shape[2], shape[3], 3])?.permute(&[0, 3, 1, 2])?;
        plan.pass(queue, &weights, queue.input(&latent, &LATENT)?).forward(y)
    })?;
    Ok(picture)
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let path = env::args_os().nth(1).ok_or("give the name of the picture, such as picture.ppm")?;
    let other = thread::spawn(|| decode(1, 2));
    let picture = decode(0, 2)?;
    if picture != other.join().expect("rank 1 panicked")? || picture != decode(0, 1)? {
        return Err("the pictures differ".into());
    }
    let mut file = format!("P6 {} {} 255\n", 2 * LATENT[3], 2 * LATENT[2]).into_bytes();
    file.extend(picture.iter().map(|value| (127.5 * (value + 1.0)).round() as u8));
    fs::write(path, file)?;
    println!("Two ranks gave one rank's bits.");
    Ok(())
}
