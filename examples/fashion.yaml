# A class-conditional diffusion model of Fashion-MNIST, in a few minutes on two cores.
#
#   halotile train examples/fashion.yaml [key=value ...]
#
# docs/training.md explains every key.

data: /usr/share/datasets/fashion-mnist  # Debian's and Ubuntu's dataset-fashion-mnist
out: runs/fashion

model:  # a diffusers UNet2DModel config, or the path of one
  sample_size: 28
  in_channels: 1
  out_channels: 1
  block_out_channels: [32, 64, 64]
  down_block_types: [DownBlock2D, DownBlock2D, AttnDownBlock2D]
  up_block_types: [AttnUpBlock2D, UpBlock2D, UpBlock2D]
  layers_per_block: 1
  norm_num_groups: 8
  attention_head_dim: 32
  num_class_embeds: 11  # ten kinds of clothing, and "no class"

beta_schedule: squaredcos_cap_v2
prediction_type: v_prediction
clip_sample: false  # with guidance, diffusers' clipping leaves blotches
label_dropout: 0.1

steps: 600
batch: 32
microbatch: 8
lr: 2e-3
lr_schedule: cosine
warmup_steps: 50
weight_decay: 0.01
max_grad_norm: 1
seed: 0

ranks: 2
save_every: 200
max_minutes: 4.9

sample_steps: 20
guidance: 2
