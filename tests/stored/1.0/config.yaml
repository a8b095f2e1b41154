data: cache
out: run
device: cpu
model:
  _class_name: UNet2DConditionModel
  block_out_channels: [4]
  down_block_types: [DownBlock2D]
  up_block_types: [UpBlock2D]
  layers_per_block: 1
  norm_num_groups: 2
  attention_head_dim: 1
  cross_attention_dim: 4
steps: 4
batch: 3
lr: 0.01
ema_decay: 0.5
save_every: 2
sample_rows: 0
