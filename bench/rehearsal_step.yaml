# Stands for gpu_step.yaml under the simulator.
batch: 1
model:
  sample_size: 4
  block_out_channels: [32]
  down_block_types: [DownBlock2D]
  up_block_types: [UpBlock2D]
  layers_per_block: 1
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
