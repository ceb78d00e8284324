"""The planner's speed beside published measurements, in tokens a second and GPU.

Two cases are marked: each gave one constant, the `matmul_share` of its kind of GPU.
"""

from typing import NamedTuple

from launch.planner.request import PlanRequest
from trainer.config.compose import merge_config
from trainer.planning import layouts, ranking

# pytorch/torchtitan: benchmarks/llama3_h100_202412_torchtitan.md, tables 1 and 3, and
# benchmarks/asyncTP_llama3_h100_2025-06_torchtitan.md (vanilla TP). Those H100s have HBM2e.
TITAN_H100 = "cluster=h100 cluster.power_limit=500 cluster.memory_gib=95 cluster.memory_speed=2400"
# pytorch/torchtitan: docs/performance.md at commit 0413364.
TITAN_A100 = "cluster=a100 train.compile=false"
# mosaicml/llm-foundry: scripts/train/benchmarking/README.md.
MPT = "model=gpt model.vocab_size=50368 train.compile=false"
EIGHT = "model=llama_8b"
SEVENTY = "model=llama_70b"
THIRTEEN = (
    "model=llama model.layers=40 model.heads=40 model.width=5120 model.hidden=13824 "
    "model.context=4096 model.vocab_size=32000 model.tie=false"
)


class Case(NamedTuple):
    name: str
    overrides: str
    gpus: int
    global_batch: int
    micro_batch: int
    recompute: str
    measured: float
    calibrated: bool = False

    def estimate(self) -> float:
        sizes = [f"train.{key}={getattr(self, key)}" for key in ("global_batch", "micro_batch")]
        degrees = [f"strategy.{key}=1" for key in ("tp", "pp", "cp", "replicas")]
        fixed = ["strategy=fsdp", "strategy.keep_gathered=false", *degrees, *sizes]
        fixed += [f"cluster.gpus={self.gpus}", f"train.activation_checkpointing={self.recompute}"]
        job = PlanRequest(merge_config([*fixed, *self.overrides.split()])).job()
        ((layout,),) = layouts.variants(job, *layouts.strategies(job))
        return ranking.estimate_run(layout).tokens_per_s_per_gpu


def mpt(gpu, layers, width, context=2048):
    shape = f"model.layers={layers} model.width={width} model.heads={width // 128}"
    return f"{MPT} cluster={gpu} {shape} model.context={context}"


EAGER = f"{EIGHT} {TITAN_H100} train.compile=false"
COMPILED = f"{EIGHT} {TITAN_H100}"
CASES = [
    Case("torchtitan 8B, H100, eager", EAGER, 8, 16, 2, "selective", 5762),
    Case("torchtitan 8B, H100, compiled", COMPILED, 8, 16, 2, "selective", 6667),
    Case("torchtitan 8B, H100, eager", EAGER, 128, 256, 2, "selective", 5605),
    Case("torchtitan 8B, H100, compiled", COMPILED, 128, 256, 2, "selective", 6514),
    Case(
        "torchtitan 8B, H100, float8", f"{COMPILED} train.float8=true", 8, 16, 2, "selective", 8532
    ),
    Case("torchtitan 8B, H100, tp=8", f"{COMPILED} strategy.tp=8", 64, 96, 12, "selective", 4378),
    Case(
        "torchtitan 70B, H100, tp=8",
        f"{SEVENTY} {TITAN_H100} strategy.tp=8",
        256,
        512,
        16,
        "true",
        597,
    ),
    Case("torchtitan 8B, A100", f"{EIGHT} {TITAN_A100}", 64, 64, 1, "selective", 2973),
    Case("torchtitan 13B, A100", f"{THIRTEEN} {TITAN_A100}", 64, 128, 2, "false", 2162),
    Case("torchtitan 70B, A100", f"{SEVENTY} {TITAN_A100}", 64, 64, 1, "true", 331),
    Case("MPT 1B, H100", mpt("h100", 24, 2048), 8, 112, 14, "false", 45455),
    Case("MPT 7B, H100", mpt("h100", 32, 4096), 8, 48, 6, "false", 10643, calibrated=True),
    Case("MPT 7B, H100, context 32,768", mpt("h100", 32, 4096, 32768), 8, 32, 2, "true", 3318),
    Case("MPT 13B, H100", mpt("h100", 40, 5120), 64, 128, 2, "false", 4800),
    Case("MPT 70B, H100", mpt("h100", 80, 8192), 64, 2048, 8, "true", 1039),
    Case("MPT 125M, A100", mpt("a100", 12, 768), 8, 512, 32, "false", 141737),
    Case("MPT 7B, A100", mpt("a100", 32, 4096), 8, 96, 6, "false", 4641, calibrated=True),
    Case("MPT 30B, A100", mpt("a100", 48, 7168), 8, 504, 3, "true", 916),
]

if __name__ == "__main__":
    print("| Run | GPUs | Published | Estimated | Error |\n|---|---|---|---|---|")
    for case in CASES:
        found = case.estimate()
        name = case.name + " (calibrated)" * case.calibrated
        error = f"{found / case.measured - 1:+.0%}"
        print(f"| {name} | {case.gpus} | {case.measured:,} | {found:,.0f} | {error} |")
