"""The commands that wrote `a6300dc/`. The tests give the same ones again."""

_RUN = "--model model --data train.jsonl --batch-size 2 --lr 1e-2 --lora-rank 2 --lora-targets q_proj down_proj"
_ADAPTER = "--adapter comparison/runs/raft-0.5/seed-0/adapter --data test.jsonl --max-new-tokens 3 --precision float32"

PREPARE = "prepare --dataset commonsenseqa --source published --output splits"
SAMPLE = "sample --data questions.jsonl --output traces.jsonl --teacher sage --k 2 --fill-pairs"
TRAIN = {
    "nf4": f"train {_RUN} --steps 4 --beta 0.5 --precision float32 --quantize nf4",
    "float16": f"train {_RUN} --steps 4 --beta 0.5 --precision float16",
}
COMPARE = (
    f"compare paper.yaml {_RUN} --test-data test.jsonl --steps 2 --betas 0.5 --seeds 2 --max-new-tokens 3 "
    "--precision float32"
)
PREDICT = f"predict {_ADAPTER} --output predictions.jsonl"
EVAL = f"eval {_ADAPTER} --output evaluation"
REPORT = "report evaluation --output report"
