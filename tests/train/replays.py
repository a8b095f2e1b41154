"""Replays a step of the trainer in diffusers, from its trace."""

import torch
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from safetensors.torch import load_file
from support import TINY_MODEL

TOLERANCE = 1e-4
HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def relative_error(ours, theirs, least_norm=0.0):
    return float((ours - theirs).norm() / max(float(theirs.norm()), least_norm))


def read_trace(work, step):
    return load_file(work.out / "trace" / f"step-{step:06}.safetensors")


def replay(unet, scheduler, trace):
    """Returns the prediction and the loss, and leaves the gradients in the model."""
    pixels, noise, timesteps = trace["pixels"], trace["noise"], trace["timesteps"].long()
    labels = trace["labels"].long() if len(trace["labels"]) else None
    noisy = scheduler.add_noise(pixels, noise, timesteps)
    prediction = unet(noisy, timesteps, trace.get("text", labels)).sample
    target = noise
    if scheduler.config.prediction_type == "v_prediction":
        target = scheduler.get_velocity(pixels, noise, timesteps)
    loss = torch.nn.functional.mse_loss(prediction, target)
    unet.zero_grad()
    loss.backward()
    return prediction.detach(), loss.item()


def perturbed(model):
    with torch.no_grad():
        for parameter in model.parameters():  # norms start at exactly 1 and 0, which hides mistakes
            parameter += 0.03 * torch.randn_like(parameter)
    return model


def save_random_pipeline(folder, model, **scheduler):
    torch.manual_seed(0)
    unet = perturbed(UNet2DModel(**model))
    DDPMPipeline(unet, DDPMScheduler(**scheduler)).save_pretrained(folder)
    return folder


def errors_against_fp64(work, precision):
    """Ours and PyTorch's with autocast, in the first step's prediction and whole gradient."""
    start = save_random_pipeline(work.folder / "start", TINY_MODEL)
    work.train(model=start, steps=1, precision=precision, trace=True, loss_scale=1024)
    trace = read_trace(work, 1)
    pipeline = DDPMPipeline.from_pretrained(start, low_cpu_mem_usage=False)
    unet = pipeline.unet

    def results(inputs):
        prediction, _ = replay(unet, pipeline.scheduler, inputs)
        return prediction, torch.cat([each.grad.flatten() for each in unet.parameters()])

    with torch.autocast("cpu", HALVES[precision]):
        theirs = results(trace)
    unet.double()
    exact = results({key: value.double() for key, value in trace.items()})
    gradients = [trace[f"gradient.{key}"].flatten() for key, _ in unet.named_parameters()]
    ours = trace["prediction"], torch.cat(gradients)
    return [
        (relative_error(our, wanted), relative_error(their, wanted))
        for our, their, wanted in zip(ours, theirs, exact, strict=True)
    ]
