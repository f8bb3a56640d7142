"""The commands that wrote `e53ae9d/`, on a CPU and with no --precision. The tests give the same ones again."""

_RUN = "--model model --batch-size 2 --lr 1e-2 --lora-rank 2 --lora-targets q_proj down_proj --max-new-tokens 3"
_ADAPTER = "--adapter finished/adapter --data test.jsonl --max-new-tokens 3"

PREPARE = "prepare --data train.jsonl --test 2 --output splits"
SAMPLE = "sample --data test.jsonl --output traces.jsonl --teacher model --k 2 --max-tokens 3"
TRAIN = {
    "pairs": f"train {_RUN} --data train.jsonl --steps 4 --beta 0.5",
    "labels": f"train {_RUN} --data labels.csv --steps 4 --objective sft",
}
COMPARE = f"compare {_RUN} --data train.jsonl --test-share 0.4 --steps 2 --betas 0.5 --seeds 1"
PREDICT = f"predict {_ADAPTER} --generation-batch-size 2"
EVAL = f"eval {_ADAPTER} --generation-batch-size 2"
SERVED = f"eval {_ADAPTER} --model sage --concurrency 1 --output served"
REPORT = "report evaluation --output report"
