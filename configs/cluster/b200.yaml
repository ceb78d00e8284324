# Nodes of eight B200 SXM. Put your own site's figures over these.
gpu: B200
gpus_per_node: 8
# NVIDIA's DGX B200 data sheet, as tabled in stas00/ml-engineering, compute/accelerator.
tflops: 2250
# Of its 180 GB, CUDA shows 178 GiB.
memory_gib: 178
memory_speed: 8000
link_speed: 900
rated_watts: 1000
# Assumed to be the H100's. No published run on B200 has been used to calibrate these two.
matmul_share: 0.51
attention_share: 0.33
# NVIDIA's DGX B200: 400 Gb/s of InfiniBand for each GPU, and at most 14.3 kW.
fabric_speed: 50
watts: 1788
# Assumed to be as in h100.yaml. There is no price, so set cluster.price for a cost.
storage_speed: 2
hours_to_failure: 50677
# Assumed: 1 TB a node. Many have more.
host_memory_gib: 931
