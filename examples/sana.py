"""Fine-tunes all of Sana's transformer, with its VAE and text encoder offloaded.

    torchrun --nproc-per-node 4 examples/sana.py --model Sana_1600M_1024px_diffusers \\
        --data pictures --out run

--data holds pictures, each with its caption in a .txt file of the same name. It also runs under
`accelerate launch`. OUT/transformer is the result, for `from_pretrained`.
"""

from pathlib import Path

import common
import torch

import halotile.torch as ht

TEXT_TOKENS = 300


def main() -> None:
    parser = common.options(__doc__, lr=1e-5)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--ema-decay", type=float, default=0.999)
    parser.add_argument("--shift", type=float, default=3, help="of the noise levels")
    arguments = parser.parse_args()
    folder, dtype = arguments.model, common.DTYPES[arguments.precision]
    paths = common.find_pictures(arguments.data)

    group = ht.init()
    model = common.trainable(folder, "transformer", arguments)
    vae = common.frozen(folder, "vae", dtype, offload=True)
    text_encoder = common.frozen(folder, "text_encoder", dtype, offload=True)
    tokenizer = common.class_of(folder, "tokenizer").from_pretrained(folder / "tokenizer")
    tokenizer.padding_side = "right"
    optimizer = ht.AdamW(model.parameters(), arguments.lr)
    ema = ht.EMA(model, arguments.ema_decay)

    def loss_of(number: int) -> torch.Tensor:
        examples, generator = common.draw(arguments, len(paths), number)
        pixels = torch.stack(
            [common.read_picture(paths[each], arguments.pixels) for each in examples]
        )
        captions = [common.read_caption(paths[each]) for each in examples]
        tokens = tokenizer(
            [each.lower() for each in captions],  # as Sana's pipeline does
            padding="max_length",
            max_length=TEXT_TOKENS,
            truncation=True,
            return_tensors="pt",
        ).to(group.device)
        with torch.no_grad():
            latents = vae.encode(pixels.to(group.device, dtype)).latent.float()
            latents *= vae.config.scaling_factor
            text = text_encoder(tokens.input_ids, attention_mask=tokens.attention_mask)[0]
        noise = torch.randn(latents.shape, generator=generator).to(group.device)
        level = torch.randn(len(examples), generator=generator).sigmoid().to(group.device)
        level = arguments.shift * level / (1 + (arguments.shift - 1) * level)
        velocity = model(
            torch.lerp(latents, noise, level.view(-1, 1, 1, 1)),
            encoder_hidden_states=text,
            encoder_attention_mask=tokens.attention_mask,
            timestep=1000 * level * model.config.timestep_scale,
        ).sample
        return (velocity.float() - (noise - latents)).square().mean()

    common.train(arguments, model, optimizer, loss_of, ema)
    with ema.applied():
        if group.rank == 0:
            model.save_pretrained(arguments.out / "transformer")
    group.close()


if __name__ == "__main__":
    main()
