# Stable Diffusion 2 from scratch at 256 pixels, from precomputed latents. PIPELINE is a folder of
# SD 2's, which lends its VAE and text encoder.
#
#   halotile precompute PIPELINE photos runs/sd2-cache --size 256 --ranks 8
#   python -m halotile.embed PIPELINE runs/sd2-cache --prompt "a red fox in the snow"
#   halotile train examples/sd2.yaml ranks=8
#
# To fine-tune instead, add model=PIPELINE lr=1e-5 warmup_steps=100 batch=64 steps=2000.

data: runs/sd2-cache
out: runs/sd2

model:  # 866 million parameters
  _class_name: UNet2DConditionModel
  sample_size: 32
  block_out_channels: [320, 640, 1280, 1280]
  down_block_types: [CrossAttnDownBlock2D, CrossAttnDownBlock2D, CrossAttnDownBlock2D, DownBlock2D]
  up_block_types: [UpBlock2D, CrossAttnUpBlock2D, CrossAttnUpBlock2D, CrossAttnUpBlock2D]
  layers_per_block: 2
  attention_head_dim: [5, 10, 20, 20]  # the number of heads
  cross_attention_dim: 1024
  use_linear_projection: true

# The noise schedule is Stable Diffusion's, or that of a pipeline given as the model.
caption_dropout: 0.1

steps: 550000
batch: 2048
microbatch: 32
precision: bf16
lr: 1e-4
warmup_steps: 10000
weight_decay: 0.01
ema_decay: 0.9999

save_every: 5000
eval_every: 5000
sampler: dpm++
sample_steps: 25
guidance: [1, 3, 7]
