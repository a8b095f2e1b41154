"""Distils SDXL into a one-step generator by distribution matching, in the way of DMD2 (Yin et al.,
2024): a frozen half-precision teacher, and a critic that learns several steps for each of the
generator's. It needs only prompts, so it has no GAN term.

    torchrun --nproc-per-node 8 examples/dmd2.py --model stable-diffusion-xl-base-1.0 \\
        --prompts prompts.txt --out run --microbatches 8 --recompute

It also runs under `accelerate launch`. OUT/unet is the generator: give it noise at timestep 399,
and take its prediction of the clean latent.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import common
import diffusers
import torch
from torch import Tensor

import halotile.torch as ht

GENERATOR_TIMESTEP = 399


@dataclass
class Microbatch:
    conditions: dict[str, Any]
    start: Tensor  # the generator's noise
    noise: Tensor
    timesteps: Tensor


class Distillation:
    def __init__(self, arguments: argparse.Namespace, prompts: list[str]) -> None:
        folder, half = arguments.model, common.DTYPES[arguments.precision]
        self.arguments, self.prompts, self.device = arguments, prompts, ht.init().device
        self.generator = common.trainable(folder, "unet", arguments)
        self.critic = common.trainable(folder, "unet", arguments)
        self.teacher = common.frozen(folder, "unet", half, offload=False)
        self.text_models = [
            (
                common.class_of(folder, f"tokenizer{n}").from_pretrained(folder / f"tokenizer{n}"),
                common.frozen(folder, f"text_encoder{n}", half, offload=True),
            )
            for n in ("", "_2")
        ]
        schedule = diffusers.DDPMScheduler.from_pretrained(folder / "scheduler")
        self.signal_shares = schedule.alphas_cumprod.to(self.device)

    def microbatch(self, number: int) -> Microbatch:
        examples, generator = common.draw(self.arguments, len(self.prompts), number)
        prompts, pixels = [self.prompts[each] for each in examples], self.arguments.pixels
        encoded = []
        for tokenizer, encoder in self.text_models:
            tokens = tokenizer(prompts, padding="max_length", truncation=True, return_tensors="pt")
            encoded.append(encoder(tokens.input_ids.to(self.device), output_hidden_states=True))
        sizes = torch.tensor([[pixels, pixels, 0, 0, pixels, pixels]] * len(prompts))
        conditions = {
            "text": torch.cat([each.hidden_states[-2] for each in encoded], -1),
            "text_embeds": encoded[-1].text_embeds,
            "time_ids": sizes.to(self.device),
        }
        shape = (len(prompts), self.teacher.config.in_channels, pixels // 8, pixels // 8)
        start, noise = torch.randn(2, *shape, generator=generator).to(self.device)
        timesteps = torch.randint(20, 981, shape[:1], generator=generator).to(self.device)
        return Microbatch(conditions, start, noise, timesteps)

    def levels(self, timesteps: Tensor) -> tuple[Tensor, Tensor]:
        share = self.signal_shares[timesteps].view(-1, 1, 1, 1)
        return share.sqrt(), (1 - share).sqrt()

    @staticmethod
    def noise_in(unet: Any, x: Tensor, timesteps: Tensor, conditions: dict[str, Any]) -> Tensor:
        text, added = conditions["text"].to(unet.dtype), conditions
        return unet(x.to(unet.dtype), timesteps, text, added_cond_kwargs=added).sample.float()

    def generate(self, batch: Microbatch) -> Tensor:
        timesteps = torch.full_like(batch.timesteps, GENERATOR_TIMESTEP)
        signal, spread = self.levels(timesteps)
        noise = self.noise_in(self.generator, batch.start, timesteps, batch.conditions)
        return (batch.start - spread * noise) / signal

    def generator_loss(self, batch: Microbatch) -> Tensor:
        """Its gradient moves a sample from the critic's estimate towards the teacher's."""
        sample = self.generate(batch)
        with torch.no_grad():
            signal, spread = self.levels(batch.timesteps)
            noisy = signal * sample + spread * batch.noise
            blank = {k: v if k == "time_ids" else 0 * v for k, v in batch.conditions.items()}
            real, unprompted, fake = (
                self.noise_in(unet, noisy, batch.timesteps, conditions)
                for unet, conditions in (
                    (self.teacher, batch.conditions),
                    (self.teacher, blank),
                    (self.critic, batch.conditions),
                )
            )
            real = torch.lerp(unprompted, real, self.arguments.guidance)
            to_real, to_fake = ((noisy - spread * each) / signal - sample for each in (real, fake))
            target = sample + (to_real - to_fake) / to_real.abs().mean((1, 2, 3), keepdim=True)
        return (sample - target).square().mean() / 2

    def critic_loss(self, batch: Microbatch) -> Tensor:
        with torch.no_grad():
            signal, spread = self.levels(batch.timesteps)
            noisy = signal * self.generate(batch) + spread * batch.noise
        noise = self.noise_in(self.critic, noisy, batch.timesteps, batch.conditions)
        return (noise - batch.noise).square().mean()


def main() -> None:
    parser = common.options(__doc__, lr=5e-7)
    parser.add_argument("--prompts", type=Path, required=True, help="one a line")
    parser.add_argument("--guidance", type=float, default=8)
    parser.add_argument("--critic-steps", type=common.positive, default=5)
    parser.add_argument("--offload-optimizers", action="store_true")
    arguments = parser.parse_args()
    lines = arguments.prompts.read_text("utf-8-sig").splitlines()
    if not (prompts := [each.strip() for each in lines if each.strip()]):
        parser.error(f"--prompts is {arguments.prompts}, which has none; write one a line")

    group = ht.init()
    job = Distillation(arguments, prompts)
    state = {"generator": job.generator, "critic": job.critic}
    for name, model in list(state.items()):
        state[f"{name}_optimizer"] = ht.AdamW(
            model.parameters(), arguments.lr, offload=arguments.offload_optimizers
        )

    checkpoints, total = arguments.out / "checkpoints", arguments.microbatches
    for step in range(ht.load(checkpoints, **state, missing_ok=True) + 1, arguments.steps + 1):
        for turn, name in enumerate(("critic", "generator")):
            if name == "generator" and step % arguments.critic_steps:
                continue
            losses = torch.zeros(total, device=group.device)
            with ht.microbatches(state[name], total) as own:
                for index in own:
                    batch = job.microbatch((2 * (step - 1) + turn) * total + index)
                    loss = job.generator_loss(batch) if turn else job.critic_loss(batch)
                    loss.backward()
                    losses[index] = loss.detach()
            ht.clip_grad_norm_(state[name], 10.0)
            state[f"{name}_optimizer"].step()
            state[f"{name}_optimizer"].zero_grad()
            group.all_reduce(losses)
            if group.rank == 0:
                print(f"step {step}: {name} loss {losses.mean():.5f}", flush=True)
        if step % arguments.save_every == 0 or step == arguments.steps:
            ht.save(checkpoints, **state, step=step)

    if group.rank == 0:
        job.generator.save_pretrained(arguments.out / "unet")
    group.close()


if __name__ == "__main__":
    main()
