"""The section `cluster`: what the hardware can do, and what it costs."""

from dataclasses import dataclass

from trainer.config.schema.fields import option


@dataclass
class HardwareConfig:
    """The section `cluster`: the figures from which speed, memory and cost are estimated."""

    gpu: str | None = option(None, "The device's name. Null plans for this machine.")
    gpus: int | None = option(
        None, "How many GPUs to plan for and to submit; null is those of `launch`.", at_least=1
    )
    gpus_per_node: int = option(8, "How many GPUs share a node's fast links.", at_least=1)
    tflops: float | None = option(None, "One device's dense 16-bit peak, in TFLOP/s.", above=0)
    matmul_share: float | None = option(
        None, "The share of `cluster.tflops` that matmuls reach in training.", above=0, at_most=1
    )
    attention_share: float | None = option(
        None, "The share of `cluster.tflops` that fused attention reaches.", above=0, at_most=1
    )
    memory_gib: float | None = option(None, "One device's memory, in GiB.", above=0)
    host_memory_gib: float | None = option(
        None, "One node's host memory, in GiB, which holds its snapshots.", above=0
    )
    memory_speed: float | None = option(None, "One device's memory bandwidth, in GB/s.", above=0)
    link_speed: float | None = option(
        None, "One device's bandwidth within its node, in GB/s each way.", above=0
    )
    fabric_speed: float | None = option(
        None, "One device's share of the network between nodes, in GB/s each way.", above=0
    )
    storage_speed: float | None = option(
        None, "How fast a node can write to storage, in GB/s.", above=0
    )
    watts: float | None = option(None, "One device's share of its node's power, in watts.", above=0)
    rated_watts: float | None = option(
        None, "The most power that the device itself is rated to draw, in watts.", above=0
    )
    power_limit: float | None = option(
        None, "A cap on the device's power below `cluster.rated_watts`, in watts.", above=0
    )
    hours_to_failure: float | None = option(None, "GPU-hours between two failures.", above=0)
    price: float | None = option(
        None, "The price of a GPU-hour, or on CPU of a rank's hour.", at_least=0
    )
    energy_price: float | None = option(
        None, "The price of a kWh, if energy is paid on top.", at_least=0
    )
