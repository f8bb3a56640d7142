# What the paper's experiments share. docs/paper.md says how to set DATA, OUT and the teacher.
# Every step that is already done is skipped, so a script can be run again after any interruption.
set -euo pipefail

LAUNCH=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
DATA=${DATA:-data}
OUT=${OUT:-runs/paper}
SEEDS=${SEEDS:-0 1 2}
TEACHER=${TEACHER:-Qwen/Qwen2.5-VL-72B-Instruct}
TEACHER_URL=${TEACHER_URL:-http://localhost:8000/v1}
RECIPE=$LAUNCH/recipes/paper.yaml
MODEL=Qwen/Qwen2.5-VL-7B-Instruct
VQA="cvqa omnimedvqa pmc-vqa"
FINE_GRAINED="cub stanford-dogs fgvc-aircraft oxford-pets stanford-cars"
REPORTED=()

# task DATASET [SHOTS]: prepares a split, of 128 examples without SHOTS, and makes it the current task.
task() {
  local size=(--examples 128)
  TASK=$OUT/$1 STEPS=400
  if [[ ${2:-} ]]; then
    size=(--shots "$2")
    TASK=$OUT/$1-$2-shot STEPS=$(($2 == 1 ? 400 : 200 * $2))
  fi
  [[ -f $TASK/test.jsonl ]] || raft-fast prepare --dataset "$1" --source "$DATA/$1" --output "$TASK" \
    "${size[@]}" --skip-bad-rows --overwrite
}

# traces [TEACHER URL]: samples the task's traces, and makes them the ones to train on.
traces() {
  local teacher=${1:-$TEACHER}
  TRACES=$TASK/traces-${teacher##*/}.jsonl
  raft-fast sample --data "$TASK/train.jsonl" --output "$TRACES" --teacher "$teacher" --base-url "${2:-$TEACHER_URL}"
}

# evaluate FOLDER FLAGS...: on free replies, as in the paper.
evaluate() {
  [[ -f $1/metrics.json ]] || deepspeed "$LAUNCH/eval.py" --data "$TASK/test.jsonl" --output "$1" --decode free "${@:2}"
}

# zero_shot MODEL FLAGS...
zero_shot() {
  evaluate "$TASK/${1##*/}" --model "$@"
  REPORTED+=("$TASK/${1##*/}")
}

# run NAME FLAGS...: trains and evaluates with every seed. With FROM set, each starts from that run's adapter.
run() {
  local seed folder
  for seed in $SEEDS; do
    folder=$TASK/$1/seed-$seed
    [[ -d $folder/adapter ]] || deepspeed "$LAUNCH/train.py" "$RECIPE" --data "$TRACES" --output "$folder" \
      --overwrite --steps "$STEPS" --seed "$seed" ${FROM:+--adapter "$TASK/$FROM/seed-$seed/adapter"} "${@:2}"
    evaluate "$folder/test" --adapter "$folder/adapter"
  done
  REPORTED+=("$TASK/$1")
}

# on_every_visual_task COMMAND: Table 1's sets, and Table 2's at one shot.
on_every_visual_task() {
  local dataset
  for dataset in $VQA; do
    task "$dataset"
    "$1"
  done
  for dataset in $FINE_GRAINED; do
    task "$dataset" 1
    "$1"
  done
}

main_comparison() {
  run sft --objective sft
  run cot --objective cot
  run raft
}

report() {
  raft-fast report "${REPORTED[@]}" --output "$OUT/reports/$(basename "$0" .sh)"
}
