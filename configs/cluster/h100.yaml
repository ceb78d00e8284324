# Nodes of eight H100 SXM. Put your own site's figures over these.
gpu: H100
gpus_per_node: 8
# NVIDIA's H100 data sheet, as tabled in stas00/ml-engineering, compute/accelerator.
tflops: 989
# Of its 80 GB, CUDA shows 79.2 GiB.
memory_gib: 79.2
memory_speed: 3350
link_speed: 450
rated_watts: 700
# Calibrated on one published run: see benchmarks/published.py.
matmul_share: 0.51
# FlashAttention-2, causal, forward and backward (arXiv 2307.08691, section 4.1).
attention_share: 0.33
# NVIDIA's DGX H100: 400 Gb/s of InfiniBand for each GPU, and at most 10.2 kW.
fabric_speed: 50
watts: 1275
# The "good" level for one node in NVIDIA's DGX SuperPOD reference architecture.
storage_speed: 2
# Llama 3 on H100s (arXiv 2407.21783, section 3.3.4): 419 failures of 16,384 GPUs in 54 days.
hours_to_failure: 50677
# US dollars on demand, from skypilot-org/skypilot-catalog.
price: 2.95
# Assumed: 1 TB a node. Many have more.
host_memory_gib: 931
