# The training step that is timed on a GPU: a UNet large enough to keep one busy.
batch: 64
microbatch: 64
model:
  sample_size: 64
  block_out_channels: [128, 256, 512]
  down_block_types: [DownBlock2D, AttnDownBlock2D, AttnDownBlock2D]
  up_block_types: [AttnUpBlock2D, AttnUpBlock2D, UpBlock2D]
  attention_head_dim: 64
  in_channels: 1
  out_channels: 1
  num_class_embeds: 11
precision: bf16
beta_schedule: squaredcos_cap_v2
label_dropout: 0.1
lr: 1.0e-4
warmup_steps: 10
weight_decay: 0.01
max_grad_norm: 1
