"""Trains a ControlNet for Flux. All ranks precompute, and the frozen transformer is sharded.

    torchrun --nproc-per-node 8 examples/flux_controlnet.py --model FLUX.1-dev \\
        --data pictures --controls edges --out run --microbatches 8 --recompute

--data holds pictures, each with its caption in a .txt file of the same name. --controls holds a
picture of that name for each. OUT/controlnet is the result, for `from_pretrained`.
"""

import argparse
from pathlib import Path

import common
import torch
from diffusers import FluxControlNetModel
from safetensors import safe_open

import halotile.torch as ht

Sample = tuple[Path, Path, str]
ENCODERS = ("vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2")


def find_samples(data: Path, controls: Path) -> list[Sample]:
    files = (each for each in controls.rglob("[!.]*") if each.suffix.lower() in common.PICTURES)
    by_name = {each.relative_to(controls).with_suffix(""): each for each in files}
    samples = []
    for picture in common.find_pictures(data):
        if (name := picture.relative_to(data).with_suffix("")) not in by_name:
            raise SystemExit(f"{picture} has no control picture; add {controls / name}.png")
        samples.append((picture, by_name[name], common.read_caption(picture)))
    return samples


def write_starting_controlnet(arguments: argparse.Namespace, folder: Path) -> None:
    """It begins as a copy of the transformer's first blocks, behind layers of zeros."""
    source = arguments.model / "transformer"
    config = common.class_of(arguments.model, "transformer").load_config(source)
    config.pop("out_channels", None)
    sizes = {"num_layers": arguments.layers, "num_single_layers": arguments.single_layers}
    torch.manual_seed(arguments.seed)
    controlnet = FluxControlNetModel.from_config(config | sizes)
    own = controlnet.state_dict()
    if not (files := sorted(source.glob("*.safetensors"))):
        raise SystemExit(f"{source} has no .safetensors file")
    for path in files:
        with safe_open(path, "pt") as file:
            for name in own.keys() & file.keys():
                own[name].copy_(file.get_tensor(name))
    controlnet.save_pretrained(folder)


def precompute(arguments: argparse.Namespace, samples: list[Sample]) -> ht.Cache:
    """The encoders are freed on return, before the large models are loaded."""
    folder, dtype, device = arguments.model, common.DTYPES[arguments.precision], ht.init().device
    vae = ht.tile(common.class_of(folder, "vae").from_pretrained(folder / "vae").to(device))
    clip, t5 = (common.frozen(folder, part, dtype, offload=False) for part in ENCODERS[1:3])
    tokenizers = [
        common.class_of(folder, part).from_pretrained(folder / part) for part in ENCODERS[3:]
    ]

    def tokens(which: int, caption: str) -> torch.Tensor:
        options = {"padding": "max_length", "truncation": True, "return_tensors": "pt"}
        return tokenizers[which](caption, **options).input_ids.to(device)

    def encode(sample: Sample) -> dict[str, torch.Tensor]:
        *paths, caption = sample
        pixels = torch.stack([common.read_picture(each, arguments.pixels) for each in paths])
        latents = vae.encode(pixels.to(device)).latent_dist.mode()
        latents = (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor
        # Flux's tokens are patches of 2 x 2 latents.
        target, control = torch.nn.functional.pixel_unshuffle(latents, 2).permute(0, 2, 3, 1)
        return {
            "target": target,
            "control": control,
            "pooled": clip(tokens(0, caption)).pooler_output[0],
            "text": t5(tokens(1, caption))[0][0],
        }

    made_by = [[folder / part for part in ENCODERS], arguments.pixels, dtype]
    return ht.precompute(encode, samples, arguments.out / "cache", made_by=made_by)


def main() -> None:
    parser = common.options(__doc__, lr=1e-5)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--controls", type=Path, required=True)
    parser.add_argument("--layers", type=common.positive, default=4)
    parser.add_argument("--single-layers", type=int, default=10)
    parser.add_argument("--guidance", type=float, default=3.5, help="that a distilled Flux is told")
    arguments = parser.parse_args()
    samples = find_samples(arguments.data, arguments.controls)

    group = ht.init()
    start = arguments.out / f"start-{arguments.layers}-{arguments.single_layers}"
    if group.rank == 0 and not (start.exists() and (arguments.out / "checkpoints").exists()):
        # This takes minutes. The others wait for as long as this rank lives, and say why.
        with group.busy("copying the transformer's blocks into a ControlNet"):
            write_starting_controlnet(arguments, start)
    group.barrier()
    cache = precompute(arguments, samples)

    dtype = common.DTYPES[arguments.precision]
    controlnet = common.trainable(arguments.out, start.name, arguments, FluxControlNetModel)
    transformer = common.frozen(arguments.model, "transformer", dtype, offload=False)
    if arguments.recompute:
        transformer.enable_gradient_checkpointing()

    def loss_of(number: int) -> torch.Tensor:
        examples, generator = common.draw(arguments, len(cache), number)
        rows = [cache[each] for each in examples]
        batch = {key: torch.stack([row[key] for row in rows]).to(group.device) for key in rows[0]}
        count, height, width, _ = batch["target"].shape
        target = batch["target"].flatten(1, 2)
        noise = torch.randn(target.shape, generator=generator).to(group.device)
        level = torch.randn(count, generator=generator).sigmoid().to(group.device)
        places = torch.cartesian_prod(
            torch.zeros(1), torch.arange(height * 1.0), torch.arange(width * 1.0)
        )
        guidance = torch.full_like(level, arguments.guidance)
        inputs = {
            "hidden_states": torch.lerp(target, noise, level.view(-1, 1, 1)).to(dtype),
            "encoder_hidden_states": batch["text"],
            "pooled_projections": batch["pooled"],
            "timestep": level,
            "guidance": guidance if transformer.config.guidance_embeds else None,
            "img_ids": places.to(group.device),
            "txt_ids": torch.zeros(batch["text"].shape[1], 3, device=group.device),
        }
        double, single = controlnet(
            controlnet_cond=batch["control"].flatten(1, 2).to(dtype), return_dict=False, **inputs
        )
        velocity = transformer(
            controlnet_block_samples=double, controlnet_single_block_samples=single, **inputs
        ).sample
        return (velocity.float() - (noise - target)).square().mean()

    common.train(arguments, controlnet, ht.AdamW(controlnet.parameters(), arguments.lr), loss_of)
    if group.rank == 0:
        with group.busy("saving the ControlNet"):
            controlnet.save_pretrained(arguments.out / "controlnet")
    group.close()


if __name__ == "__main__":
    main()
