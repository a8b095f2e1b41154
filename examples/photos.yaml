# A very small Stable Diffusion, which learns a handful of photographs by heart on a CPU.
# docs/stable-diffusion.md has the commands.

data: runs/photos-cache
out: runs/photos

model:
  _class_name: UNet2DConditionModel
  block_out_channels: [64, 96]
  down_block_types: [DownBlock2D, CrossAttnDownBlock2D]
  up_block_types: [CrossAttnUpBlock2D, UpBlock2D]
  layers_per_block: 1
  attention_head_dim: 3  # the number of heads
  cross_attention_dim: 384  # all-MiniLM-L6-v2's width
  use_linear_projection: true

prediction_type: v_prediction

steps: 1000
batch: 8
lr: 2e-3
lr_schedule: linear
warmup_steps: 50
ema_decay: 0.99

eval_every: 500
prompts: [the face of a tabby cat, a cup of coffee on a red saucer, a rocket on its launch pad at dusk]
sample_rows: 1
sampler: dpm++
guidance: [1, 3]
