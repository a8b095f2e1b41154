"""Adds text embeddings to a cache, for its captions and for prompts to sample with.

    python -m halotile.embed TEXT_ENCODER CACHE --prompt "a red fox"

TEXT_ENCODER is a diffusers pipeline's folder or name, a cache, or a transformers model's folder or
name. Run it again after `halotile precompute` has changed the cache, or to add prompts. Under
torchrun, the ranks share the work.
"""

import argparse
import shutil
import sys
from pathlib import Path
from typing import Any

import torch

import halotile.torch as ht
from halotile._abi import Error
from halotile._model_folders import DTYPES, package
from halotile.torch.caching import store
from halotile.torch.caching.stamps import stamp_of
from halotile.torch.caching.store import MARK

MOST_PROMPT_BYTES, MOST_PROMPTS = 1 << 23, 20_000


def read_prompts(path: Path) -> list[str]:
    """As the halotile program reads captions."""
    if path.stat().st_size > MOST_PROMPT_BYTES:
        sys.exit(f"--prompts is {path}, which has over 8 MiB; is it the right file?")
    content = path.read_bytes()
    try:
        text = content.decode(
            "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        )
    except UnicodeDecodeError:
        text = content.decode("cp1252", errors="replace")
    return [line.strip() for line in text.replace("\r", "\n").split("\n") if line.strip()]


def texts_in(cache: Path) -> tuple[list[str], dict[str, Any]]:
    """The captions, those of held-out pictures first; and the notes of an earlier run."""
    rows = store.read_index(cache / "latents")[1] if (cache / "latents").exists() else []
    rows.sort(key=lambda row: not row.get("held_out"))
    try:
        notes = store.read_index(cache / "text")[0]["notes"]
    except store.CacheError:
        notes = {}
    captions = list(dict.fromkeys(row["caption"] for row in rows if row.get("caption")))
    return captions, notes if isinstance(notes, dict) else {}


def load(source: str, dtype: torch.dtype) -> tuple[Any, Any]:
    transformers = package("transformers")
    transformers.logging.disable_progress_bar()
    problems = []
    for encoder, tokenizer in (("text_encoder", "tokenizer"), ("", "")):
        if Path(source).is_dir() and not (Path(source) / encoder / "config.json").exists():
            continue
        try:
            config = transformers.AutoConfig.from_pretrained(source, subfolder=encoder)
            if config.model_type in ("clip", "clip_text_model"):
                kind = transformers.CLIPTextModel
            else:
                whole = config.is_encoder_decoder or "t5" in config.model_type
                kind = transformers.AutoModelForTextEncoding if whole else transformers.AutoModel
            files = sorted(
                (Path(source) / encoder).glob("model*.safetensors"), key=lambda f: len(f.name)
            )
            variant = (
                files[0].suffixes[0][1:].partition("-")[0]
                if files and len(files[0].suffixes) > 1
                else None
            )
            return (
                kind.from_pretrained(
                    source, subfolder=encoder, dtype=dtype, variant=variant
                ).eval(),
                transformers.AutoTokenizer.from_pretrained(source, subfolder=tokenizer),
            )
        except (OSError, ValueError) as error:
            problems.append(str(error).partition("\n")[0])
    reason = problems[-1] if problems else "it has no config.json and no text_encoder/"
    sys.exit(f"TEXT_ENCODER is {source}, which cannot be loaded: {reason}")


def fit_to_pipeline(model: Any, tokenizer: Any, tokens: int) -> None:
    """StableDiffusionPipeline reads these, and then embeds a prompt as we do."""
    most = getattr(model.config, "max_position_embeddings", None) or tokens
    if not 2 <= tokens <= most:
        sys.exit(f"--tokens is {tokens}, but this encoder takes from 2 to {most}")
    tokenizer.model_max_length = tokens
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if not hasattr(model.config, "use_attention_mask") and "clip" not in model.config.model_type:
        model.config.use_attention_mask = True


def keep_copy(part: Any, folder: Path, stamp: str) -> None:
    if (folder / MARK).exists() and (folder / MARK).read_text() == stamp:
        return
    partial = folder.with_name(f"{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    part.save_pretrained(partial)
    (partial / MARK).write_text(stamp)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)


def embed(arguments: argparse.Namespace) -> None:
    cache, group = arguments.cache, ht.init(device=arguments.device)
    for part in ("text_encoder", "tokenizer"):
        if (cache / part).exists() and not (cache / part / MARK).exists():
            sys.exit(f"CACHE is {cache}, which has a {part}/ of its own; choose another folder")
    captions, earlier = texts_in(cache)
    dtype = arguments.dtype or earlier.get("dtype", "fp32")
    if Path(arguments.encoder).resolve() == cache.resolve() and dtype != earlier.get(
        "dtype", dtype
    ):
        sys.exit(
            f"the cache's encoder is in {earlier['dtype']}; for {dtype}, name the original one"
        )
    given = [*arguments.prompt, *(read_prompts(arguments.prompts) if arguments.prompts else [])]
    prompts = list(dict.fromkeys([*given, *earlier.get("prompts", [])]))
    if len(prompts) > MOST_PROMPTS:
        sys.exit(f"that makes {len(prompts)} prompts, but a cache holds up to {MOST_PROMPTS}")
    if not captions and not prompts and not (cache / "latents").exists():
        sys.exit(
            f"CACHE is {cache}, which has no latents; run halotile precompute, or give --prompt"
        )
    texts = list(dict.fromkeys([*captions, "", *prompts]))

    with group.busy("loading the text encoder"):
        torch.manual_seed(0)  # for a head that the files lack, which is unused but is stamped
        model, tokenizer = load(arguments.encoder, DTYPES[dtype])
        usual = tokenizer.model_max_length if tokenizer.model_max_length < 256 else 77
        tokens = arguments.tokens or earlier.get("tokens", usual)
        fit_to_pipeline(model, tokenizer, tokens)
        is_masked = getattr(model.config, "use_attention_mask", False)
        weights = list(model.state_dict().values())
        maker = stamp_of([weights, tokenizer.get_vocab(), tokenizer.pad_token, tokens, is_masked])
        model.to(group.device)
    shortened: list[str] = []

    def embed_batch(batch: list[str]) -> dict[str, torch.Tensor]:
        whole = tokenizer(batch, verbose=False).input_ids
        shortened.extend(text for text, ids in zip(batch, whole, strict=True) if len(ids) > tokens)
        ids = tokenizer(batch, padding="max_length", truncation=True, return_tensors="pt")
        mask = ids.attention_mask.to(group.device) if is_masked else None
        embeddings = model(ids.input_ids.to(group.device), attention_mask=mask)[0]
        if not embeddings.isfinite().all():
            sys.exit(f"the encoder overflowed in {dtype}; use --dtype bf16 or fp32")
        return {"embedding": embeddings}

    notes = {"captions": len(captions), "prompts": prompts, "tokens": tokens, "dtype": dtype}
    done = ht.precompute(embed_batch, texts, cache / "text", made_by=maker, batch=32, notes=notes)
    if shortened:
        print(
            f"warning: {len(shortened)} texts were cut to {tokens} tokens, such as "
            f"{shortened[0][:60]!r}; --tokens sets the length",
            file=sys.stderr,
        )
    if group.rank == 0:
        with group.busy("copying the text encoder"):
            keep_copy(model, cache / "text_encoder", done.maker)
            keep_copy(tokenizer, cache / "tokenizer", done.maker)
        width = done[0]["embedding"].shape[-1]
        print(
            f"{cache}: {len(captions)} captions and {len(prompts)} prompts, of {tokens} tokens; "
            f"a model's cross_attention_dim must be {width}"
        )
    group.barrier()


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m halotile.embed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("encoder", metavar="TEXT_ENCODER")
    parser.add_argument("cache", metavar="CACHE", type=Path)
    parser.add_argument("--prompt", action="append", default=[], help="may be given many times")
    parser.add_argument("--prompts", type=Path, help="a file with one a line")
    parser.add_argument(
        "--tokens",
        type=int,
        help="each text's length; by default the cache's, the pipeline's or 77",
    )
    parser.add_argument("--dtype", choices=DTYPES, help="to compute and keep; the cache's, or fp32")
    parser.add_argument("--device", help="by default, the rank's GPU if there is one")
    try:
        embed(parser.parse_args())
    except (Error, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
