"""Works out what fits when a diffusers model is trained with ht.shard. It reads only configs."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

import halotile
import halotile.torch as ht
from halotile._model_folders import DTYPES, configs_in, package, read_config
from halotile.examples import example_inputs

TEXT_TOKENS = {"Sana": 300, "Flux": 512, "WanT": 512}  # by the class's first letters; else 77


@dataclass
class Pipeline:
    """On the meta device."""

    trained: Any
    vae: Any
    text_encoders: list[Any]

    @staticmethod
    def of(path: Path, frozen_dtype: torch.dtype) -> "Pipeline":
        diffusers = package("diffusers")
        configs = {each.parent.name: read_config(each) for each in configs_in(path)}
        with torch.device("meta"):
            models = {
                n: getattr(diffusers, c["_class_name"]).from_config(c) for n, c in configs.items()
            }
            vae = models.pop("vae") if "vae" in models and len(models) > 1 else None
            encoders = []
            for folder in sorted(path.glob("text_encoder*/")) if vae else ():
                transformers = package("transformers")
                config = transformers.AutoConfig.from_pretrained(folder)
                encoders.append(getattr(transformers, config.architectures[0])(config))
        for each in filter(None, [vae, *encoders]):
            torch.nn.Module.to(each, frozen_dtype).eval().requires_grad_(False)
        return Pipeline(next(iter(models.values())), vae, encoders)

    @property
    def models(self) -> list[Any]:
        return [each for each in (self.trained, self.vae, *self.text_encoders) if each is not None]

    def run(self, batch: int, side: int | None) -> Any:
        family = type(self.trained).__name__[:4]
        tokens = TEXT_TOKENS.get(family, 77)
        with torch.no_grad():
            if self.vae is not None:
                (encoded,) = self.vae.encode(example_inputs(self.vae, batch, side)["sample"], False)
                side = getattr(encoded, "parameters", encoded).shape[-1] // (
                    2 if family == "Flux" else 1
                )
            for each in self.text_encoders:
                length = min(tokens, getattr(each.config, "max_position_embeddings", tokens))
                each(torch.zeros(batch, length, dtype=torch.int64))
        inputs = example_inputs(self.trained, batch, side)
        for name, dim in (
            ("encoder_hidden_states", 1),
            ("encoder_attention_mask", 1),
            ("txt_ids", 0),
        ):
            if name in inputs:
                shape = inputs[name].shape
                inputs[name] = inputs[name].new_zeros(*shape[:dim], tokens, *shape[dim + 1 :])
        return self.trained(**inputs)


def main() -> None:
    parser = argparse.ArgumentParser("python -m halotile.plan", description=__doc__)
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=Path,
        help="a diffusers model or pipeline folder, or a config.json",
    )
    parser.add_argument("--cards", type=int, required=True)
    parser.add_argument("--memory", required=True, help="of each, such as 24GB")
    parser.add_argument(
        "--side", type=int, help="of the picture if MODEL has a VAE, else of the latent"
    )
    parser.add_argument("--microbatch", type=int, default=1)
    parser.add_argument("--batch", type=int, help="over all cards; by default, a microbatch each")
    parser.add_argument("--precision", choices=DTYPES, default="bf16", help="weights stay in fp32")
    parser.add_argument("--ema", action="store_true")
    parser.add_argument("--no-patch", action="store_true", help="without ht.patch")
    arguments = parser.parse_args()
    for name in ("cards", "side", "microbatch", "batch"):
        if (value := getattr(arguments, name)) is not None and value < 1:
            parser.error(f"--{name} is {value}, but must be 1 or more")
    dtype = DTYPES[arguments.precision]
    pipeline = Pipeline.of(arguments.model, dtype)
    for each in () if arguments.no_patch else pipeline.models:
        ht.patch(each)
    try:
        found = ht.plan(
            pipeline.models,
            lambda: pipeline.run(arguments.microbatch, arguments.side),
            arguments.cards,
            arguments.memory,
            microbatches=arguments.batch and -(-arguments.batch // arguments.microbatch),
            compute_dtype=dtype,
            ema=arguments.ema,
        )
    except halotile.InvalidArgument as error:
        parser.error(str(error))
    print(found)
    sys.exit(found.best is None)


if __name__ == "__main__":
    main()
