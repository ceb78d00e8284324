model:
  name: llama
  layers: 1
  heads: 2
  width: 8
  context: 8
  hidden: 8
  vocab_size: null
  dropout: 0.0
  bias: false
  tie: true
  kv_heads: null
  head_size: null
  qk_norm: false
  rope_theta: 10000.0
  experts: null
  active_experts: null
  balance_rate: null
data:
  _target_: counting.Counting
task:
  name: cross_entropy
strategy:
  name: ddp
optimizer:
  _target_: torch.optim.AdamW
  lr: 0.001
  weight_decay: null
param_groups: {}
schedule:
  warmup: 0
  decay: cosine
  final_ratio: 0.1
  decay_steps: null
train:
  steps: 6
  epochs: null
  stop_at: 4
  global_batch: 16
  stages: []
  micro_batch: null
  norm_batch: null
  seed: 0
  clip: 1.0
  ema: null
  precision: auto
  compile: auto
  activation_checkpointing: null
  blocks: []
  loss_chunk: null
  float8: false
  deterministic: false
  device: auto
  init_from: null
  fork_from: null
  max_rollbacks: 3
callbacks: {}
loader:
  workers: null
eval:
  every: 0
  samples: null
  patience: null
  min_improvement: 0.0
  prompts: []
  new_tokens: 100
log:
  every: 1
  tensorboard: false
  prometheus_port: null
  prometheus_address: 127.0.0.1
  profile_steps: []
  profile_ranks:
  - 0
  tracker_timeout: 20.0
checkpoint:
  every: auto
  keep: 3
  keep_every: 0
  keep_best: 0
  best_metric: val_loss
  best_mode: auto
  dir: null
  retry_seconds: 3600.0
wandb:
  mode: disabled
  project: null
  entity: null
  name: null
health:
  slow_ratio: 1.3
  checksum_every: 100
  power_budget: null
  max_temperature: null
cluster:
  gpu: null
  gpus: null
  gpus_per_node: 8
  tflops: null
  matmul_share: null
  attention_share: null
  memory_gib: null
  host_memory_gib: null
  memory_speed: null
  link_speed: null
  fabric_speed: null
  storage_speed: null
  watts: null
  rated_watts: null
  power_limit: null
  hours_to_failure: null
  price: null
  energy_price: null
run:
  dir: run
launch:
  nproc: 2
  nodes: 1
  min_nodes: null
  spares: 0
  max_restarts: 3
  max_node_failures: 3
  hang_timeout: auto
  node_timeout: 30.0
  join_timeout: 900.0
  snapshot_gib: null
  address: null
  endpoint: null
  replace: spare
  check: true
  network: auto
slurm:
  name: null
  partition: null
  account: null
  qos: null
  time: null
  memory: null
  constraint: null
  gpu_type: null
  gpus: 0
  cpus: null
  save_seconds: null
  directives: []
  setup: []
  image: null
  runtime: pyxis
  mounts: []
  template: null
k8s:
  image: null
  volume_claim: null
  mount_path: /shared
  workdir: null
  name: null
  namespace: null
  kind: job
  gpus: 0
  cpus: null
  memory: null
  shm: null
  resources: {}
  node_selector: {}
  tolerations: []
  annotations: {}
  queue: null
  env: {}
  secrets: []
  pull_secrets: []
  service_account: null
  user: 1000
  groups: []
  fs_group: null
  save_seconds: 300
  retries: 3
  template: null
